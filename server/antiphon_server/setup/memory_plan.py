"""The one plan of a card's memory, which the server, `antiphon doctor` and compose all read."""

from dataclasses import dataclass, replace

from antiphon_engine.kokoro import gpu_memory as kokoro
from antiphon_engine.voxtral import gpu_memory as voxtral
from antiphon_server.setup.gpu import GpuMemory

# For a desktop that shares the card, and for the error in the models' own figures.
SPARE_MIB = 1024
_MOST_OF_CARD = 0.92
# Kokoro is worth its memory if Voxtral still has this much cache, which is 17 conversations.
_LEAST_CACHE_BESIDE_KOKORO_MIB = 1024

# Cards of 22.5 to 24 GiB get one split, which holds 48 conversations.
_BASE_CARD_MIB = 24 * 1024
_BASE_VOXTRAL_CACHE_MIB = 2784
_BASE_CHAT_CACHE_MIB = 1536
# The chat cache's part of what a larger card adds, and its limit. Voxtral gets the rest.
_CHAT_SHARE = 0.3
_MOST_CHAT_CACHE_MIB = 12 * 1024
# Qwen3-4B in FP8 is 4.2 GiB of weights, and vLLM's context, activations and graphs are the rest.
_CHAT_MODEL_MIB = 5504
_CHAT_GRAPHS_MIB_PER_REPLY = 2
_CHAT_CACHE_MIB_PER_REPLY = 48


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """What each model's process takes of the card. One that does not run there takes 0."""

    voxtral_cache_mib: int
    voxtral_weights_mib: int = voxtral.WEIGHTS_MIB
    kokoro_mib: int = 0
    chat_cache_mib: int = 0

    @property
    def voxtral_mib(self) -> int:
        return voxtral.mib_with(self.voxtral_cache_mib, self.voxtral_weights_mib)

    @property
    def chat_replies(self) -> int:
        """How many replies the chat model writes at once."""
        return self.chat_cache_mib // _CHAT_CACHE_MIB_PER_REPLY

    @property
    def chat_mib(self) -> int:
        graphs_mib = _CHAT_GRAPHS_MIB_PER_REPLY * self.chat_replies
        return self.chat_cache_mib and _CHAT_MODEL_MIB + graphs_mib + self.chat_cache_mib

    @property
    def total_mib(self) -> int:
        return self.voxtral_mib + self.kokoro_mib + self.chat_mib


def plan_with_chat(card_mib: int) -> MemoryPlan:
    """Compose's split between all three models.

    It depends on the card's size alone, so its two containers agree whichever starts first.
    """
    card_mib = max(card_mib, _BASE_CARD_MIB)
    base = MemoryPlan(
        _BASE_VOXTRAL_CACHE_MIB,
        kokoro_mib=kokoro.mib_on(_BASE_CARD_MIB),
        chat_cache_mib=_BASE_CHAT_CACHE_MIB,
    )
    added_mib = card_mib - _BASE_CARD_MIB
    chat_cache_mib = min(_BASE_CHAT_CACHE_MIB + int(added_mib * _CHAT_SHARE), _MOST_CHAT_CACHE_MIB)
    plan = replace(base, kokoro_mib=kokoro.mib_on(card_mib), chat_cache_mib=chat_cache_mib)
    room_mib = base.total_mib + added_mib - plan.kokoro_mib - plan.chat_mib
    return replace(plan, voxtral_cache_mib=voxtral.cache_mib_within(room_mib, voxtral.WEIGHTS_MIB))


def plan_for_server(
    memory: GpuMemory,
    *,
    with_kokoro: bool | None = None,
    weights_mib: int = voxtral.WEIGHTS_MIB,
    cache_mib: int | None = None,
    spare_mib: int = SPARE_MIB,
) -> MemoryPlan:
    """The split of what is free between Voxtral and Kokoro.

    Unless the arguments say otherwise, Kokoro is in it if it fits, and the cache takes the rest.
    """

    def plan(kokoro_mib: int) -> MemoryPlan:
        room_mib = memory.free_mib - kokoro_mib - spare_mib
        room_mib = min(room_mib, int(_MOST_OF_CARD * memory.total_mib))
        rest_mib = voxtral.cache_mib_within(room_mib, weights_mib)
        return MemoryPlan(rest_mib if cache_mib is None else cache_mib, weights_mib, kokoro_mib)

    both = plan(kokoro.mib_on(memory.total_mib))
    if with_kokoro is None and cache_mib is None:
        with_kokoro = both.voxtral_cache_mib >= _LEAST_CACHE_BESIDE_KOKORO_MIB
    elif with_kokoro is None:
        with_kokoro = both.total_mib <= memory.free_mib
    return both if with_kokoro else plan(0)


def describe(plan: MemoryPlan) -> str:
    conversations, streams = voxtral.expected_sessions(plan.voxtral_cache_mib)
    voice = f", and Kokoro {plan.kokoro_mib / 1024:.1f} GiB" if plan.kokoro_mib else ""
    return (
        f"Voxtral takes up to {plan.voxtral_mib / 1024:.1f} GiB{voice}. With default settings, its "
        f"{plan.voxtral_cache_mib / 1024:.1f} GiB of KV cache holds about {conversations} "
        f"conversations or {streams} transcription streams."
    )
