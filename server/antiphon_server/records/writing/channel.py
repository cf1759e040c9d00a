"""One side of a record's audio, which keeps from the disk whatever must not be there yet."""

from collections.abc import Iterable, Iterator

import numpy as np

from antiphon_engine.audio.pcm import Pcm
from antiphon_server.records.audio_file import AudioWriter, Side
from antiphon_server.records.cards.watch import Span


class Channel:
    """Places are counted in frames, and the file changes only in `erase` and `flush`."""

    def __init__(self, file: AudioWriter, side: Side, rate_hz: int) -> None:
        self.end = 0
        self._file = file
        self._side = side
        self._rate_hz = rate_hz
        self._new: list[tuple[int, bytearray]] = []
        self._withheld: list[tuple[int, Pcm]] = []
        self._silent: list[range] = []
        """Where the file has silence in place of the withheld audio."""

    def add(self, start: int, pcm: bytes) -> None:
        if start == self.end and self._new:
            self._new[-1][1].extend(pcm)
        else:
            self._new.append((start, bytearray(pcm)))
        self.end = start + len(pcm) // 2

    def erase(self, span: Span) -> None:
        """Make it silence for good."""
        erased = self._frames_of(span)
        self._take_new()
        self._withheld = [
            (part.start, samples[part.start - start : part.stop - start])
            for start, samples in self._withheld
            for part in _without(range(start, start + len(samples)), [erased])
        ]
        for part in _without(self._written(erased), self._silent):
            self._file.write(self._side, part.start, np.zeros(len(part), np.int16))

    def flush(self, hidden: Iterable[Span]) -> None:
        """Write all but these spans. What they cover is kept, until a flush leaves them out."""
        silent = _merged(map(self._frames_of, hidden))
        taken_back = [
            (part.start, self._file.read(self._side, part.start, part.stop))
            for frames in silent
            for part in _without(self._written(frames), self._silent)
        ]
        for start, samples in taken_back:
            if samples.any():
                self._file.write(self._side, start, np.zeros_like(samples))
                self._withheld.insert(0, (start, samples))  # Newer audio is written over it.
        self._take_new()
        waiting, self._withheld, self._silent = self._withheld, [], silent
        for start, samples in waiting:
            whole = range(start, start + len(samples))
            shown = list(_without(whole, silent))
            for part in shown:
                self._file.write(self._side, part.start, samples[part.start - start :][: len(part)])
            for part in _without(whole, shown):
                self._withheld.append((part.start, samples[part.start - start :][: len(part)]))
        self._file.grow(self.end)

    def _take_new(self) -> None:
        self._withheld += [(start, np.frombuffer(pcm, "<i2")) for start, pcm in self._new]
        self._new = []

    def _frames_of(self, span: Span) -> range:
        return range(*(max(0, round(at_ms * self._rate_hz / 1000)) for at_ms in span))

    def _written(self, frames: range) -> range:
        return range(frames.start, min(frames.stop, self._file.frames))


def _merged(ranges: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for each in sorted(filter(None, ranges), key=lambda each: each.start):
        if merged and each.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, each.stop))
        else:
            merged.append(each)
    return merged


def _without(whole: range, holes: list[range]) -> Iterator[range]:
    """`holes` are in order."""
    start = whole.start
    for hole in filter(None, holes):
        if part := range(start, min(hole.start, whole.stop)):
            yield part
        start = max(start, hole.stop)
    if start < whole.stop:
        yield range(start, whole.stop)
