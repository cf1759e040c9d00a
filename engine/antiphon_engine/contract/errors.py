"""The errors that engines raise on purpose. Their messages are written for users."""

import re

_MAX_LOGGED_CHARS = 300
_MAX_SEARCHED_CHARS = 100_000
# Taking out anything shorter would garble the text, and hide nothing.
_MIN_PRIVATE_CHARS = 4
# A gateway may quote a key of its own, or ours with the middle starred out.
_KEY_LIKE = re.compile(
    r"\b(?:Bearer|Basic) [\w.~+/=-]{8,}|\b(?:sk|gsk|hf|xai)[-_][\w.*-]{6,}|\bAIza[\w-]+"
    r"|(?<![\w*-])[\w-]*\*{3}[\w*-]*"
)


class StartupError(Exception):
    """The server cannot start. The message is one line: the cause, then the remedy."""


class BackendError(Exception):
    """A model or a back end failed at one piece of work.

    `code` and `message` reach the client. What a back end said belongs in `detail`, for the log.
    """

    def __init__(self, code: str, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.detail = detail


class RecogniserRestarting(BackendError):
    """The recogniser died and is coming back, so a segment may be replayed once it is healthy."""

    def __init__(self, message: str) -> None:
        super().__init__("engine_restarting", message)


class ContextLengthExceeded(BackendError):
    """The prompt leaves no position for output. Raised before anything is generated."""

    def __init__(self, prompt_tokens: int | None, limit_tokens: int | None) -> None:
        prompt = f"The prompt of {prompt_tokens} tokens" if prompt_tokens else "The prompt"
        limit = f" of {limit_tokens} tokens" if limit_tokens else ""
        super().__init__(
            "context_length_exceeded",
            f"{prompt} leaves no room for a reply in the model's context{limit}.",
        )
        self.prompt_tokens = prompt_tokens
        self.limit_tokens = limit_tokens


def for_log(text: str, *private: str | None) -> str:
    """A back end's own words as one short line, without `private` or anything like a key."""
    text = text[:_MAX_SEARCHED_CHARS]
    for secret in sorted(filter(None, private), key=len, reverse=True):
        if len(secret) >= _MIN_PRIVATE_CHARS:
            text = text.replace(secret, "[hidden]")
    return " ".join(_KEY_LIKE.sub("[hidden]", text).split())[:_MAX_LOGGED_CHARS]
