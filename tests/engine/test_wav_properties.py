"""What holds for any WAV file, in each of the readers. The files are random, from fixed seeds."""

import contextlib
import io
import struct

import numpy as np
import pytest

from antiphon_engine.audio.files import AudioFileError, read_audio
from antiphon_engine.audio.pcm import join
from antiphon_engine.remote.wav_stream import WavStream

RATE_HZ = 16_000
SEEDS = range(60)


def chunk(name, body):
    return struct.pack("<4sI", name, len(body)) + body + bytes(len(body) % 2)


def random_wav(rng):
    """A file in any plain layout with other chunks around its own, and the samples in it."""
    samples = (rng.integers(-128, 128, rng.integers(300, 2000)) * 256).astype(np.int16)
    channels, (tag, width) = (
        rng.integers(1, 5),
        rng.choice([(1, 1), (1, 2), (1, 3), (1, 4), (3, 4)]),
    )
    values = samples.repeat(channels)
    if tag == 3:
        data = (values / 32768).astype("<f4").tobytes()
    elif width == 1:
        data = (values // 256 + 128).astype(np.uint8).tobytes()
    else:
        data = (values.astype("<i4") << 16).view(np.uint8).reshape(-1, 4)[:, -width:].tobytes()
    frame_bytes = channels * width
    fields = struct.pack("<HIIHH", channels, RATE_HZ, RATE_HZ * frame_bytes, frame_bytes, 8 * width)
    layout = struct.pack("<H", tag) + fields
    if rng.random() < 0.5:
        guid = struct.pack("<I", tag) + bytes.fromhex("00001000800000aa00389b71")
        layout = b"\xfe\xff" + fields + struct.pack("<HHI", 22, 8 * width, 0) + guid

    def others():
        sizes = rng.integers(0, 40, rng.integers(3))
        return b"".join(chunk(b"JUNK", rng.bytes(size + 1)) for size in sizes)

    head = b"WAVE" + others() + chunk(b"fmt ", layout) + others()
    file = chunk(b"RIFF", head + chunk(b"data", data) + others())
    return file, samples, 16 + len(head) + len(data)


class Trickle(io.BytesIO):
    """A pipe that cuts its bytes anywhere."""

    def __init__(self, data, rng):
        super().__init__(data)
        self._rng = rng

    def seekable(self):
        return False

    def read(self, size):
        return super().read(min(size, self._rng.choice([1, 7, 60, 3000])))


def as_file(data, _):
    return read_audio(io.BytesIO(data), max_duration_s=10)


def as_pipe(data, rng):
    return read_audio(Trickle(data, rng), max_duration_s=10)


def as_voice(data, rng):
    stream, pipe = WavStream(RATE_HZ), Trickle(data, rng)
    return join([*map(stream.push, iter(lambda: pipe.read(3000), b"")), stream.flush()])


def cases():
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        yield seed, rng, *random_wav(rng)


@pytest.mark.parametrize("read", [as_file, as_pipe, as_voice])
def test_every_sample_is_read_and_nothing_else(read):
    for seed, rng, data, samples, _ in cases():
        assert np.array_equal(read(data, rng), samples), seed


@pytest.mark.parametrize("read", [as_file, as_pipe])
def test_a_file_cut_anywhere_before_its_last_samples_is_refused(read):
    for _, rng, data, _, audio_end in cases():
        for end in rng.integers(1, 120), rng.integers(120, audio_end - 128):
            with pytest.raises(AudioFileError):
                read(data[:end], rng)


@pytest.mark.parametrize("read", [as_file, as_pipe, as_voice])
def test_a_damaged_header_gives_bounded_audio_or_a_refusal(read):
    for seed, rng, data, _, _ in cases():
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(12, 100, 3)] = rng.choice([0, 1, 127, 255], 3)
        with contextlib.suppress(AudioFileError):
            # At the lowest rate that is read, a byte becomes 16 samples.
            assert len(read(damaged.tobytes(), rng)) <= 16 * len(data), seed
