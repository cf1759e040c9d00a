import io
import itertools

import numpy as np
import pytest
import soundfile

from antiphon_engine.audio.pcm import join, to_float
from antiphon_engine.contract.errors import BackendError
from antiphon_engine.remote.speech import RemoteSpeech
from antiphon_engine.remote.wav_stream import WavStream
from tests.support.backends import MODEL, Backend, Speech, tone, wav_header
from tests.support.engine_caller import started


@pytest.fixture
def backend():
    with Backend() as backend:
        yield backend
        backend.wait_until(lambda: backend.open_connections == 0)


def voice_at(backend, **options):
    return started(RemoteSpeech(backend.url, None, None, **options))


async def collect(chunks):
    return [samples async for samples in chunks]


def assert_is_the_tone(samples):
    assert abs(samples.astype(int) - tone(0.5))[200:-200].max() < 20


async def test_speech_streams_whole_samples_even_from_odd_chunks(backend):
    backend.speeches.append(Speech(chunk_s=2001 / 48000))
    async with voice_at(backend) as voice:
        chunks = await collect(voice.speak("Two words", "marin", 1.25))
    assert np.array_equal(join(chunks), tone(0.4))
    assert backend.speech_requests == [
        {
            "model": MODEL,
            "input": "Two words",
            "voice": "marin",
            "speed": 1.25,
            "response_format": "wav",
        }
    ]


@pytest.mark.parametrize("rate_hz", [16_000, 22_050, 44_100, 48_000])
async def test_a_voice_at_any_rate_has_its_pitch_and_plays_before_it_has_all_come(backend, rate_hz):
    backend.speeches.append(Speech(rate_hz=rate_hz, stall_after=2))
    async with voice_at(backend) as voice:
        chunks = voice.speak("Two words", "alloy", 1)
        first = await anext(chunks)
        backend.release()
        assert_is_the_tone(join([first, *await collect(chunks)]))


def sound_file(subtype, kind="WAV", channels=1):
    file = io.BytesIO()
    frames = np.tile(to_float(tone(0.5, 22_050))[:, None], channels)
    soundfile.write(file, frames, 22_050, subtype, format=kind)
    return file.getvalue()


RAW = tone(0.5, 22_050).tobytes()
ANSWERS = {
    "24 bits, stereo, extensible": (sound_file("PCM_24", "WAVEX", 2), None),
    "floats": (sound_file("FLOAT"), None),
    "a length of zero": (wav_header(22_050, 0) + RAW, None),
    "tags at the end": (sound_file("PCM_16") + b"LIST\x05\0\0\0INFO!\0", None),
    "a file for each sentence": (
        wav_header(22_050, 9000) + RAW[:9000] + wav_header(22_050, len(RAW) - 9000) + RAW[9000:],
        None,
    ),
    "flac": (sound_file("PCM_16", "FLAC"), None),
    "raw, with its rate stated": (RAW, "audio/pcm;rate=22050"),
    "raw": (tone(0.5).tobytes(), "audio/pcm"),
}


@pytest.mark.parametrize("form", ANSWERS)
async def test_an_answer_in_any_form_sounds_the_same(backend, form):
    data, content_type = ANSWERS[form]
    backend.speeches.append(Speech(chunks=[data], content_type=content_type))
    async with voice_at(backend) as voice:
        assert_is_the_tone(join(await collect(voice.speak("Hi", "alloy", 1))))


@pytest.mark.parametrize("form", [form for form in ANSWERS if ANSWERS[form][0][:4] == b"RIFF"])
def test_a_wav_may_be_cut_anywhere(form):
    data, stream = ANSWERS[form][0], WavStream(24_000)
    cuts = [*range(150), *range(150, len(data), 1001), len(data)]
    pieces = [stream.push(data[start:end]) for start, end in itertools.pairwise(cuts)]
    assert_is_the_tone(join([*pieces, stream.flush()]))


async def test_a_server_with_no_wav_is_asked_for_pcm(backend):
    backend.speeches.append(Speech(status=400, error="response_format must be mp3 or pcm"))
    async with voice_at(backend) as voice:
        for _ in range(2):
            assert_is_the_tone(join(await collect(voice.speak("Two words", "alloy", 1))))
    assert [body["response_format"] for body in backend.speech_requests] == ["wav", "pcm", "pcm"]
    assert backend.accepted_connections == 1


@pytest.mark.parametrize(
    "refusal",
    [
        Speech(status=404),
        Speech(status=422, error="Bad input: {'voice': 'marin', 'response_format': 'wav'}"),
        Speech(drop_after=0),
        Speech(chunks=[wav_header(24_000)]),
        Speech(chunks=[b'{"error": "No such voice"}'], content_type="application/json"),
    ],
)
async def test_the_default_voice_stands_in_however_the_server_refuses(backend, refusal):
    backend.default_speech = lambda body: Speech() if body["voice"] == "ryan" else refusal
    async with voice_at(backend, default_voice="ryan") as voice:
        assert_is_the_tone(join(await collect(voice.speak("Two words", "marin", 1))))
    assert backend.speech_requests[-1]["response_format"] == "wav"


async def test_a_passing_404_costs_no_one_their_voice(backend):
    backend.speeches.append(Speech(status=404))
    async with voice_at(backend) as voice:
        for _ in range(2):
            assert await collect(voice.speak("Hi", "cedar", 1))
    assert [body["voice"] for body in backend.speech_requests] == ["cedar"] * 3


async def test_a_refused_voice_is_asked_for_again_later(backend, monkeypatch):
    monkeypatch.setattr("antiphon_engine.remote.speech.REFUSED_VOICE_S", 0)
    backend.speeches.append(Speech(status=400))
    async with voice_at(backend) as voice:
        for _ in range(2):
            assert await collect(voice.speak("Hi", "cedar", 1))
    assert [body["voice"] for body in backend.speech_requests] == ["cedar", "alloy", "cedar"]


async def test_a_voice_that_the_server_lacks_is_replaced_and_not_asked_for_at_once(backend):
    backend.default_speech = lambda body: Speech(status=200 if body["voice"] == "alloy" else 400)
    async with voice_at(backend) as voice:
        for _ in range(2):
            assert await collect(voice.speak("Hi", "cedar", 1))
        assert await collect(voice.speak(" ... ", "cedar", 1)) == []
    assert [body["voice"] for body in backend.speech_requests] == ["cedar", "alloy", "alloy"]


@pytest.mark.parametrize(
    ("speech", "code"),
    [
        (Speech(status=400), "tts_error"),
        (Speech(drop_after=1), "tts_error"),
        (Speech(chunks=[]), "tts_error"),
        (Speech(chunks=[wav_header(0) + RAW]), "tts_error"),
        (Speech(stall_after=1), "tts_timeout"),
    ],
)
async def test_a_fault_of_the_voice_is_named(backend, monkeypatch, speech, code):
    backend.default_speech = speech
    if code == "tts_timeout":
        monkeypatch.setattr("antiphon_engine.remote.http.NEXT_OUTPUT_TIMEOUT_S", 0.2)
    async with voice_at(backend) as voice:
        with pytest.raises(BackendError) as failure:
            await collect(voice.speak("Hello there", "marin", 1))
    assert failure.value.code == code
