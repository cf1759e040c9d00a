"""`antiphon serve` as a process: flags, start-up faults, logs and signals."""

import json
import socket

import pytest

from antiphon_engine.audio.framing import MIN_MODEL_LEN
from antiphon_engine.contract.errors import StartupError
from antiphon_server.hosting.server import SingleProcess, hosted, listen, url_of
from antiphon_server.runtime.service import Service
from antiphon_server.setup import registry
from antiphon_server.setup.config import Config
from antiphon_server.setup.flags import parse_config
from antiphon_server.tools.cli import main
from tests.support.cards import L4, plug_in
from tests.support.draining import check_sigterm_drains
from tests.support.server import COMPLETED, INSTANT, Caller, Server, server_process, serving
from tests.support.sim_speech import speech, words


@pytest.mark.parametrize("value", ["0", "-5", str(MIN_MODEL_LEN - 1)])
@pytest.mark.parametrize("from_environment", [False, True])
def test_too_small_a_context_is_a_usage_error(value, from_environment, monkeypatch, capsys):
    monkeypatch.setenv("ANTIPHON_MAX_MODEL_LEN", value if from_environment else "")
    with pytest.raises(SystemExit) as exit_:
        main(["serve"] if from_environment else ["serve", "--max-model-len", value])
    assert exit_.value.code == 2
    assert f"the minimum is {MIN_MODEL_LEN}" in capsys.readouterr().err


def test_a_flag_overrides_the_environment(monkeypatch):
    for name, value in {
        "PORT": "1",
        "ENGINE": "sim",
        "ALLOW_NO_KEY": "false",
        "IDLE_TIMEOUT": "7",
    }.items():
        monkeypatch.setenv(f"ANTIPHON_{name}", value)
    config = parse_config(["--port", "2"])
    assert (config.port, config.engine, config.timeouts.idle_s) == (2, "sim", 7)
    assert config.allow_no_key is False


@pytest.mark.parametrize(
    ("gpu", "vllm", "expected"),
    [(False, True, "local"), (True, False, "local"), (True, True, "voxtral")],
)
def test_auto_picks_voxtral_only_with_a_gpu_and_vllm(gpu, vllm, expected, monkeypatch):
    plug_in(monkeypatch, *[L4] * gpu)
    monkeypatch.setattr(registry, "find_spec", lambda name: object() if vllm else None)
    assert registry.choose_engine(Config())[0] == expected


def test_a_port_in_use_is_one_line_with_the_remedy():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError) as error:
        listen(Config(port=taken.getsockname()[1]))
    assert "is in use" in str(error.value) and "--port" in str(error.value)


def test_listening_beyond_loopback_needs_a_key():
    with pytest.raises(StartupError, match=r"--api-key.*--allow-no-key"):
        listen(Config(host="0.0.0.0", port=0))


async def test_until_the_engine_is_warm_health_is_503_and_callers_are_told_why():
    config = Config(engine="sim", port=0)
    service = Service(config)
    with listen(config) as listener:
        async with hosted(SingleProcess(service), listener):
            server = Server(url_of(listener))
            assert (await server.request("GET", "/health")).status_code == 503
            async with server.open_socket() as early:
                assert (await Caller(early).receive())["error"]["code"] == "server_starting"
            await service.start()
            assert (await server.request("GET", "/health")).status_code == 200


async def test_sigterm_stops_admission_and_lets_the_open_turn_finish():
    flags = ("--api-key", "hush-key", "--log-format", "json", "--log-level", "debug")
    key = {"Authorization": "Bearer hush-key"}
    with server_process("--engine", "sim", "--drain-timeout", "120", *flags) as server:
        talker = await check_sigterm_drains(server, key)
    lines = [json.loads(line) for line in server.log]
    assert talker.events[0]["session"]["id"] in {line["session_id"] for line in lines}
    assert not [line for line in server.log if "hush-key" in line or words(2) in line]


async def test_a_turn_that_outlasts_the_drain_is_committed_for_its_caller():
    async with (
        serving(*INSTANT, drain_s=6) as server,
        server.connect(turn_detection=None) as caller,
    ):
        await caller.say(speech(words(4), 24_000))
        await caller.sync()
        await server.service.drain()
        assert (await caller.until(COMPLETED))["transcript"] == words(4)


@pytest.mark.long
async def test_a_start_on_the_same_port_after_sigkill_works():
    with server_process("--engine", "sim") as first:
        async with first.connect():
            first.process.kill()
            first.process.wait()
    with server_process("--engine", "sim", "--port", str(first.port)) as second:
        assert (await second.request("GET", "/health")).status_code == 200
