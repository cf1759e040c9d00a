"""One face for tokenizers 1.x and for the 0.x releases that vLLM installs."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

UNFINISHED_CHARACTER = "\ufffd"
_ZERO_WIDTH_SPACE = "\u200b"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        description = (folder / "tokenizer.json").read_text("utf-8")
        loaded: Any = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._inner = loaded.compile() if hasattr(loaded, "compile") else loaded
        self.control_ids: dict[str, int] = {
            token["content"]: token["id"]
            for token in json.loads(description)["added_tokens"]
            if token["special"] or token["content"].startswith("<")
        }
        self._control_start = re.compile(f"(?={'|'.join(map(re.escape, self.control_ids))})(.)")
        self.longest_token_chars = max(map(len, self._inner.get_vocab()))

    def as_plain_text(self, text: str) -> str:
        """Break up anything in a user's text that would be read as a control token."""
        well_formed = text.encode("utf-8", "replace").decode()
        return self._control_start.sub(rf"\1{_ZERO_WIDTH_SPACE}", well_formed)

    def encode(self, text: str) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._inner.decode(list(ids), skip_special_tokens=True)
        return text

    def names(self, ids: Sequence[int]) -> list[str]:
        return [self._inner.id_to_token(number) for number in ids]
