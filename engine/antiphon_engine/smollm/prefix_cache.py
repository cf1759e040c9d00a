"""Reuses the model's state for the part of a prompt that it has read before."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

MIN_GAIN_TOKENS = 16


@dataclass(slots=True)
class _Loaded:
    generator: Any
    prefixes: set[tuple[str, ...]] = field(default_factory=set)
    reserved_tokens: int = 0


class PrefixCache:
    """Generates through CTranslate2's cache of static prompts. Blocks, and is thread-safe.

    That cache matches whole prefixes only, cannot extend one, and never evicts. So it is given a
    budget, and when that is spent the model is loaded afresh and the old one is let go.
    """

    def __init__(self, load: Callable[[], Any], budget_tokens: int) -> None:
        self._load = load
        self._budget_tokens = budget_tokens
        self._loaded = _Loaded(load())
        self._lock = threading.Lock()

    def known_tokens(self, prompt: Sequence[str]) -> int:
        """The length of the longest prefix of `prompt` that need not be read again."""
        with self._lock:
            prefixes = list(self._loaded.prefixes)
        matches = (len(known) for known in prefixes if tuple(prompt[: len(known)]) == known)
        return max(matches, default=0)

    def generate(self, prompt: Sequence[str], stable_tokens: int, **options: Any) -> None:
        """The first `stable_tokens` will be seen again, so they are kept if that costs little."""
        loaded = self._loaded
        known = self.known_tokens(prompt[:-1])
        is_worth_keeping = stable_tokens >= max(2 * known, known + MIN_GAIN_TOKENS)
        if is_worth_keeping and self._reserve(loaded, stable_tokens):
            known = stable_tokens
        self._run(loaded, prompt, known, options)

    def remember(self, prefix: Sequence[str]) -> None:
        """Read a prefix ahead of need."""
        gain_tokens = len(prefix) - self.known_tokens(prefix)
        if gain_tokens < MIN_GAIN_TOKENS or len(prefix) > self._budget_tokens:
            return
        loaded = self._loaded
        if not self._reserve(loaded, len(prefix)):
            loaded = _Loaded(self._load(), reserved_tokens=len(prefix))
        self._run(loaded, [*prefix, prefix[-1]], len(prefix), {"max_length": 1})
        self._loaded = loaded

    def _reserve(self, loaded: _Loaded, tokens: int) -> bool:
        with self._lock:
            if fits := loaded.reserved_tokens + tokens <= self._budget_tokens:
                loaded.reserved_tokens += tokens
        return fits

    def _run(
        self, loaded: _Loaded, prompt: Sequence[str], static_tokens: int, options: dict[str, Any]
    ) -> None:
        static = tuple(prompt[:static_tokens])
        loaded.generator.generate_batch(
            [list(prompt[static_tokens:])],
            static_prompt=list(static) or None,
            include_prompt_in_result=False,
            **options,
        )
        with self._lock:
            loaded.prefixes.add(static)
