import asyncio
import contextlib

import numpy as np

from antiphon_engine.audio.pcm import join
from antiphon_engine.audio.vad import FRAME_SAMPLES, VadStream, VoiceDetector
from tests.support.digits import lay_out_as_published
from tests.support.spoken_digits import read_recordings


async def test_a_long_run_of_digits_on_a_quiet_line_is_still_speech(tmp_path):
    recordings = read_recordings(lay_out_as_published(tmp_path))
    gap = np.zeros(6 * FRAME_SAMPLES, np.int16)

    async def missed(detector, speaker):
        stream = VadStream()
        digits = [join([r.samples, gap]) for r in recordings if r.speaker == speaker]
        return sum([max(await detector.score(stream, digit)) < 0.5 for digit in digits])

    with contextlib.closing(VoiceDetector()) as detector:
        speakers = {recording.speaker for recording in recordings}
        assert sum(await asyncio.gather(*(missed(detector, name) for name in speakers))) <= 3
