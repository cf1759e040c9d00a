"""Takes tool calls that a model wrote as text out of a spoken reply."""

import re
from collections.abc import Collection

_BLOCK_START, _BLOCK_END = "<tool_call>", "</tool_call>"
# How a call goes on, as against a sentence about the tag, or "order(s)" with a tool named order.
_BLOCK_BODY = re.compile(r"[^\S\n]*[\n{\[<]|\s*\w+[(\n]")
_ARGUMENTS = re.compile(r"""\s*(?:[)"'{\[\d]|\w+\s*[=:])""")
_UNDECIDED = re.compile(r"\s{0,20}\w{0,64}\s?")


class ToolSyntaxFilter:
    """Hides `<tool_call>` blocks and `name(...)` for each tool. It holds back only their starts."""

    def __init__(self, tool_names: Collection[str]) -> None:
        openers = (_BLOCK_START, *(f"{name}(" for name in tool_names))
        names = "|".join(map(re.escape, openers[1:])) or "(?!)"
        self._opener = re.compile(rf"{_BLOCK_START}|(?<!\w)(?:{names})")
        self._starts = {opener[:length] for opener in openers for length in range(1, len(opener))}
        self._longest = max(map(len, openers))
        self._held = ""
        self._last_shown = " "
        self._in_block = False
        self._depth = 0
        self._quote = ""
        self._is_escaped = False

    def push(self, text: str) -> str:
        text = self._last_shown + self._held + text
        self._held, shown, at = "", [], 1
        while at < len(text):
            if self._in_block:
                at = self._skip_block(text, at)
            elif self._depth:
                at = self._skip_arguments(text, at)
            else:
                words, at = self._show(text, at)
                shown.append(words)
        said = "".join(shown)
        self._last_shown = said[-1:] or self._last_shown
        return said

    def flush(self) -> str:
        held, self._held = self._held, ""
        return "" if self._in_block else held

    def _show(self, text: str, at: int) -> tuple[str, int]:
        """The words up to the next call, and where to go on from."""
        opener = self._opener.search(text, at)
        if not opener:
            starts = range(max(at, len(text) - self._longest), len(text))
            cut = next((start for start in starts if self._may_open(text, start)), len(text))
            self._held = text[cut:]
            return text[at:cut], len(text)
        is_block = opener[0] == _BLOCK_START
        if (_BLOCK_BODY if is_block else _ARGUMENTS).match(text, opener.end()):
            self._in_block, self._depth = is_block, int(not is_block)
            return text[at : opener.start()], opener.end()
        if _UNDECIDED.fullmatch(text, opener.end()):
            self._held = text[opener.start() :]
            return text[at : opener.start()], len(text)
        return text[at : opener.end()], opener.end()

    def _may_open(self, text: str, at: int) -> bool:
        return text[at:] in self._starts and (text[at] == "<" or not text[at - 1].isalnum())

    def _skip_block(self, text: str, at: int) -> int:
        end = text.find(_BLOCK_END, at)
        if end < 0:
            self._held = text[max(at, len(text) - len(_BLOCK_END)) :]
            return len(text)
        self._in_block = False
        return end + len(_BLOCK_END)

    def _skip_arguments(self, text: str, at: int) -> int:
        while self._depth and at < len(text):
            character, at = text[at], at + 1
            if self._quote:
                if character == self._quote and not self._is_escaped:
                    self._quote = ""
                self._is_escaped = character == "\\" and not self._is_escaped
            elif character in "\"'":
                self._quote = character
            else:
                self._depth += (character == "(") - (character == ")")
        return at
