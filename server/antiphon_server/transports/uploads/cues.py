"""Cuts timed text into cues that fit a screen, break at phrases and stay long enough to read."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from antiphon_engine.contract.details import NO_DETAILS, TranscriptDetails, Word
from antiphon_engine.text.spacing import separator, split_words

_LINE_COLUMNS = 42
_SHORTEST_S = 1.0
_LONGEST_S = 7.0
# A short cue is not joined to another across a longer silence than this.
_LONGEST_JOINED_PAUSE_S = 1.5
_PHRASE_PAUSE_S = 0.25
_SENTENCE_END = re.compile(r"[.?!…\u3002\uff01\uff1f\u061f\u0964]\W*$")
_TITLE = re.compile(r"\s*(Mrs?|Ms|Dr|Prof|St|[A-Z])\.")
_CLAUSE_END = re.compile(r"[,;:\u2013\u2014\u3001\uff0c\uff1a\uff1b\u060c]\W*$")
_LINEFUL = re.compile(f".{{1,{_LINE_COLUMNS}}}")


@dataclass(frozen=True, slots=True)
class TimedText:
    start_s: float
    end_s: float
    text: str
    details: TranscriptDetails = NO_DETAILS
    channel: int | None = None
    """Counted from 0, in a recording whose channels were transcribed apart."""


@dataclass(slots=True)
class Cue:
    start_s: float
    end_s: float
    words: list[Word]

    @property
    def text(self) -> str:
        return _lay_out(self.words) or _join(self.words)


def to_cues(segments: Sequence[TimedText]) -> list[Cue]:
    """Cut timed text into subtitles.

    A cue has one channel's words, so cues overlap where speakers do.
    """
    channels = dict.fromkeys(segment.channel for segment in segments)
    each = (_channel_cues(s for s in segments if s.channel == channel) for channel in channels)
    return sorted(itertools.chain(*each), key=lambda cue: cue.start_s)


def _channel_cues(segments: Iterable[TimedText]) -> list[Cue]:
    cues: list[Cue] = []
    for segment in segments:
        whole = [Word(segment.text, segment.start_s, segment.end_s)]
        words = [piece for word in segment.details.words or whole for piece in _pieces(word)]
        if words:
            before, text = cues[-1].words[-1].text if cues else "", words[0].text.lstrip()
            words[0] = replace(words[0], text=separator(before, text) + text)
            cues += (Cue(part[0].start_s, part[-1].end_s, part) for part in _phrases(words))
    cues = _join_short(cues)
    _lengthen_short(cues)
    return cues


def _pieces(word: Word) -> Iterator[Word]:
    """Where a line could break inside a stretch of text, share its time out by length."""
    tidy = re.sub(r"\s+", " ", word.text).rstrip()
    texts = [text for part in split_words(tidy) for text in _LINEFUL.findall(part)]
    start_s, total_chars = word.start_s, sum(map(len, texts))
    for text in texts:
        end_s = start_s + (word.end_s - word.start_s) * len(text) / total_chars
        yield Word(text, start_s, end_s)
        start_s = end_s


def _phrases(words: list[Word]) -> Iterator[list[Word]]:
    """Cut after each sentence, and then at the best break in whatever is still too long."""
    ends = [i for i in range(1, len(words)) if _ends_sentence(words[i - 1], words[i])]
    left = [words[a:b] for a, b in itertools.pairwise([0, *ends, len(words)])][::-1]
    while left:
        phrase = left.pop()
        if len(phrase) == 1 or _fits(phrase):
            yield phrase
        else:
            cut = _best_break(phrase, range(1, len(phrase)))
            left += phrase[cut:], phrase[:cut]


def _ends_sentence(word: Word, following: Word) -> bool:
    runs_on = following.text.lstrip()[0].islower() or _TITLE.fullmatch(word.text)
    return bool(_SENTENCE_END.search(word.text)) and not runs_on


def _best_break(words: Sequence[Word], among: Iterable[int]) -> int:
    def merit(index: int) -> float:
        word, following = words[index - 1], words[index]
        punctuated = _ends_sentence(word, following) or bool(_CLAUSE_END.search(word.text))
        paused = following.start_s - word.end_s >= _PHRASE_PAUSE_S
        # Each is worth some distance from the middle, as a share of the whole.
        return 0.35 * punctuated + 0.25 * paused - abs(index / len(words) - 0.5)

    return max(among, key=merit)


def _fits(words: Sequence[Word]) -> bool:
    return words[-1].end_s - words[0].start_s <= _LONGEST_S and _lay_out(words) is not None


def _lay_out(words: Sequence[Word]) -> str | None:
    """A cue's words on one line or two, or None if they do not fit."""
    ends = list(itertools.accumulate(map(_columns, words)))
    indents = [word.text.startswith(" ") for word in words]
    if ends[-1] - indents[0] <= _LINE_COLUMNS:
        return _join(words)
    breaks = [
        i
        for i in range(1, len(words))
        if max(ends[i - 1] - indents[0], ends[-1] - ends[i - 1] - indents[i]) <= _LINE_COLUMNS
    ]
    if not breaks:
        return None
    cut = _best_break(words, breaks)
    return f"{_join(words[:cut])}\n{_join(words[cut:])}"


def _columns(word: Word) -> int:
    return len(word.text) + sum(unicodedata.east_asian_width(c) in "WF" for c in word.text)


def _join(words: Sequence[Word]) -> str:
    return "".join(word.text for word in words).strip()


def _join_short(cues: list[Cue]) -> list[Cue]:
    """A cue that the next would push off the screen too soon joins the nearer one that has room."""
    kept: list[Cue] = []
    left = cues[::-1]
    while left:
        cue = left.pop()
        if not left or left[-1].start_s - cue.start_s >= _SHORTEST_S:
            kept.append(cue)
            continue
        pause_after_s = left[-1].start_s - cue.end_s
        pause_before_s = cue.start_s - kept[-1].end_s if kept else float("inf")
        goes_after = _fits(cue.words + left[-1].words)
        goes_before = pause_before_s <= _LONGEST_JOINED_PAUSE_S and _fits(
            kept[-1].words + cue.words
        )
        if goes_after and not (goes_before and pause_before_s < pause_after_s):
            left[-1] = Cue(cue.start_s, left[-1].end_s, cue.words + left[-1].words)
        elif goes_before:
            kept[-1] = Cue(kept[-1].start_s, cue.end_s, kept[-1].words + cue.words)
        else:
            kept.append(cue)
    return kept


def _lengthen_short(cues: list[Cue]) -> None:
    """Use the silence after a cue, and then the time before it that its neighbour can spare."""
    for index, cue in enumerate(cues):
        before = cues[index - 1] if index else None
        next_start_s = cues[index + 1].start_s if index + 1 < len(cues) else float("inf")
        cue.end_s = max(cue.start_s, min(max(cue.end_s, cue.start_s + _SHORTEST_S), next_start_s))
        earliest_s = before.start_s + _SHORTEST_S if before else 0
        cue.start_s = min(cue.start_s, max(cue.end_s - _SHORTEST_S, earliest_s))
        if before:
            before.end_s = min(before.end_s, cue.start_s)
