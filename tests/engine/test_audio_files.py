import io
import socket
import struct

import av
import numpy as np
import pytest
import soundfile

from antiphon_engine.audio.files import (
    AudioFileError,
    AudioTooLong,
    read_audio,
    stream_audio,
)
from antiphon_engine.audio.pcm import join, resample
from tests.support.audio_forms import FORMS, video, with_ffmpeg, with_soundfile
from tests.support.paths import FIXTURES, shared

CLEAN_PATH = FIXTURES / "capital.wav"
CLEAN = soundfile.read(CLEAN_PATH, dtype="int16")[0]


def likeness(samples):
    """The correlation with the clean file, at the best of the delays that codecs add."""
    a, b = CLEAN.astype(float), samples.astype(float)
    size = len(a) + len(b)
    lags = np.fft.irfft(np.fft.rfft(b, size) * np.fft.rfft(a, size).conj(), size)
    return lags.max() / np.linalg.norm(a) / np.linalg.norm(b)


def test_a_plain_wav_is_read_sample_for_sample():
    assert np.array_equal(read_audio(CLEAN_PATH), CLEAN)
    assert abs(len(read_audio(CLEAN_PATH, rate_hz=24000)) - 1.5 * len(CLEAN)) <= 1


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_speech_whatever_it_is_called(form, tmp_path):
    path = tmp_path / "misnamed.RAW"
    path.write_bytes(FORMS[form](CLEAN))
    samples = read_audio(path)
    assert -16 <= len(samples) - len(CLEAN) < 3200
    assert likeness(samples) > 0.95
    assert np.array_equal(read_audio(io.BytesIO(path.read_bytes())), samples)


@pytest.mark.parametrize("between", [b"", bytes(4096)], ids=["joined", "padded"])
def test_mp3_files_put_end_to_end_are_read_whole(between):
    mp3 = FORMS["mp3"](CLEAN)
    samples = read_audio(io.BytesIO(mp3 + between + mp3 + between))
    assert 0 <= len(samples) - 2 * len(CLEAN) < 6400
    assert all(likeness(half) > 0.95 for half in np.array_split(samples, 2))


class Pipe(io.BytesIO):
    """Gives a little at a time, cutting headers and samples anywhere."""

    def seekable(self):
        return False

    def read(self, size):
        return super().read(min(size, 31 if self.tell() < 100 else 1001))


@pytest.mark.parametrize("form", FORMS)
def test_a_pipe_gives_what_the_file_does(form):
    data = FORMS[form](CLEAN)
    piped, whole = read_audio(Pipe(data)).astype(int), read_audio(io.BytesIO(data))
    # Without seeking, FFmpeg cannot tell where an MP3's closing padding begins.
    assert 0 <= len(piped) - len(whole) <= (800 if form == "mp3" else 0)
    assert abs(piped[: len(whole)] - whole).max() <= 32


@pytest.mark.parametrize(
    "form", ["wav_streamed_length_max", "wav_float_six_channels", "flac", "ogg_opus", "mp3", "webm"]
)
def test_a_pipe_gives_its_audio_before_it_ends(form):
    data = FORMS[form](np.tile(CLEAN, 8))
    pipe = Pipe(data)
    next(samples for samples in stream_audio(pipe) if len(samples))
    assert pipe.tell() < len(data) / 4


def test_a_wav_that_is_cut_short_in_a_pipe_is_refused():
    with pytest.raises(AudioFileError, match="cut short"):
        read_audio(Pipe(CLEAN_PATH.read_bytes()[:30000]))


@pytest.mark.parametrize("source", [io.BytesIO, Pipe])
def test_raw_samples_are_read_at_the_rate_given(source):
    data = resample(CLEAN, 16_000, 44_100).tobytes()
    samples = join(list(stream_audio(source(data), raw_rate_hz=44_100)))[:, 0]
    assert abs(len(samples) - len(CLEAN)) <= 1 and likeness(samples) > 0.99


def starts_s(samples):
    """Where the clean file is found."""
    size = len(samples) + len(CLEAN)
    match = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(CLEAN, size).conj(), size)
    found = np.flatnonzero(match > 0.9 * match.max())
    return found[np.diff(found, prepend=-len(CLEAN)) > 8000] / 16_000


@pytest.mark.parametrize("container", ["matroska", "mpegts"])
@pytest.mark.parametrize("times_s", [[5], [0, len(CLEAN) / 16_000 + 5]], ids=["late", "hole"])
@pytest.mark.parametrize("source", [io.BytesIO, Pipe])
def test_audio_keeps_the_clock_of_its_video(container, times_s, source):
    data = video(container, dict.fromkeys(times_s, CLEAN))
    assert starts_s(read_audio(source(data))) == pytest.approx(times_s, abs=0.1)


def test_a_broadcast_whose_clock_jumps_loses_nothing_and_gains_no_silence():
    parts = [video("mpegts", {0: CLEAN}, origin_s) for origin_s in (500, 100, 2000)]
    samples = read_audio(io.BytesIO(b"".join(parts)))
    assert len(starts_s(samples)) == 3 and len(samples) < 3 * len(CLEAN) + 16_000


def test_a_hole_counts_towards_the_limit():
    data = video("matroska", {0: CLEAN, 8: CLEAN})
    with pytest.raises(AudioTooLong):
        next(stream_audio(io.BytesIO(data), max_duration_s=7))


def test_floats_that_are_not_numbers_or_too_loud_are_tamed():
    file = io.BytesIO()
    soundfile.write(file, np.array([np.nan, np.inf, -7, 0.5]), 16000, "FLOAT", format="WAV")
    assert read_audio(file).tolist() == [0, 32767, -32768, 16384]


BROKEN_VARIANTS = {
    "test-44100Hz-le-1ch-4bytes-early-eof-no-data.wav": "no data chunk",
    "test-44100Hz-le-1ch-4bytes-early-eof.wav": "cut short",
    "test-44100Hz-le-1ch-4bytes-incomplete-chunk.wav": "no format chunk",
}


def test_public_wav_variants_are_read_or_refused_with_the_cause():
    paths = {path.name: path for path in shared("wav-variants").rglob("*.wav")}
    for name, cause in BROKEN_VARIANTS.items():
        with pytest.raises(AudioFileError, match=cause):
            read_audio(paths.pop(name))
    read = {name: read_audio(path).astype(int) for name, path in paths.items()}
    assert all(len(samples) for samples in read.values())
    for family in ("3ch-5S", "1ch-4bytes", "2ch-32bit"):
        first, *others = (samples for name, samples in read.items() if family in name)
        assert others
        assert all(abs(other - first).max() <= 2 for other in others), family


def patched(offset, layout, value):
    data = bytearray(CLEAN_PATH.read_bytes())
    struct.pack_into(layout, data, offset, value)
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"Dear diary, this is not audio.\n" * 50, "not audio"),
        (CLEAN.tobytes(), "not audio"),
        (CLEAN_PATH.read_bytes()[:30000], "cut short"),
        (FORMS["wav_rf64"](CLEAN)[:30000], "cut short"),
        (patched(40, "<I", 0)[:44], "no audio"),
        (patched(22, "<H", 0), "no channels"),
        (patched(24, "<I", 1), "sample rate of 1 Hz"),
        (FORMS["flac"](CLEAN)[:20000], "damaged|cut short"),
        (FORMS["m4a"](CLEAN)[:5000], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_the_cause(data, cause):
    with pytest.raises(AudioFileError, match=cause):
        read_audio(io.BytesIO(data))


STATING_A_LENGTH = {
    "mp3": FORMS["mp3"],
    "aiff": FORMS["aiff"],
    "au": with_soundfile("AU", "PCM_16"),
    "w64": with_soundfile("W64", "PCM_16"),
    "caf": with_soundfile("CAF", "PCM_16"),
    "flac": FORMS["flac"],
    "webm": with_ffmpeg("webm", "libopus", 48000),
    "wma": with_ffmpeg("asf", "mp2", 16000),
    "avi": with_ffmpeg("avi", "mp2", 16000),
    "video": lambda samples: video("matroska", {0: samples}),
}


@pytest.mark.parametrize("source", [io.BytesIO, Pipe])
@pytest.mark.parametrize("form", STATING_A_LENGTH)
def test_half_of_a_file_whose_header_gives_its_length_is_refused(form, source):
    data = STATING_A_LENGTH[form](np.tile(CLEAN, 4))
    assert len(read_audio(source(data))) >= 4 * len(CLEAN) - 16
    with pytest.raises(AudioFileError, match=r"cut short|damaged"):
        read_audio(source(data[: len(data) // 2]))


def test_an_mp4_with_its_index_first_is_refused_when_cut_between_packets(tmp_path):
    with av.open(path := tmp_path / "a.m4a", "w", container_options={"movflags": "faststart"}) as f:
        stream = f.add_stream("aac", rate=16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(CLEAN[None], "s16", "mono")
        frame.sample_rate = 16000
        f.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(path) as whole:
        middle = [packet.pos for packet in whole.demux()][10]
    with pytest.raises(AudioFileError, match="cut short"):
        read_audio(io.BytesIO(path.read_bytes()[:middle]))


def test_a_length_that_is_only_guessed_from_the_first_frames_refuses_nothing():
    quiet, loud = (
        with_soundfile("MP3", "MPEG_LAYER_III")(part) for part in (0 * CLEAN, np.tile(CLEAN, 4))
    )
    data = (quiet + loud).replace(b"Xing", bytes(4))
    assert len(read_audio(io.BytesIO(data))) >= 5 * len(CLEAN)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(AudioFileError, match="No such file"):
        read_audio(tmp_path / "gone.wav")
    with pytest.raises(AudioFileError, match="directory"):
        read_audio(tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_random_damage_never_escapes_as_another_error(form):
    random = np.random.default_rng(0)
    original = np.frombuffer(FORMS[form](CLEAN[:4000]), np.uint8)
    refusals = []
    for _ in range(20):
        data = original.copy()
        data[random.integers(0, 120, 4)] = random.integers(0, 256, 4)
        try:
            assert read_audio(io.BytesIO(data.tobytes()), max_duration_s=5).dtype == np.int16
        except AudioFileError as error:
            refusals.append(str(error))
    assert all(message.startswith("The ") and "\n" not in message for message in refusals)


@pytest.mark.parametrize("form", ["wav_rf64", "flac", "webm"])
def test_a_long_file_is_refused_without_reading_it_all(form):
    class Counting(io.BytesIO):
        read_bytes = 0

        def read(self, size=-1):
            data = super().read(size)
            self.read_bytes += len(data)
            return data

    data = FORMS[form](np.tile(CLEAN, 30))
    file = Counting(data)
    with pytest.raises(AudioTooLong, match="limit of 2 s"):
        read_audio(file, max_duration_s=2)
    assert file.read_bytes < len(data) / 2


@pytest.mark.parametrize("form", ["wav_rf64", "flac"])
def test_a_file_of_exactly_the_limit_is_read(form):
    assert len(read_audio(io.BytesIO(FORMS[form](CLEAN[:32000])), max_duration_s=2)) == 32000


def test_a_playlist_opens_nothing_that_it_names(tmp_path):
    (tmp_path / "other.ts").write_bytes(with_ffmpeg("mpegts", "aac", 48000)(CLEAN))
    assert likeness(read_audio(tmp_path / "other.ts")) > 0.9
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
        for name, text in {
            "local.m3u8": hls.format(tmp_path / "other.ts"),
            "remote.m3u8": hls.format(url),
            "list.ffconcat": "ffconcat version 1.0\nfile other.ts\n",
        }.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(AudioFileError):
                read_audio(tmp_path / name)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
