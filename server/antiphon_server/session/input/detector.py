"""Cuts a stream of scored frames into turns. Samples are the only clock."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from antiphon_engine.audio.echo import EchoDetector
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, NO_SAMPLES, Pcm, join
from antiphon_engine.audio.vad import FRAME_MS, FRAME_SAMPLES
from antiphon_engine.contract.turn_audio import Pause
from antiphon_server.session.cadence import Cadence
from antiphon_server.session.insistence import Insistence
from antiphon_server.session.limits import MAX_IDLE_AUDIO_S
from antiphon_server.session.settings import Eagerness, SemanticVad, ServerVad

# A click is shorter than this, and the shortest word is longer.
_ONSET_FRAMES = 3
# Speech goes on until the probability falls this far below the threshold.
_HYSTERESIS = 0.15
# This much silence stays with the words before it. Later silence is held back from the engine.
_PAUSE_MS = 192
# Over a reply the words are needed sooner, since the reply plays on until they come.
_OVERLAP_PAUSE_MS = 160
_IDLE_FRAMES = MAX_IDLE_AUDIO_S * LISTEN_RATE_HZ // FRAME_SAMPLES
# Short speech over a reply is judged by its words after this much silence, at the latest.
_OVERLAP_WAIT_MS = 500

# A gathered turn ends at its first pause after this long, or sooner at this much silence.
_GATHERED_SAMPLES = 22 * LISTEN_RATE_HZ
_GATHERED_WAIT_MS = 2000

# Silence that ends a turn, in ms: after a finished sentence, and after an unfinished one.
SEMANTIC_WAITS_MS: dict[Eagerness, tuple[int, int]] = {
    "high": (256, 1000),
    "medium": (384, 2000),
    "auto": (384, 2000),
    "low": (480, 4000),
}
# The one wait for a recogniser that gives no drafts to judge.
FIXED_WAITS_MS: dict[Eagerness, int] = {"high": 500, "medium": 800, "auto": 800, "low": 1600}


@dataclass(frozen=True, slots=True)
class Began:
    at_samples: int


@dataclass(frozen=True, slots=True)
class Resumed:
    pass


@dataclass(frozen=True, slots=True)
class Insisted:
    """Speech in doubt has gone on for too long to be a backchannel."""


@dataclass(frozen=True, slots=True)
class EndedInDoubt:
    """The turn has all its audio. `Ended` follows once `in_doubt` has been cleared."""


@dataclass(frozen=True, slots=True)
class Ended:
    at_samples: int


Cut: TypeAlias = Began | Pcm | Pause | Resumed | Insisted | EndedInDoubt | Ended


class TurnDetector:
    """Each sample that goes in comes out once, from `cuts` or `release`, or is idle and dropped."""

    def __init__(
        self,
        mode: ServerVad | SemanticVad,
        position: int,
        *,
        in_turn: bool,
        gets_verdicts: bool,
        echo: EchoDetector | None,
    ) -> None:
        self.position = position
        """Samples of the session's audio that have been examined."""
        self.in_turn = in_turn
        self.in_doubt = False
        """Set on `Began` for speech over a reply, until it is known whether it was meant."""
        self.merges_short_turns = False
        """Join short turns into ones that nearly fill the recogniser's window."""
        self._began_samples = position
        self._insistence = Insistence()
        self._cadence = Cadence()
        self._callers_frames = 0
        self._has_ended = False
        self._echo = echo
        self._gets_verdicts = gets_verdicts
        self._partial_frame = NO_SAMPLES
        self._frames: deque[Pcm] = deque()
        self._probabilities: deque[float] = deque()
        self._held: deque[Pcm] = deque()
        self._voiced_frames = 0
        self._sounding_frames = 0
        """The run of speech up to now, with what only resembled an echo that was never found."""
        self._silent_ms = 0
        self._paused = False
        self._finished: bool | None = None
        self.configure(mode)

    def configure(self, mode: ServerVad | SemanticVad) -> None:
        vad = mode if isinstance(mode, ServerVad) else ServerVad()
        self._threshold = vad.threshold
        self._silence_threshold = max(vad.threshold - _HYSTERESIS, vad.threshold / 2)
        self._pre_roll_frames = -(-vad.prefix_padding_ms // FRAME_MS)
        if isinstance(mode, ServerVad):
            waits_ms = (mode.silence_duration_ms,) * 2
        elif self._gets_verdicts:
            waits_ms = SEMANTIC_WAITS_MS[mode.eagerness]
        else:
            waits_ms = (FIXED_WAITS_MS[mode.eagerness],) * 2
        self._finished_wait_ms, self._unfinished_wait_ms = waits_ms
        self._heeds_cadence = isinstance(mode, SemanticVad) and mode.eagerness != "high"

    @property
    def held_samples(self) -> int:
        return (len(self._held) + len(self._frames)) * FRAME_SAMPLES + len(self._partial_frame)

    @property
    def was_echo(self) -> bool:
        """An echo has been found since the turn began, and hardly any speech after that."""
        return self._callers_frames < _ONSET_FRAMES

    @property
    def is_held_up(self) -> bool:
        """The voice has not sunk as it does at the end of a sentence."""
        return self._heeds_cadence and self._cadence.is_held_up

    @property
    def awaits_verdict(self) -> bool:
        """The next frame may not be examined until `judge` says whether the sentence ended.

        Waiting here makes the turns independent of how fast the recogniser runs.
        """
        unjudged = self._paused and self._finished is None
        if self.in_doubt:
            return self._has_ended or (unjudged and self._gets_verdicts)
        return unjudged and self._finished_wait_ms <= self._silent_ms < self._unfinished_wait_ms

    def push(self, samples: Pcm) -> Pcm:
        """Take audio, and return the whole frames that now need `add_scores`."""
        samples = np.concatenate((self._partial_frame, samples))
        whole = len(samples) - len(samples) % FRAME_SAMPLES
        self._partial_frame = samples[whole:]
        self._frames.extend(samples[:whole].reshape(-1, FRAME_SAMPLES))
        return samples[:whole]

    def add_scores(self, probabilities: list[float]) -> None:
        # Scores that were under way when a commit replaced the detector have no frames here.
        if len(self._probabilities) + len(probabilities) <= len(self._frames):
            self._probabilities.extend(probabilities)

    def judge(self, *, finished: bool, has_words: bool = True) -> None:
        if self._paused and self._finished is None:
            self._finished = finished
            # One backchannel does not count towards the next. But what an echo has left of a
            # sentence's first word may be too little to read.
            if has_words or not self._line_echoes:
                self._insistence.restart()

    def release(self) -> Pcm:
        """All the audio still held. The detector is then spent."""
        return join([*self._held, *self._frames, self._partial_frame])

    def cuts(self) -> Iterator[Cut]:
        speech: list[Pcm] = []
        while True:
            if not self._has_ended and self._turn_is_over():
                self._has_ended = True
                if self.in_doubt:
                    yield EndedInDoubt()
            if self._has_ended and not self.in_doubt:
                self.in_turn = self._paused = self._has_ended = False
                # Gathering waits longer than it was told to, which must not move the turn's end.
                extra_ms = (
                    max(0, self._silent_ms - self._unfinished_wait_ms)
                    if self.merges_short_turns
                    else 0
                )
                self._silent_ms = 0
                self._insistence, self._cadence = Insistence(), Cadence()
                yield Ended(self.position - extra_ms // FRAME_MS * FRAME_SAMPLES)
            if not self._probabilities or self.awaits_verdict:
                break
            probability = self._take_frame()
            if not self.in_turn and (began := self._examine_idle(probability)):
                yield began
            if not self.in_turn:
                continue
            if resumed := self._examine_turn(probability):
                yield resumed
            if self.in_doubt and self._insistence.is_reached(line_echoes=self._line_echoes):
                yield Insisted()
            if not self._paused:
                speech += self._held
                self._held.clear()
                if self._silent_ms >= self._pause_ms:
                    self._paused, self._finished = True, None
                    yield join(speech)
                    yield Pause(self._silent_ms // FRAME_MS * FRAME_SAMPLES)
                    speech = []
        if speech:
            yield join(speech)

    @property
    def _line_echoes(self) -> bool:
        return self._echo is not None and self._echo.line_echoes

    @property
    def _pause_ms(self) -> int:
        pause_ms = _PAUSE_MS
        if self.in_doubt:
            pause_ms = FRAME_MS if self._insistence.is_overdue else _OVERLAP_PAUSE_MS
        return min(pause_ms, max(self._finished_wait_ms, FRAME_MS))

    def _take_frame(self) -> float:
        """Holds the next frame, and gives the probability that it is the caller's speech."""
        frame, probability = self._frames.popleft(), self._probabilities.popleft()
        self._held.append(frame)
        self.position += FRAME_SAMPLES
        self._sounding_frames = self._sounding_frames + 1 if probability >= self._threshold else 0
        is_echo = self._hears_echo(frame, probability)
        if is_echo and self._line_echoes:
            probability = self._sounding_frames = 0
        elif is_echo:
            # Only a suspicion, so neither speech nor a pause: the verdict waits for the search.
            probability = self._silence_threshold if self.in_doubt else 0
        is_callers = probability >= self._threshold
        self._callers_frames += is_callers
        if is_callers and self.in_turn and self._heeds_cadence:
            self._cadence.hear(frame)
        if is_callers and (self.in_doubt or not self.in_turn):
            self._insistence.hear(frame)
        elif is_echo or not self._paused:
            self._insistence.wait(has_begun=self.in_doubt)
        return probability

    def _hears_echo(self, frame: Pcm, probability: float) -> bool:
        if self._echo is None:
            return False
        retractions = self._echo.retractions
        is_echo = self._echo.hears_echo(frame, is_speech=probability >= self._silence_threshold)
        if self._echo.retractions > retractions:
            self._insistence.restart()
            self._callers_frames = 0
        return is_echo

    def _turn_is_over(self) -> bool:
        wait_ms = self._finished_wait_ms if self._finished else self._unfinished_wait_ms
        if self.merges_short_turns:
            is_full = self.position - self._began_samples >= _GATHERED_SAMPLES
            wait_ms = 0 if is_full else max(wait_ms, _GATHERED_WAIT_MS)
        if self.in_doubt:
            wait_ms = min(wait_ms, _OVERLAP_WAIT_MS)
        return self._paused and self._silent_ms >= wait_ms

    def _examine_idle(self, probability: float) -> Began | None:
        self._voiced_frames = self._voiced_frames + 1 if probability >= self._threshold else 0
        self.in_turn = self._voiced_frames >= _ONSET_FRAMES
        turn_frames = self._pre_roll_frames + self._sounding_frames
        while len(self._held) > (turn_frames if self.in_turn else _IDLE_FRAMES):
            self._held.popleft()
        if not self.in_turn:
            return None
        self._voiced_frames, self._callers_frames = 0, _ONSET_FRAMES
        self._began_samples = self.position - len(self._held) * FRAME_SAMPLES
        return Began(self._began_samples)

    def _examine_turn(self, probability: float) -> Resumed | None:
        if probability >= self._threshold:
            was_paused, self._paused, self._silent_ms = self._paused, False, 0
            return Resumed() if was_paused else None
        if self._silent_ms or probability < self._silence_threshold:
            self._silent_ms += FRAME_MS
        return None
