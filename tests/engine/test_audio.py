"""PCM, resampling, G.711 and voice detection."""

import asyncio

import numpy as np
import pytest

from antiphon_engine.audio import framing, pcm
from antiphon_engine.audio.vad import FRAME_SAMPLES, VadStream, VoiceDetector
from tests.support.server import fixture


@pytest.mark.parametrize("from_hz", [8000, 22050, 24000, 44100, 48000])
def test_resampling_does_not_depend_on_chunk_edges(from_hz):
    said = fixture("capital.wav", from_hz)
    resampler = pcm.Resampler(from_hz, 16_000)
    chunks = [resampler.push(chunk) for chunk in np.array_split(said, 173)]
    whole = pcm.resample(said, from_hz, 16_000)
    np.testing.assert_array_equal(pcm.join([*chunks, resampler.flush()]), whole)
    assert len(whole) == pytest.approx(len(said) * 16_000 / from_hz, abs=1)


def test_resampling_keeps_silence_silent_and_clips_overshoot():
    assert not pcm.resample(np.zeros(2400, np.int16), 24_000, 16_000).any()
    assert pcm.resample(np.full(2400, 32767, np.int16), 24_000, 16_000).min() > 0


@pytest.mark.parametrize(
    ("encoding", "codes", "levels"),
    [
        ("audio/pcmu", b"\x00\x80\xff", [-32124, 32124, 0]),
        ("audio/pcma", b"\x2a\xaa\xd5", [-32256, 32256, 8]),
    ],
)
def test_g711_matches_the_standards_extremes(encoding, codes, levels):
    assert pcm.decode(codes, encoding).tolist() == levels
    assert pcm.encode(np.array([-32768, 32767, 0], np.int16), encoding) == codes


def test_step_counts_match_those_seen_on_vllm():
    assert [framing.VOXTRAL_DEFAULT_FRAMING.total_steps(n) for n in (0, 1, 40, 12_839, 12_840)] == [
        0,
        10,
        11,
        20,
        21,
    ]
    assert [framing.VOXTRAL_DEFAULT_FRAMING.steps_ready(n) for n in (8_999, 9_000)] == [0, 1]


async def test_a_stream_scores_the_same_alone_or_batched_with_others():
    detector = VoiceDetector()
    clips = [fixture("capital.wav", 16_000), np.zeros(9000, np.int16), fixture("story.wav", 16_000)]
    batched = await asyncio.gather(*(detector.score(VadStream(), clip) for clip in clips))
    for clip, scores in zip(clips, batched, strict=True):
        stream, alone = VadStream(), []
        for start in range(0, len(clip), 3 * FRAME_SAMPLES):
            alone += await detector.score(stream, clip[start : start + 3 * FRAME_SAMPLES])
        assert alone == pytest.approx(scores, abs=1e-3)
    assert max(batched[1]) < 0.2 < 0.9 < max(batched[0])
    detector.close()
