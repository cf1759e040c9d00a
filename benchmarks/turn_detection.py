"""False turn ends and the wait after the last word, for each kind of turn detection.

    python -m benchmarks.turn_detection LibriSpeech/test-other [--half HALF] [--only TEXT] [FLAGS]

The folder is the one that benchmarks.accuracy takes, and the flags are those of `antiphon serve`.
Each clip gets two pauses in mid-utterance. Every time here is audio time.
"""

import argparse
import asyncio
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, join
from antiphon_engine.audio.vad import FRAME_MS, VadStream, VoiceDetector
from antiphon_server.runtime import intake
from tests.support.librispeech import read_librispeech
from tests.support.server import FAILED, Server, serving

MODES: dict[str, dict[str, object]] = {
    "server_vad, 500 ms": {"type": "server_vad"},
    "server_vad, 1000 ms": {"type": "server_vad", "silence_duration_ms": 1000},
    **{
        f"semantic_vad, {eagerness}": {"type": "semantic_vad", "eagerness": eagerness}
        for eagerness in ("high", "medium", "low")
    },
}
PAUSES_MS = (700, 1400)
# Where each pause may go, as shares of the speech.
PLACES = ((0.2, 0.45), (0.55, 0.8))
TAIL_MS = 4500
SAMPLES_PER_MS = LISTEN_RATE_HZ // 1000
GAP_MS = 60


@dataclass(frozen=True)
class Trial:
    samples: Pcm
    pauses: list[tuple[int, int]]
    """The start and the length of each, in ms."""
    speech_end_ms: int


def clips(folder: Path, half: str) -> list[Path]:
    """The halves have no speaker in common."""
    paths = sorted(path for path, _ in read_librispeech(folder))
    speakers = sorted({path.name.split("-")[0] for path in paths})
    chosen = speakers[half == "held-out" :: 2]
    return [path for path in paths if path.name.split("-")[0] in chosen]


def quietest_ms(samples: Pcm, from_ms: int, to_ms: int) -> int:
    """The clips have no word times, and the quietest moment is most often between two words."""
    span = samples[from_ms * SAMPLES_PER_MS : to_ms * SAMPLES_PER_MS].astype(float)
    energy = np.square(span).reshape(-1, SAMPLES_PER_MS).sum(axis=1)
    return from_ms + int(np.convolve(energy, np.ones(GAP_MS), "valid").argmin()) + GAP_MS // 2


def silence(duration_ms: int) -> Pcm:
    return np.zeros(duration_ms * SAMPLES_PER_MS, np.int16)


async def make_trials(paths: list[Path]) -> list[Trial]:
    detector, trials = VoiceDetector(), []
    for index, path in enumerate(paths):
        samples = read_audio(path)
        voiced = np.flatnonzero(np.array(await detector.score(VadStream(), samples)) >= 0.5)
        start_ms, end_ms = int(voiced[0]) * FRAME_MS, int(voiced[-1] + 1) * FRAME_MS
        cuts_ms = [
            quietest_ms(samples, *(round(start_ms + s * (end_ms - start_ms)) for s in shares))
            for shares in PLACES
        ]
        first_ms, second_ms = PAUSES_MS[:: -1 if index % 2 else 1]
        head, middle, rest = np.split(samples, [cut * SAMPLES_PER_MS for cut in cuts_ms])
        audio = join([head, silence(first_ms), middle, silence(second_ms), rest, silence(TAIL_MS)])
        pauses = [(cuts_ms[0], first_ms), (cuts_ms[1] + first_ms, second_ms)]
        trials.append(Trial(audio, pauses, end_ms + first_ms + second_ms))
    detector.close()
    return trials


async def turn_ends_ms(server: Server, mode: dict[str, object], trial: Trial) -> list[int]:
    options = {"turn_detection": mode, "rate_hz": LISTEN_RATE_HZ, "intent": "transcription"}
    async with server.connect(**options) as caller:
        await caller.say(trial.samples, chunk_bytes=32_000)
        await caller.sync()
        assert not caller.all(FAILED), caller.all(FAILED)
        return [event["audio_end_ms"] for event in caller.all("input_audio_buffer.speech_stopped")]


def row(name: str, trials: list[Trial], ends_ms: list[list[int]]) -> str:
    cut_at = dict.fromkeys(PAUSES_MS, 0)
    waits_ms, whole = [], 0
    for trial, ends in zip(trials, ends_ms, strict=True):
        whole += len(ends) == 1
        waits_ms.append(ends[-1] - trial.speech_end_ms)
        for start_ms, length_ms in trial.pauses:
            # The clip's own quiet may go on a little after the pause that was put in.
            cut_at[length_ms] += any(0 <= end - start_ms <= length_ms + 300 for end in ends[:-1])
    counts = [f"{count} of {len(trials)}" for count in (*cut_at.values(), whole)]
    waits = [f"{wait:.0f} ms" for wait in (np.median(waits_ms), np.mean(waits_ms), max(waits_ms))]
    return f"| {' | '.join([name, *counts, *waits])} |"


async def measure(paths: list[Path], only: str, flags: list[str]) -> None:
    # On a busy machine, a late verdict would otherwise count as an unfinished sentence.
    intake._VERDICT_DEADLINE_S *= 10
    trials = await make_trials(paths)
    pauses = [f"Ended in a {length_ms} ms pause" for length_ms in PAUSES_MS]
    heads = ["Mode", *pauses, "Clips kept whole", "Median wait", "Mean wait", "Longest wait"]
    print(f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    async with serving("--engine", "local", "--transcribe-only", *flags) as server:
        for name in (name for name in MODES if only in name):
            ends_ms = [await turn_ends_ms(server, MODES[name], trial) for trial in trials]
            print(row(name, trials, ends_ms), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--half", choices=("tuning", "held-out"), default="held-out")
    parser.add_argument("--only", default="", help="the modes whose name holds this text")
    options, flags = parser.parse_known_args()
    asyncio.run(measure(clips(options.folder, options.half), options.only, flags))


if __name__ == "__main__":
    main()
