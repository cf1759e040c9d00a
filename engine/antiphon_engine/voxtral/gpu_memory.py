"""What Voxtral takes of a card, and how many sessions its KV cache holds.

The server plans with this before the model loads, so it imports no torch.
"""

# The leading silence and 5 s of speech, which is the middle of a long turn.
TYPICAL_TURN_TOKENS = 96
# A caller in a conversation speaks for about a third of the time, and is counted at a half.
_CONVERSATIONS_PER_TURN = 2
# So many streams have room to reach `max_model_len`. Beyond them, long and short turns even out.
_FULL_LENGTH_STREAMS = 64
# No card is fast enough for more, so request tables and graphs for them would be wasted.
_MOST_CONVERSATIONS = 512

# The published model in bfloat16, at the default context.
_BLOCK_MIB = 16
_RESERVED_BLOCKS = 4
_FULL_BLOCKS = 22
_TYPICAL_BLOCKS = 7
LEAST_CACHE_MIB = (_RESERVED_BLOCKS + _FULL_BLOCKS) * _BLOCK_MIB
WEIGHTS_MIB = 8448
DECODER_WEIGHTS_GB = 6.9
# The embeddings and norms stay in 16 bits.
FP8_WEIGHTS_RATIO = 0.57
# The CUDA context and activations, and the graphs, which grow with the largest batch.
_WORKSPACE_MIB = 1536
_SLOT_MIB = 3


def conversations_in(free_blocks: int, typical_blocks: int) -> int:
    """How many sessions fit whose callers stop to hear replies, and then hold no blocks."""
    return free_blocks * _CONVERSATIONS_PER_TURN // typical_blocks


def streams_in(free_blocks: int, full_blocks: int, typical_blocks: int) -> int:
    """How many sessions fit whose callers never stop."""
    spare_blocks = free_blocks - _FULL_LENGTH_STREAMS * full_blocks
    if spare_blocks < 0:
        return free_blocks // full_blocks
    return _FULL_LENGTH_STREAMS + spare_blocks // typical_blocks


def session_slots(cache_mib: float) -> int:
    """The most sessions of either kind that a cache of this size is ever asked to hold."""
    turns = int(cache_mib) // (_TYPICAL_BLOCKS * _BLOCK_MIB)
    conversations = conversations_in(int(cache_mib) // _BLOCK_MIB, _TYPICAL_BLOCKS)
    return max(1, turns, min(conversations, _MOST_CONVERSATIONS))


def expected_sessions(cache_mib: int) -> tuple[int, int]:
    """The conversations, or the streams, that the published model admits with default settings."""
    free_blocks = max(0, cache_mib // _BLOCK_MIB - _RESERVED_BLOCKS)
    conversations = min(conversations_in(free_blocks, _TYPICAL_BLOCKS), session_slots(cache_mib))
    return conversations, streams_in(free_blocks, _FULL_BLOCKS, _TYPICAL_BLOCKS)


def mib_with(cache_mib: int, weights_mib: int) -> int:
    """All that the process takes, with a KV cache of this size."""
    return weights_mib + _WORKSPACE_MIB + cache_mib + _SLOT_MIB * session_slots(cache_mib)


def cache_mib_within(room_mib: int, weights_mib: int) -> int:
    """The largest KV cache with which the process stays within `room_mib`, or 0."""
    sizes = range(room_mib // _BLOCK_MIB * _BLOCK_MIB, 0, -_BLOCK_MIB)
    return next((mib for mib in sizes if mib_with(mib, weights_mib) <= room_mib), 0)
