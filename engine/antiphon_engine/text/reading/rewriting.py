"""Rewrites a clause by rules, and keeps track of where each new character came from."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

Match: TypeAlias = re.Match[str]
Say: TypeAlias = str | Callable[[Match], str | None]
"""A template as for `re.sub`, or a function. One that returns None leaves the match alone."""

_CUE_CHARS = 60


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
    return bool(cue.search(match.string, max(0, match.start() - _CUE_CHARS), match.start()))


def precedes(match: Match, cue: re.Pattern[str]) -> bool:
    return bool(cue.match(match.string, match.end()))


class Rewriting:
    """A clause under revision. Rules may look back at `before`, but cannot change it."""

    def __init__(self, written: str, before: str = "") -> None:
        self.text = written
        self._before = before
        self._written_chars = len(written)
        self._origins = list(range(len(written)))

    def apply(self, rules: Iterable[Rule], *, as_words: bool = False) -> None:
        """Rewrite each match of a rule.

        With `as_words`, what a rule writes is kept apart from the letters and digits by it.
        """
        offset = len(self._before)
        for pattern, say in rules:
            edits = []
            for match in pattern.finditer(self._before + self.text, offset):
                said = match.expand(say) if isinstance(say, str) else say(match)
                if said is not None:
                    edit = Edit(match.start() - offset, match.end() - offset, said)
                    edits.append(self._spaced(edit) if as_words else edit)
            if edits:
                self.edit(edits)

    def _spaced(self, edit: Edit) -> Edit:
        start, end, said = edit
        lead = self.text[start - 1 : start].isalnum() and said[:1].isalnum()
        trail = self.text[end : end + 1].isalnum() and said[-1:].isalnum()
        return Edit(start, end, " " * lead + said + " " * trail)

    def edit(self, edits: Iterable[Edit]) -> None:
        """Replace parts of the text.

        The edits are in order, do not overlap, and each replace at least one character.
        """
        characters: list[str] = []
        origins: list[int] = []
        done = 0
        for start, end, said in edits:
            characters += self.text[done:start]
            origins += self._origins[done:start]
            after = self.text[end : end + 1]
            if not said and characters and characters[-1].isdigit() and after.isdigit():
                said = " "  # A deletion must not make one number of two.
            # The last new character belongs to the last old one, so a word is heard when it ends.
            shares = (-(-(end - start) * at // len(said)) for at in range(1, len(said) + 1))
            characters += said
            origins += (self._origins[start + share - 1] for share in shares)
            done = end
        self.text = "".join(characters) + self.text[done:]
        self._origins = origins + self._origins[done:]

    def spoken_ends(self) -> tuple[int, ...]:
        return tuple(bisect_right(self._origins, at) for at in range(self._written_chars))
