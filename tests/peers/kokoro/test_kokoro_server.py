"""Kokoro's real weights on a CPU, behind a server with two workers.

The texts are short, because a core takes about a second for each second of speech.
"""

import functools
import typing

import numpy as np
import pytest
from openai.types.realtime import RealtimeAudioConfigOutput

from antiphon_engine.kokoro import RATE_HZ
from antiphon_engine.kokoro.files import Files
from antiphon_engine.kokoro.phonemes import Phonemiser
from antiphon_engine.kokoro.voices import listed
from antiphon_server.tools.word_errors import count_errors
from tests.peers.kokoro.processes import kokoro_process
from tests.support.backends import Backend, Reply
from tests.support.polling import until
from tests.support.server import DEADLINE_S, server_process, serving


@pytest.fixture(scope="module")
def chat():
    with Backend() as backend:
        yield backend


@pytest.fixture(scope="module")
def server(folder, hub_cache, chat):
    flags = ("--engine", "sim", "--workers", "2", "--llm-url", chat.url, "--tts-model", "kokoro")
    env = {"HF_HUB_CACHE": str(hub_cache), "HF_HUB_OFFLINE": "1"}
    with server_process(*flags, env=env) as server:
        yield server


async def spoken(server, chat, text, **output):
    chat.replies.append(Reply(text))
    async with server.connect() as caller:
        await caller.update(audio={"output": output})
        await caller.type("Hello")
        response = await caller.respond()
    assert response["status"] == "completed", response
    return np.frombuffer(caller.reply_audio(response["id"]), np.int16)


def likeness(one, other):
    """1 for the same wave. Different voices come nowhere near."""
    one, other = (wave[: min(len(one), len(other))].astype(float) for wave in (one, other))
    return one @ other / np.sqrt((one @ one) * (other @ other))


async def test_whisper_understands_a_reply(server, chat):
    text = "Please bring a warm coat to the station."
    samples = await spoken(server, chat, text)
    async with (
        serving("--engine", "local", "--transcribe-only") as whisper,
        whisper.connect(turn_detection=None) as caller,
    ):
        heard = await caller.transcribe(samples)
    assert count_errors(text, heard) <= 1, heard
    assert np.abs(samples[: RATE_HZ // 4]).max() > 1000


async def test_a_session_picks_a_voice_by_its_own_name_or_by_openais(server, chat):
    default, george, ballad = [
        await spoken(server, chat, "Yes.", voice=name) for name in ("alloy", "bm_george", "ballad")
    ]
    assert likeness(george, ballad) > 0.9 and likeness(george, default) < 0.5


async def test_every_voice_is_listed_and_has_its_own_style_and_phonemes(server, folder):
    files = Files.fetch(str(folder))
    models = (await server.request("GET", "/v1/models")).json()["data"]
    voices = {voice["name"]: voice["language"] for voice in models[-1]["voices"]}
    assert voices.keys() == files.styles.keys()
    assert len({styles.tobytes() for styles in files.styles.values()}) == 54
    phonemiser = Phonemiser(files.vocabulary)
    assert len({str(phonemiser.phrases("4", locale, 99)) for locale in voices.values()}) == 7


def test_each_of_openais_names_has_a_voice_of_its_own(folder):
    kinds = typing.get_args(RealtimeAudioConfigOutput.model_fields["voice"].annotation)
    (names,) = [typing.get_args(kind) for kind in kinds if "marin" in typing.get_args(kind)]
    aliases = [voice.alias for voice in listed(Files.fetch(str(folder)).styles, None)]
    assert [aliases.count(name) for name in names] == [1] * len(names)


async def test_speed_sets_the_pace(server, chat):
    slow, fast = [await spoken(server, chat, "See you soon.", speed=speed) for speed in (0.7, 1.4)]
    assert 1.5 < len(slow) / len(fast) < 2.6


async def test_when_the_one_process_dies_replies_end_and_their_sessions_go_on(server, chat):
    async def has_recovered(caller):
        chat.replies.append(Reply("No."))
        response = await caller.respond()
        if response["status"] == "completed":
            return caller.reply_audio(response["id"])
        assert response["status_details"]["error"]["code"] == "engine_restarting"
        return None

    process = kokoro_process(server.process.pid)
    async with server.connect() as one, server.connect() as other:
        # While it is stopped, neither reply can finish before it dies.
        process.suspend()
        for caller in (one, other):
            chat.replies.append(Reply("Yes."))
            await caller.type("Hello")
            await caller.send("response.create")
            await caller.until("response.created")
        process.kill()
        for caller in (one, other):
            await caller.until("response.done")
        assert "failed" in [c.events[-1]["response"]["status"] for c in (one, other)]
        for caller in (one, other):
            await until(functools.partial(has_recovered, caller), DEADLINE_S)
    assert kokoro_process(server.process.pid).pid != process.pid
    assert await server.metric("antiphon_engine_restarts_total") == 1
