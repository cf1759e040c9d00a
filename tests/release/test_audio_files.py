"""Every kind of audio file that the release reads is still read, to its full length."""

import contextlib

import soundfile

from tests.release.harness import SPEECH
from tests.support.audio_forms import FORMS, with_ffmpeg, with_soundfile
from tests.support.paths import shared

ONE_SECOND = soundfile.read(SPEECH, dtype="int16")[0][:16_000]
CONTAINERS = {
    "adts": ["aac"],
    "asf": ["libmp3lame"],
    "avi": ["libmp3lame"],
    "caf": ["alac"],
    "ipod": ["alac"],
    "matroska": ["aac", "flac", "libopus", "pcm_s16le"],
    "mov": ["aac", "pcm_s16be"],
    "mp2": ["mp2"],
    "mpeg": ["mp2"],
    "mpegts": ["aac", "mp2"],
    "ogg": ["flac"],
    "wav": ["libmp3lame"],
    "wv": ["wavpack"],
}


def every_kind():
    yield from ((name, write(ONE_SECOND)) for name, write in FORMS.items())
    for container, codecs in CONTAINERS.items():
        for codec in codecs:
            yield f"{container} {codec}", with_ffmpeg(container, codec, 48_000)(ONE_SECOND)
    # RAW has no header, and SD2 keeps its own in a second file.
    for container in soundfile.available_formats().keys() - {"RAW", "SD2"}:
        for subtype in soundfile.available_subtypes(container):
            # libsndfile lists some pairs that it cannot write.
            with contextlib.suppress(soundfile.LibsndfileError):
                yield f"{container} {subtype}", with_soundfile(container, subtype)(ONE_SECOND)


def read(server, data):
    response = server.upload(data, response_format="verbose_json")
    return response.json() if response.is_success else None


def test_every_kind_of_file(server, released):
    results = {name: read(server, data) for name, data in every_kind()}
    heard = {name for name, r in results.items() if r and r["text"] and 0.95 < r["duration"] < 1.25}
    assert FORMS.keys() <= heard
    released("audio_files", heard)


def test_amr(server):
    """PyAV cannot write it, so this is a header and fifty blank frames of 20 ms."""
    assert read(server, b"#!AMR\n" + 50 * (b"\x3c" + bytes(31)))["duration"] == 1


def test_public_wav_variants(server, released):
    results = {p.name: read(server, p.read_bytes()) for p in shared("wav-variants").rglob("*.wav")}
    released("wav_variants", {f"{name}: {r['duration']:.2f} s" for name, r in results.items() if r})
