"""No caller's or reply's text reaches the log, unless the level is debug."""

import asyncio
import gc
import json
import logging
import warnings

import pytest

from antiphon_engine.sim.chat import SimChat
from antiphon_engine.sim.voice import SimVoice
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.logs import configure_logging
from tests.server.test_speech_route import say
from tests.support.sim_server import simulating
from tests.support.sim_speech import speech, words
from tests.support.uploads import upload

PRIVATE = "Your diabetes test came back"


@pytest.fixture
def log(capsys, monkeypatch):
    """Sets logging up as the server does, and gives the function that reads the log."""
    ours = [logging.getLogger(name) for name in ("antiphon_server", "antiphon_engine")]
    levels = [logger.level for logger in ours]

    def start(level="info", log_format="text"):
        monkeypatch.setattr(logging.root, "handlers", [])
        configure_logging(level, log_format)
        return lambda: capsys.readouterr().err

    yield start
    logging.captureWarnings(False)
    for logger, level in zip(ours, levels, strict=True):
        logger.setLevel(level)


async def test_a_days_work_leaves_no_text_and_no_warning(log):
    async with simulating() as server:
        read = log()
        async with server.connect(turn_detection=None, check=False) as caller:
            await caller.update(instructions=PRIVATE)
            heard = await caller.transcribe(speech(words(3), 24_000))
            await caller.type(PRIVATE)
            assert (await caller.respond())["status"] == "completed"
            await caller.send("session.update", session={"type": "realtime", "tools": PRIVATE})
            await caller.until("error")
            await caller.socket.close(reason=PRIVATE)
        assert (await upload(server, speech(words(3)), prompt=PRIVATE)).json()["text"] == heard
        for name in ("pcm", "wav", "mp3", "opus", "aac", "flac"):
            await say(server, PRIVATE, response_format=name)
    lines = read().splitlines()
    assert sum("Usage:" in line for line in lines) == 8
    assert [line for line in lines if "diabetes" in line or heard in line] == []
    assert [line for line in lines if " INFO " not in line] == []


@pytest.mark.parametrize("part", [(SimChat, "generate"), (SimVoice, "speak")], ids=["llm", "voice"])
@pytest.mark.parametrize("level", ["info", "debug"])
async def test_a_models_exception_is_logged_without_what_it_quotes(log, monkeypatch, part, level):
    async def fail(*_):
        try:
            yield int(PRIVATE)
        except ValueError as error:
            raise ExceptionGroup(PRIVATE, [LookupError(PRIVATE)]) from error

    monkeypatch.setattr(*part, fail)
    async with simulating() as server, server.connect() as caller:
        read = log(level)
        assert (await caller.respond())["status"] == "failed"
    written = read()
    assert "LookupError" in written and "failed unexpectedly" in written
    assert ("diabetes" in written) == (level == "debug")


@pytest.mark.parametrize("log_format", ["text", "json"])
@pytest.mark.filterwarnings("always")
async def test_what_a_library_quotes_is_hidden(log, log_format):
    async def forgotten():
        try:
            SessionSettings.model_validate({"tools": PRIVATE})
        except ValueError as error:
            raise ExceptionGroup(PRIVATE, [KeyError(PRIVATE), OSError(2, PRIVATE)]) from error

    read = log("info", log_format)
    await asyncio.wait([asyncio.create_task(forgotten())])
    await asyncio.sleep(0)
    gc.collect()
    logging.getLogger("library").warning("It can't read %.30r", PRIVATE * 2)
    warnings.warn(f"Unexpected value {PRIVATE!r}", stacklevel=1)
    written = read()
    assert "diabetes" not in written
    for kept in ("never retrieved", "in forgotten", "ValidationError", "KeyError", "No such file"):
        assert kept in written
    assert "It can't read [hidden]" in written and "Unexpected value [hidden]" in written
    assert log_format == "text" or len(list(map(json.loads, written.splitlines()))) == 3
