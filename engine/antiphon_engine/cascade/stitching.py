"""Joins the text of a turn's segments, and of their replays, into one transcript."""

from difflib import SequenceMatcher

from antiphon_engine.text.spacing import separator, split_words


class Stitcher:
    def __init__(self) -> None:
        self._earlier = ""
        self._segment = ""
        self._replayed: str | None = None
        """What a replay has said, until it has caught up with `_segment`."""
        self._said_at_samples = 0

    @property
    def so_far(self) -> str:
        return self.draft(self._segment)

    def add(self, text: str, decoded_samples: int) -> str:
        """Take the recogniser's next piece, and give what is new to the caller."""
        if self._replayed is not None:
            self._replayed += text
            behind = decoded_samples <= self._said_at_samples
            if behind or self._segment.startswith(self._replayed.lstrip()):
                return ""
            text, self._replayed = _beyond(self._segment, self._replayed), None
        if not self._segment:
            text = text.lstrip()
        if not text:
            return ""
        space = "" if self._segment else separator(self._earlier, text)
        self._segment += text
        self._said_at_samples = decoded_samples
        return space + text

    def draft(self, segment_text: str) -> str:
        text = segment_text.lstrip()
        return self._earlier + separator(self._earlier, text) + text

    def replay(self) -> None:
        """The segment starts again, and will repeat what it has said."""
        self._replayed = "" if self._segment else None

    def end_segment(self) -> str:
        """Give whatever an unfinished replay still had to add."""
        rest = "" if self._replayed is None else _beyond(self._segment, self._replayed)
        self._earlier = self.draft(self._segment + rest)
        self._segment, self._replayed = "", None
        return rest


def _beyond(said: str, replayed: str) -> str:
    """The part of `replayed` that follows `said`, although the model may have changed its mind."""
    replayed = replayed.lstrip()
    if replayed.startswith(said):
        return replayed[len(said) :]
    old = [_bare(word) for word in split_words(said)]
    new = split_words(replayed)
    matcher = SequenceMatcher(None, old, [_bare(word) for word in new], autojunk=False)
    # Words after the last agreement are taken to correspond one to one.
    shifts = [block.b - block.a for block in matcher.get_matching_blocks() if block.size]
    repeated = len(old) + (shifts[-1] if shifts else 0)
    return "".join(new[repeated:])


def _bare(word: str) -> str:
    return "".join(filter(str.isalnum, word)).casefold()
