"""A turn's recent input, kept for replays. Places are samples from the start of the turn."""

from collections import deque

import numpy as np

from antiphon_engine.audio.pcm import Pcm, join
from antiphon_engine.contract.turn_audio import TurnInput


class KeptInput:
    """What the recogniser has been given, for as long as it may have to be given again."""

    def __init__(self) -> None:
        self.items: deque[TurnInput] = deque()
        self.end_samples = 0

    def add(self, item: TurnInput) -> None:
        self.items.append(item)
        self.end_samples += _length(item)

    def between(self, start: int, end: int) -> Pcm:
        pieces, at = [], self.end_samples
        for item in reversed(self.items):
            if at <= start:
                break
            at -= _length(item)
            if isinstance(item, np.ndarray) and at < end:
                pieces.append(item[max(start - at, 0) : end - at])
        return join(pieces[::-1])

    def forget_before(self, start: int) -> None:
        at = self.end_samples - sum(map(_length, self.items))
        while self.items and (at := at + _length(self.items[0])) <= start:
            self.items.popleft()

    def take_from(self, start: int) -> list[TurnInput]:
        taken: list[TurnInput] = []
        while self.end_samples > start and self.items:
            item = self.items.pop()
            self.end_samples -= _length(item)
            if isinstance(item, np.ndarray) and self.end_samples < start:
                head, item = np.split(item, [start - self.end_samples])
                self.add(head)
            taken.append(item)
        return taken[::-1]


def _length(item: TurnInput) -> int:
    return len(item) if isinstance(item, np.ndarray) else 0
