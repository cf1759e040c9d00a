"""Timed text as SubRip (SRT) and WebVTT."""

import html
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_LINE_CHARS = 42
_LINES_PER_CUE = 2
# SRT has no escapes. A word joiner, which is invisible, keeps players from seeing markup.
_SRT_MARKUP = re.compile(r"<(?=[/\w])|\{(?=\\)|--(?=>)")
_WORD_JOINER = "\u2060"


@dataclass(frozen=True, slots=True)
class TimedText:
    start_s: float
    end_s: float
    text: str


def to_srt(segments: Iterable[TimedText]) -> str:
    return "".join(
        f"{number}\n{_span(cue, ',')}\n{_SRT_MARKUP.sub(_defuse, cue.text)}\n\n"
        for number, cue in enumerate(_cues(segments), 1)
    )


def to_vtt(segments: Iterable[TimedText]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_span(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in _cues(segments)
    )


def _cues(segments: Iterable[TimedText]) -> Iterator[TimedText]:
    """Cut segments to fit a screen. Each cue gets time in proportion to its length."""
    for segment in segments:
        lines = textwrap.wrap(" ".join(segment.text.split()), _LINE_CHARS, break_on_hyphens=False)
        start_s, duration_s = segment.start_s, segment.end_s - segment.start_s
        total_chars = sum(map(len, lines))
        for first in range(0, len(lines), _LINES_PER_CUE):
            shown = lines[first : first + _LINES_PER_CUE]
            end_s = start_s + duration_s * sum(map(len, shown)) / total_chars
            yield TimedText(start_s, end_s, "\n".join(shown))
            start_s = end_s


def _defuse(markup: re.Match[str]) -> str:
    return markup.group() + _WORD_JOINER


def _span(cue: TimedText, decimal_mark: str) -> str:
    return f"{_clock(cue.start_s, decimal_mark)} --> {_clock(cue.end_s, decimal_mark)}"


def _clock(time_s: float, decimal_mark: str) -> str:
    seconds, ms = divmod(round(time_s * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{ms:03}"
