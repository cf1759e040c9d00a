"""`--keys-file`: each team's limit, revocation and usage, in one process and with workers."""

import asyncio
import contextlib
import json
import logging
import pickle

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from antiphon_engine.contract.errors import StartupError
from antiphon_server.hosting.workers import control
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup import keys, watched_file
from antiphon_server.setup.config import Config
from tests.server.test_access import SECRETS, bearer, handshake_status, subprotocols
from tests.server.test_resume import credentials
from tests.server.test_workers import children, fronting, worker_of
from tests.support.keys import OPERATOR, SALES, SUPPORT, toml
from tests.support.paths import FIXTURES
from tests.support.polling import until
from tests.support.server import COMPLETED, DEADLINE_S, INSTANT, Caller, server_process, serving
from tests.support.sim_speech import speech, words
from tests.support.webrtc import calling

UPLOADS = "/v1/audio/transcriptions"
CLIP = {"file": ("capital.wav", (FIXTURES / "capital.wav").read_bytes())}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(watched_file, "_POLL_S", 0.02)
    monkeypatch.setattr(watched_file, "_SETTLE_CUT_SHORT_S", 0.2)
    path = tmp_path / "keys.toml"
    path.write_text(toml(support=(SUPPORT, 2), sales=(SALES, None)))
    return path


def flags(file):
    return "--keys-file", str(file), "--api-key", OPERATOR


@pytest.fixture(params=["alone", pytest.param("workers", marks=pytest.mark.long)])
async def server(request, file):
    if request.param == "alone":
        async with serving(*flags(file), *INSTANT) as server:
            yield server
    else:
        async with fronting(*flags(file)) as (server, _):
            yield server


async def metric(server, name, **labels):
    page = await server.request("GET", "/metrics", headers=bearer(OPERATOR))
    return sum(
        sample.value
        for family in text_string_to_metric_families(page.text)
        for sample in family.samples
        if sample.name == f"antiphon_{name}" and labels.items() <= sample.labels.items()
    )


async def reaches(server, value, name, **labels):
    async def reached():
        return await metric(server, name, **labels) == value

    await until(reached, DEADLINE_S)


async def until_status(server, key, status):
    async def reached():
        return await handshake_status(server, headers=bearer(key)) == status

    await until(reached, DEADLINE_S)


async def secret_of(server, key):
    return (await server.request("POST", SECRETS, headers=bearer(key))).json()["value"]


async def dial(stack, server, key, **query):
    socket = await stack.enter_async_context(server.open_socket(headers=bearer(key), **query))
    return Caller(socket)


async def first_error(caller):
    return (await caller.receive()).get("error", {}).get("code")


async def test_a_key_and_its_secrets_share_one_limit_that_binds_no_one_else(server):
    secret = await secret_of(server, SUPPORT)
    async with contextlib.AsyncExitStack() as stack:

        async def call(key):
            return await first_error(await dial(stack, server, key))

        outcomes = await asyncio.gather(*map(call, [SUPPORT, secret] * 8))
        while outcomes.count(None) < 2:
            outcomes.append(await call(secret))
        assert (outcomes.count(None), set(outcomes)) == (2, {None, "key_limit_reached"})
        assert await metric(server, "key_refusals_total", key="support") == len(outcomes) - 2
        assert [await call(key) for key in (SALES, SALES, SALES, OPERATOR)] == [None] * 4
        assert await metric(server, "key_sessions", key="support") == 2
        assert (
            server.service.admission.free_places("support")
            == 0
            < server.service.admission.free_places("sales")
        )
    await reaches(server, 0, "key_sessions")
    async with server.connect(subprotocols=subprotocols(secret)):
        assert await metric(server, "key_sessions", key="support") == 1


async def test_a_key_with_no_places_reads_the_metrics_and_cannot_upload(file):
    file.write_text(toml(prometheus=(SALES, 0)))
    async with serving(*flags(file)) as server:
        assert (await server.request("GET", "/metrics", headers=bearer(SALES))).is_success
        refused = await server.request("POST", UPLOADS, files=CLIP, headers=bearer(SALES))
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "key_limit_reached")


async def test_removing_a_key_revokes_it_with_its_secrets_and_sessions(server, file):
    secret, kept = await secret_of(server, SUPPORT), await secret_of(server, SALES)
    async with (
        server.connect(headers=bearer(secret), extensions=1) as revoked,
        server.connect(headers=bearer(SALES)) as other,
    ):
        file.write_text(toml(sales=(SALES, None)))
        await revoked.socket.wait_closed()
        assert (revoked.socket.close_code, "revoked" in revoked.socket.close_reason) == (1008, True)
        await other.sync()
    for key in (SUPPORT, secret):
        await until_status(server, key, 401)
    assert (await server.request("POST", SECRETS, headers=bearer(SUPPORT))).status_code == 401
    assert await handshake_status(server, headers=bearer(kept)) == 101


async def test_a_new_value_and_a_lower_limit_apply_to_new_callers_only(server, file):
    secret, renewed = await secret_of(server, SUPPORT), SUPPORT + "-renewed"
    async with server.connect(headers=bearer(SUPPORT)) as running:
        file.write_text(toml(support=(renewed, 1)))
        await until_status(server, SALES, 401)
        for old in (SUPPORT, secret):
            await until_status(server, old, 401)
        async with server.open_socket(headers=bearer(renewed)) as second:
            assert await first_error(Caller(second)) == "key_limit_reached"
        await running.sync()


async def test_only_the_team_that_opened_a_session_can_resume_it(server):
    secrets = {key: await secret_of(server, key) for key in (SUPPORT, SALES)}
    async with contextlib.AsyncExitStack() as stack:
        first = await stack.enter_async_context(
            server.connect(headers=bearer(SUPPORT), extensions=1)
        )

        async def come_back(key):
            caller = await dial(stack, server, key, extensions=1, resume=1)
            await caller.send("session.resume", **credentials(first))
            return await first_error(caller)

        for stranger in (SALES, secrets[SALES], OPERATOR):
            assert await come_back(stranger) == "session_resume_expired"
        await first.sync()
        assert await come_back(secrets[SUPPORT]) is None


async def test_the_sdks_azure_client_talks_uploads_and_gets_secrets(server):
    await use_azure_client(server, "/openai", azure_deployment="voice")
    await use_azure_client(server, "/openai")
    await use_azure_client(server, "/openai/v1")


async def use_azure_client(server, path, **options):
    where = {"base_url": server.url + path} if "v1" in path else {"azure_endpoint": server.url}
    # The SDK would otherwise insist on TLS.
    options |= where | {"websocket_base_url": server.url.replace("http", "ws", 1) + path}
    async with openai.AsyncAzureOpenAI(api_key=SALES, api_version="2025-08-28", **options) as azure:
        async with azure.realtime.connect(model="voice") as connection:
            assert (await connection.recv()).session.model == "voice"
            await reaches(server, 1, "key_sessions", key="sales")
            await connection.response.create()
            kinds = set()
            while "response.done" not in kinds:
                kinds.add((await connection.recv()).type)
            assert "response.output_audio.delta" in kinds
        assert (await azure.audio.transcriptions.create(model="voice", **CLIP)).text
        assert (await azure.realtime.client_secrets.create()).value.endswith(".sales")
        with pytest.raises(openai.AuthenticationError):
            await azure.copy(api_key="wrong").models.list()


@pytest.mark.long
async def test_a_broken_edit_keeps_the_last_good_keys_even_for_a_restarted_worker(file, caplog):
    async with fronting(*flags(file)) as (server, _):
        async with server.connect(headers=bearer(SUPPORT)), server.connect(headers=bearer(SUPPORT)):
            file.write_text("[support")
            await reaches(server, 1, "keys_file_broken")
            for worker in children(psutil.Process(), "antiphon_server.hosting.workers"):
                worker.kill()
            await reaches(server, 2, "worker_restarts_total")

        async def served_by_a_worker():
            async with server.connect(headers=bearer(SALES)) as caller:
                return worker_of(caller) != "w2"

        await until(served_by_a_worker, DEADLINE_S)
        # The dead workers' sessions count no longer.
        async with server.connect(headers=bearer(SUPPORT)), server.connect(headers=bearer(SUPPORT)):
            assert caplog.text.count("Its last good content still holds") == 1


@pytest.mark.parametrize(
    "text", ["[x", "x=" + "[" * 2000, "", None], ids=["wrong", "deep", "empty", "missing"]
)
async def test_a_broken_or_missing_file_is_reported_until_it_is_mended(file, caplog, text):
    async with serving(*flags(file)) as server, server.connect(headers=bearer(SALES)) as caller:
        file.unlink() if text is None else file.write_text(text)
        await reaches(server, 1, "keys_file_broken")
        assert str(file) in caplog.text and "Its last good content still holds" in caplog.text
        await caller.sync()
        assert await handshake_status(server, headers=bearer(SUPPORT)) == 101
        file.write_text(toml(sales=(SALES, None)))
        await reaches(server, 0, "keys_file_broken")
        assert await handshake_status(server, headers=bearer(SUPPORT)) == 401


async def test_a_team_reads_only_its_own_usage_and_the_operator_reads_all(server, file):
    watcher = "prometheus-0123456789"
    file.write_text(toml(support=(SUPPORT, 2), sales=(SALES, None), prometheus=(watcher, 0)))
    await until(lambda: asyncio.sleep(0, "prometheus" in server.service.admission.keys), DEADLINE_S)

    async def keys_seen_by(key):
        page = await server.request("GET", "/metrics", headers=bearer(key))
        families = text_string_to_metric_families(page.text)
        return {sample.labels.get("key") for family in families for sample in family.samples}

    async with server.connect(headers=bearer(SUPPORT)), server.connect(headers=bearer(SALES)):
        assert await keys_seen_by(SUPPORT) == {"support"}
        assert await keys_seen_by(SALES) == {"sales"}
        for key in (OPERATOR, watcher):
            assert await keys_seen_by(key) >= {"support", "sales", None}


async def test_a_team_named_default_is_not_the_operator(file):
    file.write_text(toml(default=(SUPPORT, None), sales=(SALES, None)))
    async with serving("--keys-file", str(file)) as server, server.connect(headers=bearer(SALES)):
        page = await server.request("GET", "/metrics", headers=bearer(SUPPORT))
    assert page.is_success and "sales" not in page.text


async def test_a_changed_key_loses_its_sideband_and_the_call_goes_on(file):
    async with (
        serving(*flags(file), *INSTANT) as server,
        calling(server, headers=bearer(SUPPORT)) as call,
        server.connect(call_id=call.call_id, headers=bearer(SUPPORT)) as old,
    ):
        file.write_text(toml(support=(SUPPORT + "-new", 2), sales=(SALES, None)))
        await asyncio.wait_for(old.socket.wait_closed(), DEADLINE_S)
        assert (old.socket.close_code, "revoked" in old.socket.close_reason) == (1008, True)
        async with server.connect(call_id=call.call_id, headers=bearer(SUPPORT + "-new")) as new:
            await new.sync()


async def test_a_file_with_no_keys_lets_no_one_in(file):
    file.write_text("")
    async with serving("--keys-file", str(file)) as server:
        for headers in (None, bearer("x"), {"api-key": ""}):
            assert await handshake_status(server, headers=headers) == 401
        with pytest.raises(Refused, match="revoked"):
            server.service.open_session(SessionSettings(), "support")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"[a]\nkey = {SALES}", "not valid TOML at line 2"),
        (f"[a]\nkey = '{SALES}'\n[a]", "not valid TOML at line 3"),
        (f"{SALES} = 'a'", "under a [name]"),
        (f"['a b']\nkey = '{SALES}'", "under a [name]"),
        ("[a]\nkey = 'short'", "[a] needs a key of 16"),
        ("[a]", "[a] needs a key"),
        ("x=" + "[" * 2000, "nested too deeply"),
        (f"[a]\nkey = '{SALES}'\nmax_session = 1", "only key and max_sessions"),
        *((toml(a=(SALES, limit)), "whole number") for limit in (-1, 1.5, "true", "'2'")),
        (toml(a=(SALES, 1), b=(SALES, 1)), "[b] has the same key as [a]"),
        (toml(a=(OPERATOR, 1)), "[a] has the same key as [default]"),
        (toml(default=(SALES, 1)), "name of --api-key"),
        (toml(**{f"t{n}": (f"{SALES}{n}", 1) for n in range(257)}), "at most 256"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_stops_the_start_with_the_cause_and_without_the_key(file, text, cause):
    file.write_text(text)
    with pytest.raises(StartupError) as error:
        Service(Config(engine="sim", keys_file=str(file), api_key=OPERATOR))
    assert cause in str(error.value) and SALES not in str(error.value)


def test_the_largest_file_may_come_from_windows_and_fits_in_a_packet_to_a_worker(file):
    text = toml(**{f"{n:064}": (f"{n:0256}", 10**9) for n in range(keys.MAX_KEYS)})
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    loaded = keys.KeySource(Config(keys_file=str(file))).load()
    assert len(loaded) == keys.MAX_KEYS
    assert len(pickle.dumps(loaded)) < control._MAX_PAYLOAD_BYTES


async def test_a_secret_is_good_only_in_its_own_keys_name(file):
    async with serving(*flags(file)) as server:
        bare = (await secret_of(server, SUPPORT)).removesuffix(".support")
        for renamed in (bare, f"{bare}.sales", f"{bare}.default", f"{bare}."):
            assert await handshake_status(server, headers=bearer(renamed)) == 401


@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.long
async def test_usage_is_in_the_metrics_and_in_one_line_for_each_session(file, workers):
    options = ("--engine", "sim", *INSTANT, "--log-format", "json", "--workers", workers)
    with server_process(*flags(file), *options) as server:
        secret = await secret_of(server, SUPPORT)
        async with server.connect(headers=bearer(secret), turn_detection=None) as caller:
            await caller.transcribe(speech(words(5), 24_000))
            reply = await caller.respond()
        await server.request("POST", UPLOADS, files=CLIP, headers=bearer(SALES))
        await reaches(server, 0, "sessions")
        expected = {
            "heard_s": caller.all(COMPLETED)[0]["usage"]["seconds"],
            "spoken_s": len(caller.reply_audio(reply["id"])) / 48_000,
            "input_tokens": reply["usage"]["input_tokens"],
            "output_tokens": reply["usage"]["output_tokens"],
        }
        assert all(expected.values())
        assert [
            await metric(server, "heard_seconds_total", key="support"),
            await metric(server, "spoken_seconds_total", key="support"),
            await metric(server, "tokens_total", key="support", direction="input"),
            await metric(server, "tokens_total", key="support", direction="output"),
        ] == pytest.approx(list(expected.values()))
        uploaded_s = await metric(server, "heard_seconds_total", key="sales")
    lines = [line for line in map(json.loads, server.log) if line["message"].startswith("Usage")]
    upload, call = sorted(lines, key=lambda line: line["key"])
    assert call["session_id"] == caller.events[0]["session"]["id"]
    assert {name: call[name] for name in expected} == pytest.approx(expected, abs=0.001)
    assert upload["key"] == "sales" and 1 < upload["heard_s"] == pytest.approx(
        uploaded_s, abs=0.001
    )
    assert not [line for line in server.log if SUPPORT in line or SALES in line]


async def test_work_that_a_caller_clears_or_hangs_up_on_is_counted(file, caplog):
    caplog.set_level(logging.INFO, "antiphon_server")
    async with serving(*flags(file), "--sim-options", '{"step_ms": 0, "token_ms": 20}') as server:
        async with server.connect(
            headers=bearer(SALES), turn_detection=None, rate_hz=16_000
        ) as caller:
            await caller.say(speech(words(5), 16_000))
            await caller.send("input_audio_buffer.clear")
            await caller.type("sim:words=1000")
            await caller.send("response.create")
            await caller.until("response.output_audio.delta")
        await reaches(server, 0, "sessions")
        assert await metric(server, "heard_seconds_total", key="sales") == pytest.approx(2)
        assert 0 < await metric(server, "tokens_total", key="sales", direction="output") < 1000
    assert "Usage: key=sales heard_s=2.0 spoken_s=" in caplog.text


async def test_a_client_that_asks_for_the_beta_protocol_is_named_with_the_remedy(file, caplog):
    async with serving(*flags(file)) as server:
        caplog.clear()
        url = server.url.replace("http", "ws", 1) + "/v1"
        async with openai.AsyncOpenAI(api_key=SALES, websocket_base_url=url) as client:
            async with client.realtime.connect(model="any") as connection:
                await connection.recv()
            assert not caplog.messages
            async with client.beta.realtime.connect(model="any") as connection:
                await connection.recv()
        async with server.connect(subprotocols=[*subprotocols(SUPPORT), "openai-beta.realtime-v1"]):
            sdk, browser = caplog.messages
    assert all(part in sdk for part in ("AsyncOpenAI/Python", "'sales'", "use client.realtime"))
    assert "'support', asks for the beta" in browser
