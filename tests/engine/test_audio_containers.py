"""The less common containers and codecs are read too, to their full length."""

import pytest
import soundfile

from antiphon_engine.audio.files import read_audio
from tests.support.audio_forms import with_ffmpeg, with_soundfile
from tests.support.paths import FIXTURES

ONE_SECOND = soundfile.read(FIXTURES / "capital.wav", dtype="int16")[0][:16_000]
LINEAR = "PCM_16 PCM_24 PCM_32 FLOAT DOUBLE ALAW ULAW"
SUBTYPES = {
    "AIFF": f"{LINEAR} PCM_S8 PCM_U8 GSM610 IMA_ADPCM",
    "AU": f"{LINEAR} PCM_S8 G721_32 G723_24 G723_40",
    "CAF": f"{LINEAR} PCM_S8 ALAC_16 ALAC_20 ALAC_24 ALAC_32",
    "FLAC": "PCM_S8 PCM_16 PCM_24",
    "NIST": "PCM_S8 PCM_16 PCM_24 PCM_32 ALAW ULAW",
    "RF64": f"{LINEAR} PCM_U8",
    "W64": f"{LINEAR} PCM_U8 GSM610 IMA_ADPCM MS_ADPCM",
    "WAV": f"{LINEAR} PCM_U8 G721_32 GSM610 IMA_ADPCM MS_ADPCM NMS_ADPCM_16 NMS_ADPCM_32",
    "WAVEX": f"{LINEAR} PCM_U8",
}
CODECS = {
    "adts": "aac",
    "asf": "libmp3lame",
    "avi": "libmp3lame",
    "caf": "alac",
    "ipod": "alac",
    "matroska": "aac flac libopus pcm_s16le",
    "mov": "aac pcm_s16be",
    "mp2": "mp2",
    "mpeg": "mp2",
    "mpegts": "aac mp2",
    "ogg": "flac",
    "wav": "libmp3lame",
    "wv": "wavpack",
}


@pytest.fixture
def seconds_in(tmp_path):
    def read(data):
        (tmp_path / "audio").write_bytes(data)
        return len(read_audio(tmp_path / "audio", rate_hz=16_000)) / 16_000

    return read


@pytest.mark.parametrize("container", SUBTYPES)
def test_what_libsndfile_writes(seconds_in, container):
    for subtype in SUBTYPES[container].split():
        assert 0.95 < seconds_in(with_soundfile(container, subtype)(ONE_SECOND)) < 1.25, subtype


@pytest.mark.parametrize("container", CODECS)
def test_what_ffmpeg_writes(seconds_in, container):
    for codec in CODECS[container].split():
        assert 0.95 < seconds_in(with_ffmpeg(container, codec, 48_000)(ONE_SECOND)) < 1.25, codec


def test_amr(seconds_in):
    """PyAV cannot write it, so this is a header and fifty blank frames of 20 ms."""
    assert seconds_in(b"#!AMR\n" + 50 * (b"\x3c" + bytes(31))) == 1
