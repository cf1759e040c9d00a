"""Voice detection with Silero VAD v6 (MIT, see SILERO_LICENSE), batched across streams."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.resources import files
from typing import NamedTuple, TypeAlias

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, to_float

FRAME_SAMPLES = 512
FRAME_MS = FRAME_SAMPLES * 1000 // LISTEN_RATE_HZ
_CONTEXT_SAMPLES = 64
_STATE_SIZE = 128
_RATE = np.array(LISTEN_RATE_HZ, np.int64)
# A long recording takes its turn in slices, so that live streams never wait behind it.
_FRAMES_PER_ROUND = 16
# A model call costs much the same for one stream as for several. So once streams crowd into a
# round, the next waits a little for more of them.
_CROWD_JOBS = 3
_CROWDED_ROUND_S = 0.012
# Left alone, the LSTM comes to take a run of short words on a quiet line for background, and then
# misses up to two in five spoken digits. So its cells fade, with a half-life of 0.4 s.
_CELL_DECAY = np.float32(0.95)

Floats: TypeAlias = NDArray[np.float32]


@dataclass(slots=True)
class VadStream:
    """What the model remembers of one stream. Score one run of frames at a time."""

    state: Floats = field(default_factory=lambda: np.zeros((2, _STATE_SIZE), np.float32))
    context: Pcm = field(default_factory=lambda: np.zeros(_CONTEXT_SAMPLES, np.int16))


@dataclass(slots=True)
class _Job:
    stream: VadStream
    frames: Pcm
    result: asyncio.Future[list[float]]


class _Step(NamedTuple):
    speech: list[float]
    state: Floats


class VoiceDetector:
    """Scores the frames of all waiting streams in one model call, on a thread of its own."""

    def __init__(self) -> None:
        options = onnxruntime.SessionOptions()
        options.inter_op_num_threads = options.intra_op_num_threads = 1
        self._model = onnxruntime.InferenceSession(
            (files(__name__) / "silero_vad.onnx").read_bytes(),
            options,
            providers=["CPUExecutionProvider"],
        )
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="vad")
        # Bounded by the number of streams, since each waits for its answer.
        self._waiting: list[_Job] = []
        self._busy = False
        self._round_began_s = 0.0

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    async def score(self, stream: VadStream, samples: Pcm) -> list[float]:
        """The probability of speech in each whole frame of `samples`."""
        frames = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
        loop = asyncio.get_running_loop()
        probabilities: list[float] = []
        for start in range(0, len(frames), _FRAMES_PER_ROUND):
            job = _Job(stream, frames[start : start + _FRAMES_PER_ROUND], loop.create_future())
            self._waiting.append(job)
            if not self._busy:
                self._busy = True
                loop.call_soon(self._start_round)
            probabilities += await job.result
        return probabilities

    def score_blocking(self, samples: Pcm) -> list[float]:
        """Like `score`, for a clip on its own, on the caller's thread."""
        frames = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
        stream = VadStream()
        steps = self._run(_windows([(stream, frames)]), stream.state[:, np.newaxis])
        return [step.speech[0] for step in steps]

    def _start_round(self) -> None:
        jobs = [job for job in self._waiting if not job.result.done()]
        self._waiting = []
        self._busy = bool(jobs)
        if not jobs:
            return
        # Longest first, so that the streams of each step are a prefix of those of the last.
        jobs.sort(key=lambda job: -len(job.frames))
        loop = asyncio.get_running_loop()
        self._round_began_s = loop.time()
        state = np.stack([job.stream.state for job in jobs], axis=1)
        windows = _windows([(job.stream, job.frames) for job in jobs])
        scored = loop.run_in_executor(self._thread, self._run, windows, state)
        scored.add_done_callback(lambda _: self._finish_round(jobs, scored))

    def _run(self, windows: list[Floats], state: Floats) -> list[_Step]:
        """Score a batch, on the detector's thread.

        Little but model calls: each other NumPy call may wait for the event loop's GIL again.
        """
        steps = []
        for window in windows:
            inputs = {"input": window, "state": state[:, : len(window)], "sr": _RATE}
            speech, state = self._model.run(None, inputs)
            state[1] *= _CELL_DECAY
            steps.append(_Step(speech[:, 0].tolist(), state))
        return steps

    def _finish_round(self, jobs: list[_Job], scored: asyncio.Future[list[_Step]]) -> None:
        error = scored.exception()
        for row, job in enumerate(jobs):
            if job.result.done():
                continue
            if error:
                job.result.set_exception(error)
                continue
            steps = scored.result()[: len(job.frames)]
            job.stream.state = steps[-1].state[:, row].copy()
            job.stream.context = job.frames[-1, -_CONTEXT_SAMPLES:].copy()
            job.result.set_result([step.speech[row] for step in steps])
        spacing_s = _CROWDED_ROUND_S if len(jobs) >= _CROWD_JOBS else 0
        asyncio.get_running_loop().call_at(self._round_began_s + spacing_s, self._start_round)


def _windows(jobs: list[tuple[VadStream, Pcm]]) -> list[Floats]:
    """For each step, the next frame of every stream that has one, after a little context."""
    steps = len(jobs[0][1])
    audio = np.zeros((len(jobs), _CONTEXT_SAMPLES + steps * FRAME_SAMPLES), np.int16)
    for row, (stream, frames) in enumerate(jobs):
        audio[row, :_CONTEXT_SAMPLES] = stream.context
        audio[row, _CONTEXT_SAMPLES : _CONTEXT_SAMPLES + frames.size] = frames.ravel()
    windows = []
    for step in range(steps):
        rows, start = sum(len(frames) > step for _, frames in jobs), step * FRAME_SAMPLES
        windows.append(to_float(audio[:rows, start : start + _CONTEXT_SAMPLES + FRAME_SAMPLES]))
    return windows
