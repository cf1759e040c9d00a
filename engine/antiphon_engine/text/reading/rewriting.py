"""Rewrites a clause by rules, and keeps track of where each new character came from."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

Match: TypeAlias = re.Match[str]
Say: TypeAlias = str | Callable[[Match], str | None]
"""A template as for `re.sub`, or a function. One that returns None leaves the match alone."""


class Rule(NamedTuple):
    pattern: re.Pattern[str]
    say: Say


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def rule(pattern: str, say: Say) -> Rule:
    return Rule(re.compile(pattern), say)


def follows(match: Match, cue: re.Pattern[str]) -> bool:
    """Whether the cue, a pattern that ends in `$`, is found just before the match."""
    return bool(cue.search(match.string, max(0, match.start() - 80), match.start()))


class Rewriting:
    """Rules may look back at `before`, the text that precedes the clause, but cannot change it."""

    def __init__(self, written: str, before: str) -> None:
        self.text = written
        self._before = before
        self._written_chars = len(written)
        self._origins = list(range(len(written)))

    def apply(self, rules: Iterable[Rule]) -> None:
        offset = len(self._before)
        for pattern, say in rules:
            edits = []
            for match in pattern.finditer(self._before + self.text, offset):
                said = match.expand(say) if isinstance(say, str) else say(match)
                if said is not None:
                    edits.append(Edit(match.start() - offset, match.end() - offset, said))
            self.edit(edits)

    def edit(self, edits: Sequence[Edit]) -> None:
        """The edits are in order, do not overlap, and each replace at least one character."""
        for start, end, text in reversed(edits):
            # The last new character belongs to the last old one, so a word is heard when it ends.
            shares = (-(-(end - start) * at // len(text)) for at in range(1, len(text) + 1))
            self._origins[start:end] = [self._origins[start + share - 1] for share in shares]
            self.text = self.text[:start] + text + self.text[end:]

    def spoken_ends(self) -> tuple[int, ...]:
        return tuple(bisect_right(self._origins, at) for at in range(self._written_chars))
