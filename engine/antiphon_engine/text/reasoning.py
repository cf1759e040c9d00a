"""Takes a model's inline reasoning, such as `<think>...</think>`, out of its streamed text."""

import re

_NAMES = ("think", "thinking", "thought", "reasoning", "seed:think")
_CLOSER_OF = {f"<{name}>": f"</{name}>" for name in _NAMES} | {
    "[think]": "[/think]",
    "\u25c1think\u25b7": "\u25c1/think\u25b7",
}
_TAGS = (*_CLOSER_OF, *_CLOSER_OF.values())
_TAG = re.compile("|".join(map(re.escape, _TAGS)), re.IGNORECASE | re.ASCII)
_TAG_STARTS = {tag[:length] for tag in _TAGS for length in range(1, len(tag))}
_MAX_TAG_CHARS = max(map(len, _TAGS))


class ReasoningFilter:
    """Holds back only what may be the start of a tag. Reasoning that never ends stays hidden."""

    def __init__(self) -> None:
        self._held = ""
        self._closer: str | None = None
        self._last_shown = ""
        self._follows_tag = False

    @property
    def is_reasoning(self) -> bool:
        return self._closer is not None

    def push(self, text: str) -> str:
        shown, text = "", self._held + text
        while tag := _TAG.search(text):
            shown += self._show(text[: tag.start()]) + self._on_tag(tag[0])
            text = text[tag.end() :]
        starts = range(max(0, len(text) - _MAX_TAG_CHARS), len(text))
        cut = next((at for at in starts if text[at:].lower() in _TAG_STARTS), len(text))
        self._held = text[cut:]
        return shown + self._show(text[:cut])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._show(held)

    def _on_tag(self, tag: str) -> str:
        if self._closer is None and self._last_shown == "`":
            return self._show(tag)  # quoted as code, so the reply is about the tag
        if self._closer is None:
            self._closer = _CLOSER_OF.get(tag.lower())
        elif tag.lower() == self._closer:
            self._closer = None
        self._follows_tag = True
        return ""

    def _show(self, text: str) -> str:
        if self._closer:
            return ""
        if self._follows_tag and not self._last_shown.strip():
            text = text.lstrip()
        if text:
            self._last_shown, self._follows_tag = text[-1], False
        return text
