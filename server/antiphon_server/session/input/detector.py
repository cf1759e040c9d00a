"""Cuts audio into scored frames, and counts speech and silence. Samples are the only clock."""

from collections import deque

import numpy as np

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, NO_SAMPLES, Pcm, join
from antiphon_engine.audio.vad import FRAME_MS, FRAME_SAMPLES
from antiphon_server.session.judges import Sound
from antiphon_server.session.limits import MAX_IDLE_AUDIO_S
from antiphon_server.session.settings import SemanticVad, ServerVad

# A click is shorter than this, and the shortest word is longer.
ONSET_FRAMES = 3
# Speech goes on until the probability falls this far below the threshold.
_HYSTERESIS = 0.15
_IDLE_FRAMES = MAX_IDLE_AUDIO_S * LISTEN_RATE_HZ // FRAME_SAMPLES


class SpeechDetector:
    """Counts speech and silence, frame by frame.

    Holds the audio that no turn owns yet. It knows nothing of a turn's stage.

    Each sample comes out once, from `take_held` or `release`, or is idle and is dropped.
    """

    def __init__(self, mode: ServerVad | SemanticVad, position: int) -> None:
        self._position = position
        self._partial_frame = NO_SAMPLES
        self._frames: deque[Pcm] = deque()
        self._probabilities: deque[float] = deque()
        self._held: deque[Pcm] = deque()
        self._voiced_frames = 0
        self._sounding_frames = 0
        """Consecutive voiced frames, including suspected echo."""
        self._silent_ms = 0
        self.configure(mode)

    def configure(self, mode: ServerVad | SemanticVad) -> None:
        vad = mode if isinstance(mode, ServerVad) else ServerVad()
        self._threshold = vad.threshold
        self._silence_threshold = max(vad.threshold - _HYSTERESIS, vad.threshold / 2)
        self._pre_roll_frames = -(-vad.prefix_padding_ms // FRAME_MS)

    @property
    def position(self) -> int:
        """Samples of the session's audio that have been examined."""
        return self._position

    @property
    def silent_ms(self) -> int:
        """The silence since the turn's last speech."""
        return self._silent_ms

    @property
    def speech_end_ms(self) -> int:
        return self._position * 1000 // LISTEN_RATE_HZ - self._silent_ms

    @property
    def held_samples(self) -> int:
        return (len(self._held) + len(self._frames)) * FRAME_SAMPLES + len(self._partial_frame)

    @property
    def has_frame(self) -> bool:
        return bool(self._probabilities)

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

    def next_frame(self) -> tuple[Pcm, Sound]:
        """Hold the next scored frame, and return it with what its score says."""
        frame, probability = self._frames.popleft(), self._probabilities.popleft()
        self._held.append(frame)
        self._position += FRAME_SAMPLES
        if probability >= self._threshold:
            self._sounding_frames += 1
            return frame, Sound.SPEECH
        self._sounding_frames = 0
        return frame, Sound.FAINT if probability >= self._silence_threshold else Sound.SILENCE

    def find_onset(self, sound: Sound) -> int | None:
        """Count a frame between turns. If speech has begun, return where its turn starts."""
        self._voiced_frames = self._voiced_frames + 1 if sound is Sound.SPEECH else 0
        if sound is not Sound.SPEECH and sound is not Sound.SUSPECTED_ECHO:
            self._sounding_frames = 0
        has_begun = self._voiced_frames >= ONSET_FRAMES
        kept_frames = self._pre_roll_frames + self._sounding_frames if has_begun else _IDLE_FRAMES
        while len(self._held) > kept_frames:
            self._held.popleft()
        if not has_begun:
            return None
        self._voiced_frames = self._silent_ms = 0
        return self._position - len(self._held) * FRAME_SAMPLES

    def count_silence(self, sound: Sound) -> None:
        """Count a frame of a turn."""
        if sound is Sound.SPEECH:
            self._silent_ms = 0
        elif self._silent_ms or sound is not Sound.FAINT:
            self._silent_ms += FRAME_MS

    def take_held(self) -> Pcm:
        """The frames that have been examined."""
        held = join(list(self._held))
        self._held.clear()
        return held

    def release(self) -> Pcm:
        """All the audio still held. The detector is then spent."""
        return join([*self._held, *self._frames, self._partial_frame])
