"""How much of a card Kokoro takes. The server plans with this, so it imports no torch."""

_SHARED_MIB = 1088
_LANE_MIB = 448
_MOST_LANES = 4
# A card of 22.5 GiB gets two lanes. A smaller one has better uses for its memory.
_CARD_MIB_PER_LANE = 11 * 1024


def lanes_on(card_mib: int) -> int:
    """How many phrases it says side by side."""
    return max(1, min(card_mib // _CARD_MIB_PER_LANE, _MOST_LANES))


def mib_on(card_mib: int) -> int:
    return _SHARED_MIB + _LANE_MIB * lanes_on(card_mib)
