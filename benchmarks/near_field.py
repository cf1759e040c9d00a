"""What `noise_reduction: near_field` gains over a television, and loses of a quiet caller.

    python -m benchmarks.near_field LibriSpeech/test-other [--half HALF]

The folder is the one that benchmarks.accuracy takes. Only turn detection runs, with real voice
detection and no recogniser. Each caller is a real clip, and the television is other speakers.
"""

import argparse
import asyncio
from pathlib import Path

import numpy as np

from antiphon_engine.audio.files import read_audio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, join
from antiphon_engine.audio.vad import FRAME_MS, FRAME_SAMPLES, VadStream, VoiceDetector
from antiphon_server.session.commands import AppendAudio
from antiphon_server.session.inputs import SpeechScores
from benchmarks.turn_detection import clips
from tests.support.bare_session import BareSession
from tests.support.line_audio import at_speaking_level, down_the_line

TELEVISION_DB, DROPS_DB = 18, (0, 6, 12, 18)
TAIL_SAMPLES = 5 * LISTEN_RATE_HZ
PROMPT_MS = 1000


def quieter(samples: Pcm, by_db: float) -> Pcm:
    return (samples * 10 ** (-by_db / 20)).astype(np.int16)


def turns_ms(line: Pcm, scores: list[float], *, near_field: bool) -> list[tuple[int, int]]:
    """The start and the end of each turn."""
    bare = BareSession({"type": "server_vad", "create_response": False})
    bare.update(noise_reduction={"type": "near_field"} if near_field else None)
    bare.session.receive(AppendAudio(line[: len(scores) * FRAME_SAMPLES].tobytes()), 0)
    bare.receive(SpeechScores(scores))
    bare.quiet(20)
    starts = [event["audio_start_ms"] for event in bare.all("speech_started")]
    ends = [event["audio_end_ms"] for event in bare.all("speech_stopped")]
    return list(zip(starts, ends, strict=True))


async def measure(paths: list[Path]) -> None:
    detector, rng = VoiceDetector(), np.random.default_rng(0)
    said = [at_speaking_level(read_audio(path)) for path in paths]
    speakers = [path.name.split("-")[0] for path in paths]

    async def scored(lines: list[Pcm]) -> list[tuple[Pcm, list[float]]]:
        scores = await asyncio.gather(*(detector.score(VadStream(), line) for line in lines))
        return list(zip(lines, scores, strict=True))

    print("| | Off | `near_field` |\n|---|---|---|")
    lines = []
    for caller, speaker in zip(said, speakers, strict=True):
        others = [said[n] for n in rng.permutation(len(said)) if speakers[n] != speaker]
        sounds = [(0, caller), (0, quieter(join(others), TELEVISION_DB))]
        lines.append(down_the_line(sounds, len(caller) + TAIL_SAMPLES, rng))
    trials, cells = await scored(lines), []
    for near_field in (False, True):
        late_ms = [
            turns_ms(*trial, near_field=near_field)[-1][1] - len(caller) * 1000 // LISTEN_RATE_HZ
            for trial, caller in zip(trials, said, strict=True)
        ]
        cells.append(f"{sum(ms <= PROMPT_MS for ms in late_ms)} of {len(said)}")
    print(f"| The last turn ends within {PROMPT_MS} ms of the caller | {' | '.join(cells)} |")
    for drop_db in DROPS_DB:
        starts = [len(caller) + 2 * LISTEN_RATE_HZ for caller in said]
        lines = [
            down_the_line([(0, caller), (start, quieter(caller, drop_db))], 2 * start, rng)
            for caller, start in zip(said, starts, strict=True)
        ]
        trials, cells = await scored(lines), []
        for near_field in (False, True):
            lost: list[bool] = []
            for (line, scores), start in zip(trials, starts, strict=True):
                turns = turns_ms(line, scores, near_field=near_field)
                voiced = [n for n in range(start // FRAME_SAMPLES, len(scores)) if scores[n] >= 0.5]
                # The recogniser does not get the last 300 ms or so of a turn's closing silence.
                lost += (not any(a <= n * FRAME_MS < b - 300 for a, b in turns) for n in voiced)
            cells.append(f"{np.mean(lost):.1%}")
        print(f"| Speech in no turn, said again {drop_db} dB quieter | {' | '.join(cells)} |")
    detector.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--half", choices=("tuning", "held-out"), default="held-out")
    options = parser.parse_args()
    asyncio.run(measure(clips(options.folder, options.half)))


if __name__ == "__main__":
    main()
