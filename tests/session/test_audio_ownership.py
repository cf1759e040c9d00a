"""Each sample belongs to exactly one turn, or to none."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from antiphon_engine.audio.pcm import join, resample
from antiphon_engine.audio.vad import FRAME_SAMPLES
from antiphon_engine.contract.engine import Transcript
from antiphon_server.session.errors import Refused
from tests.support.bare_session import LOUD, RATE_HZ, BareSession

seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)
VAD = {"type": "server_vad", "create_response": False}
STEPS = st.lists(
    st.integers(0, 7001) | st.sampled_from(["commit", "clear", "respond", "cancel", "final"]),
    max_size=40,
)


@seeded
@given(STEPS, st.sampled_from([8000, 16000, 24000, 44100]))
def test_the_engine_gets_each_committed_sample_once_in_its_own_turn(steps, rate_hz):
    bare, rng = BareSession(rate_hz=rate_hz), np.random.default_rng(0)
    buffered, expected = b"", []
    for step in [*steps, "commit"]:
        if isinstance(step, int):
            data = rng.bytes(step)
            buffered += data
            bare.append(data)
        elif step in ("commit", "clear"):
            said = np.frombuffer(buffered[: len(buffered) // 2 * 2], np.int16)
            said, buffered = resample(said, rate_hz, RATE_HZ), b""
            if step == "commit" and not len(said):
                with pytest.raises(Refused, match="empty"):
                    bare.send("input_audio_buffer.commit")
            else:
                bare.send(f"input_audio_buffer.{step}")
                expected += [said] if step == "commit" else []
            assert bare.session.pending_bytes == 0
        elif step == "final":
            bare.engine(*(Transcript(turn, "hi", final=True) for turn in bare.port.committed))
        else:
            with contextlib.suppress(Refused):
                bare.send("response.create" if step == "respond" else "response.cancel")
    assert len(bare.port.committed) == len(expected)
    for turn_id, said in zip(bare.port.committed, expected, strict=True):
        np.testing.assert_array_equal(bare.port.audio_of(turn_id), said)
    assert sorted(bare.port.opened) == sorted(bare.port.committed + bare.port.dropped)


def numbered_audio(runs):
    """Runs of quiet and loud frames in turn. A frame's second sample is its number."""
    loud = np.concatenate([np.full(count, index % 2) for index, count in enumerate(runs)])
    frames = np.zeros((len(loud), FRAME_SAMPLES), np.int16)
    frames[:, 0], frames[:, 1] = loud * LOUD, np.arange(len(loud))
    return frames


def turns_of(data, chunk_bytes):
    bare = BareSession(VAD)
    for start in range(0, len(data), chunk_bytes):
        bare.append(data[start : start + chunk_bytes])
    times = [e.get("audio_start_ms", e.get("audio_end_ms")) for e in bare.events]
    return [bare.port.audio_of(turn).tolist() for turn in bare.port.committed], times


@seeded
@given(st.lists(st.integers(3, 40), min_size=2, max_size=9), st.integers(301, 40_001))
def test_detected_turns_hold_all_speech_once_whatever_the_chunking(runs, chunk_bytes):
    frames = numbered_audio([*runs, *[0] * (len(runs) % 2), 20])
    turns, times = turns_of(frames.tobytes(), chunk_bytes)
    assert (turns, times) == turns_of(frames.tobytes(), frames.nbytes)
    numbers = [number for turn in turns for number in turn[1::FRAME_SAMPLES]]
    assert numbers == sorted(set(numbers))
    assert set(numbers) >= set(np.flatnonzero(frames[:, 0]).tolist())
    for turn in turns:
        assert turn == frames[turn[1] : turn[1] + len(turn) // FRAME_SAMPLES].ravel().tolist()


def test_pending_input_counts_what_is_held_until_the_commit():
    bare = BareSession(VAD, rate_hz=24_000)
    bare.append(np.full(24_000, 2 * LOUD, np.int16).tobytes() + b"\x01")
    assert bare.session.pending_bytes > 0
    bare.send("input_audio_buffer.commit")
    assert bare.session.pending_bytes == 0
    assert len(bare.port.audio_of(bare.port.committed[0])) == RATE_HZ


def test_changing_turn_detection_in_mid_turn_loses_no_sample():
    bare, said = BareSession(), np.arange(LOUD, LOUD + 9000, dtype=np.int16)
    bare.append(said[:3001])
    bare.update(turn_detection=VAD)
    bare.append(said[3001:6002])
    bare.update(turn_detection=None)
    bare.append(said[6002:])
    bare.send("input_audio_buffer.commit")
    (turn_id,) = bare.port.committed
    np.testing.assert_array_equal(bare.port.audio_of(turn_id), said)


def test_changing_the_rate_in_mid_turn_releases_the_old_resamplers_tail():
    bare, said = BareSession(rate_hz=24_000), np.arange(6000, dtype=np.int16)
    bare.append(said)
    bare.update(format={"type": "audio/pcm", "rate": RATE_HZ})
    bare.append(said)
    bare.send("input_audio_buffer.commit")
    expected = join([resample(said, 24_000, RATE_HZ), said])
    np.testing.assert_array_equal(bare.port.audio_of(bare.port.committed[0]), expected)


def test_silence_reaches_no_turn_and_is_not_hoarded():
    bare = BareSession(VAD)
    bare.quiet(10_000)
    assert bare.port.opened == []
    assert bare.session.pending_bytes <= 5 * 2 * RATE_HZ
