"""A field that has no effect is taken, named, and never echoed as on."""

import logging

import pytest

from antiphon_engine.contract.engine import ModelInfo
from antiphon_engine.sim.chat import SimChat
from antiphon_engine.voxtral.served import ServedVoxtral
from tests.support.backends import Backend, Reply
from tests.support.sim_server import simulating
from tests.support.sim_speech import speech, words
from tests.support.uploads import upload

IGNORED = "session.fields_ignored"
WEATHER = {"type": "function", "name": "weather"}
HINTS = {"language": "de", "prompt": "Praxis", "keywords": ["Ibuprofen"]}


def log_lines(caplog):
    return [line for line in caplog.messages if "had no effect" in line]


def named(caller):
    return [name for event in caller.events if event["type"] == IGNORED for name in event["fields"]]


@pytest.fixture(autouse=True)
def default_log_level(caplog):
    caplog.set_level(logging.INFO, "antiphon_server")


@pytest.fixture
def like_voxtral(monkeypatch):
    """The simulator's recogniser ignores what Voxtral does."""
    ignores = ServedVoxtral("http://127.0.0.1:1", "voxtral", None, None).info.ignores

    def info(name, role, *rest):
        return ModelInfo(name, role, *rest, ignores=ignores)

    monkeypatch.setattr("antiphon_engine.sim.recogniser.ModelInfo", info)


@pytest.mark.parametrize("extensions", [False, True])
async def test_ignored_fields_are_named_once_and_echoed_as_off(caplog, extensions):
    heard = {
        "noise_reduction": {"type": "far_field"},
        "transcription": {"delay": "low", "languages": ["en", "de"], "language": None},
    }
    update = {
        "id": "sess_1",
        "include": ["item.input_audio_transcription.logprobs"],
        "tracing": "auto",
        "truncation": {"type": "retention_ratio", "retention_ratio": 0.5},
        "reasoning": {"effort": "extreme"},
        "audio": {"input": heard},
        "my\nsecret words": 1,
    }
    query = {"extensions": 1} if extensions else {}
    async with simulating() as server, server.connect(**query) as caller:
        for _ in range(2):
            await caller.send("session.update", session=update)
            session = (await caller.until("session.updated"))["session"]
        await caller.respond(tools=[WEATHER | {"strict": True}])

    echo = session["audio"]["input"]
    assert (session["include"], session["tracing"], session["reasoning"]) == (None, None, None)
    assert (session["truncation"], echo["noise_reduction"]) == ("auto", None)
    assert set(echo["transcription"]) == {"model"}
    expected = {"include", "tracing", "truncation", "reasoning", "tools.strict", "?"} | {
        f"audio.input.{name}"
        for name in ("noise_reduction", "transcription.delay", "transcription.languages")
    }
    assert sorted(named(caller)) == (sorted(expected) if extensions else [])
    [line] = log_lines(caplog)
    assert all(f"{name} (" in line for name in expected) and "secret" not in caplog.text


async def test_fields_that_work_are_echoed_and_not_named(caplog):
    async with simulating() as server, server.connect(extensions=1) as caller:
        beta = {"speed": 1.2, "input_audio_noise_reduction": {"type": "near_field"}}
        update = beta | {"tools": [WEATHER], "audio": {"input": {"transcription": HINTS}}}
        await caller.send("session.update", session=update)
        session = (await caller.until("session.updated"))["session"]
    audio = session["audio"]
    assert audio["output"]["speed"] == 1.2 and session["tools"][0]["name"] == "weather"
    assert audio["input"]["noise_reduction"] == {"type": "near_field"}
    assert audio["input"]["transcription"].items() >= HINTS.items()
    assert not named(caller) and not log_lines(caplog)


async def test_what_the_running_models_cannot_use_is_named(monkeypatch, caplog, like_voxtral):
    monkeypatch.setattr(SimChat, "calls_tools", False)
    async with simulating() as server, server.connect(extensions=1) as caller:
        update = {"tools": [WEATHER], "audio": {"input": {"transcription": HINTS}}}
        await caller.send("session.update", session=update)
        session = (await caller.until("session.updated"))["session"]
        assert (await caller.respond())["output"][0]["type"] == "message"
    assert session["tools"] == [] and set(session["audio"]["input"]["transcription"]) == {"model"}
    assert [name.rpartition(".")[2] for name in named(caller)] == [*HINTS, "tools"]
    assert "--llm-url" in log_lines(caplog)[0]


async def test_an_upload_is_told_in_its_warnings(caplog, like_voxtral):
    async with simulating() as server:
        fields = {"language": "de", "chunking_strategy": "auto", "temperature": "0"}
        answer = (await upload(server, speech(words(3), 16_000), **fields)).json()
    assert answer["text"] == words(3)
    assert [line.split("'")[1] for line in answer["warnings"]] == ["chunking_strategy", "language"]
    assert len(log_lines(caplog)) == 1


async def test_there_is_a_bound_on_how_many_are_named():
    async with simulating() as server, server.connect(extensions=1) as caller:
        for batch in range(3):
            await caller.update(**{f"field_{batch}_{n}": 1 for n in range(500)})
    assert len(named(caller)) == 64


async def test_the_temperature_reaches_the_chat_server_unless_it_is_refused():
    with Backend() as backend:
        async with simulating("--llm-url", backend.url) as server, server.connect() as caller:
            await caller.update(temperature=0.7, output_modalities=["text"])
            await caller.respond()
            backend.replies.append(Reply("Unsupported value: 'temperature'", status=400))
            for _ in range(2):
                assert (await caller.respond())["status"] == "completed"
    sent = [request.get("temperature") for request in backend.chat_requests]
    assert sent == [0.7, 0.7, None, None]
