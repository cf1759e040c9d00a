"""Fits a client's prompt and keywords, and the text before a clip, into Whisper's prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from antiphon_engine.onnx_kit.tokenizer import Tokenizer

# The prompt and the transcript share 448 positions, and 28 s of speech can need 250 of them.
_HINT_TOKENS = 160
_CONTEXT_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()
    """About what did not fit."""


def fit_prompt(tokenizer: Tokenizer, prompt: str, keywords: Sequence[str], context: str) -> Prompt:
    """Cut the keywords and the prompt to Whisper's room for them.

    Keeps the first keywords and the end of the prompt. Each may count on half of the room.
    """
    prose = _last_tokens(tokenizer, prompt, _HINT_TOKENS + 1)
    listed: list[int] = []
    warnings = []
    for count, keyword in enumerate(keywords):
        tokens = _last_tokens(tokenizer, keyword, _HINT_TOKENS + 1)
        if len(listed) + len(tokens) > _HINT_TOKENS - min(len(prose), _HINT_TOKENS // 2):
            warnings.append(
                f"Whisper has room for only the first {count} of {len(keywords)} keywords."
            )
            break
        listed += tokens
    room = _HINT_TOKENS - len(listed)
    if len(prose) > room:
        warnings.append(f"Whisper has room for only the last {room} tokens of the prompt.")
    recent = _last_tokens(tokenizer, context, _CONTEXT_TOKENS)
    return Prompt((*prose[-room:], *listed, *recent), tuple(warnings))


def _last_tokens(tokenizer: Tokenizer, text: str, most: int) -> list[int]:
    tail = text.strip()[-most * tokenizer.longest_token_chars :]
    return tokenizer.encode(" " + tokenizer.as_plain_text(tail))[-most:] if tail else []
