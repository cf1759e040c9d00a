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
_SENTENCE_ENDS = "\n.!?\u2026\u3002\uff01\uff1f"


def missing_opener(reply: str) -> str:
    """The tag that a chat template opened in the prompt, if the reply's first tag closes one."""
    first = _TAG.search(reply)
    closer = first[0].lower() if first else None
    return next((opener for opener in _CLOSER_OF if _CLOSER_OF[opener] == closer), "")


class ReasoningFilter:
    """Hides what follows a tag at the start of a sentence, up to its closing tag or for good.

    A tag in mid-sentence is the sentence's subject, and stays. Only a tag's start is held back.
    """

    def __init__(self) -> None:
        self._held = ""
        self._closer: str | None = None
        self._last_shown = ""
        self._follows_tag = False
        self._is_in_sentence = False

    @property
    def is_reasoning(self) -> bool:
        return self._closer is not None

    def push(self, text: str) -> str:
        shown: list[str] = []
        text, done = self._held + text, 0
        for tag in _TAG.finditer(text):
            shown += self._show(text[done : tag.start()]), self._on_tag(tag[0])
            done = tag.end()
        text = text[done:]
        starts = range(max(0, len(text) - _MAX_TAG_CHARS), len(text))
        cut = next((at for at in starts if text[at:].lower() in _TAG_STARTS), len(text))
        self._held = text[cut:]
        return "".join(shown) + self._show(text[:cut])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._show(held)

    def _on_tag(self, tag: str) -> str:
        if self._closer is None and self._is_in_sentence:
            return self._show(tag)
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
        if last := text.rstrip(" \t")[-1:]:
            self._is_in_sentence = last not in _SENTENCE_ENDS
        return text
