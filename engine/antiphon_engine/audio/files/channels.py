"""Turns a recording's channels into tracks to transcribe: one mix, or one for each speaker."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from antiphon_engine.audio.files.bleed import BleedGate
from antiphon_engine.audio.files.likeness import MARGIN_SAMPLES, SPAN_SAMPLES, STEP_SAMPLES, Span
from antiphon_engine.audio.files.mixing import Mixer
from antiphon_engine.audio.pcm import Pcm, from_float
from antiphon_engine.audio.vad import Floats

_CLEARLY_LOUDER_DB = 10
# Evidence that a channel has speech which another lacks. It counts above zero. Any other sound
# wears it down, so a stray span does not split an hour of ordinary stereo or of music.
_WHEN_LOUDER, _WHEN_UNRELATED, _OTHERWISE = 2, 1, -0.5
_MOST, _LEAST_WHEN_FAINTER, _LEAST = 6, -1, -3


@dataclass(frozen=True, slots=True)
class TrackAudio:
    """The next samples of one track."""

    channel: int | None
    """None while the track is a mix of all the channels."""
    samples: Pcm


class Speakers:
    """Finds the channels that hold different speech, and how they bleed into each other."""

    def __init__(self) -> None:
        self.channels: list[int] = []
        """Empty, or at least two, in the order in which they first spoke."""
        self.gate = BleedGate()
        self._evidence: dict[tuple[int, int], float] = {}
        self._spoke: list[int] = []

    def hear(self, span: Span) -> None:
        active = [channel for channel in range(len(span.waves)) if span.is_active(channel)]
        for channel, other in itertools.product(active, range(len(span.waves))):
            if channel != other and channel not in self.channels:
                self._weigh(span, channel, other)
        if not self.channels:
            pairs = itertools.combinations(self._spoke, 2)
            differing = ([a, b] for a, b in pairs if self._leads(a, b) and self._leads(b, a))
            self.channels = next(differing, [])
        for channel in self._spoke if self.channels else ():
            if all(self._leads(channel, other) for other in self.channels):
                self.channels.append(channel)
        self.gate.learn(span, self.channels)

    def _leads(self, channel: int, other: int) -> bool:
        return self._evidence.get((channel, other), 0) > 0

    def _weigh(self, span: Span, channel: int, other: int) -> None:
        evidence = self._evidence.get((channel, other), 0)
        is_louder = span.is_louder(channel, other, _CLEARLY_LOUDER_DB)
        is_fainter = span.is_louder(other, channel, _CLEARLY_LOUDER_DB)
        is_own = is_louder or not span.is_related(channel, other)
        if is_own and evidence >= _MOST:
            return
        if is_own and span.has_speech(channel):
            evidence += _WHEN_LOUDER if is_louder else _WHEN_UNRELATED
            if evidence > 0 and channel not in self._spoke:
                self._spoke.append(channel)
        elif evidence <= 0 or not is_fainter:
            # Bleed and a quiet line's noises say little about who may speak there.
            least = min(evidence, _LEAST_WHEN_FAINTER if is_fainter else _LEAST)
            evidence = max(evidence + _OTHERWISE, least)
        self._evidence[channel, other] = evidence


def find_speakers(blocks: Iterable[Floats]) -> Generator[Speakers]:
    """Reads a recording through, and after each step yields what is known so far."""
    speakers = Speakers()
    for _ in _after_hearing(_steps(blocks), speakers):
        yield speakers


def to_tracks(blocks: Iterable[Floats], surveyed: Speakers | None) -> Generator[list[TrackAudio]]:
    """Yields the same stretch of time for each track, with the tracks always in one order.

    `surveyed` is what `find_speakers` found. With None, as for a pipe, they are found on the way:
    the mix becomes the first speaker's track, and each later one's begins just before they speak.
    """
    speakers, mixer = surveyed or Speakers(), Mixer()
    for step, span in _steps(blocks) if surveyed else _after_hearing(_steps(blocks), speakers):
        channels = speakers.channels
        if not channels:
            yield [TrackAudio(None, from_float(mixer.mix(step)))]
            continue
        if not span or len(span.waves) <= max(channels):
            # A recording may begin with fewer channels than it comes to have.
            mix = from_float(mixer.mix(step))
            yield [TrackAudio(channel, mix * (channel == channels[0])) for channel in channels]
            continue
        if surveyed:
            speakers.gate.learn(span, channels)
        waves = {channel: speakers.gate.own_sound(span, channel, channels) for channel in channels}
        yield [TrackAudio(c, from_float(w[MARGIN_SAMPLES:][: len(step)])) for c, w in waves.items()]


def _after_hearing(
    steps: Iterable[tuple[Floats, Span | None]], speakers: Speakers
) -> Iterator[tuple[Floats, Span | None]]:
    """Holds each step back until `speakers` has heard the next. Mono is not held."""
    held: deque[tuple[Floats, Span | None]] = deque()
    for step, span in steps:
        held.append((step, span))
        if span:
            speakers.hear(span)
        while len(held) > bool(span):
            yield held.popleft()
    yield from held


def _steps(blocks: Iterable[Floats]) -> Iterator[tuple[Floats, Span | None]]:
    """The same audio, shaped (samples, channels), and with more than one channel its `Span`."""
    held = np.zeros((MARGIN_SAMPLES, 1), np.float32)
    for block in blocks:
        width = max(held.shape[1], block.shape[1])
        if width == 1:
            yield block, None
            continue
        held = np.concatenate([_widened(held, width), _widened(block, width)])
        while len(held) >= SPAN_SAMPLES:
            yield _first_step(held)
            held = held[STEP_SAMPLES:]
    while len(held) > MARGIN_SAMPLES:
        yield _first_step(held)
        held = held[STEP_SAMPLES:]


def _first_step(held: Floats) -> tuple[Floats, Span]:
    waves = np.zeros((held.shape[1], SPAN_SAMPLES), np.float32)
    waves[:, : len(held)] = held[:SPAN_SAMPLES].T
    return held[MARGIN_SAMPLES:][:STEP_SAMPLES], Span(waves)


def _widened(block: Floats, width: int) -> Floats:
    """Mono goes to every channel, and any other channels that are missing are silent."""
    if block.shape[1] in (1, width):
        return np.broadcast_to(block, (len(block), width))
    return np.pad(block, [(0, 0), (0, width - block.shape[1])])
