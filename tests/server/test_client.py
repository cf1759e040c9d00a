import asyncio
import base64
import json
import socket
import time

import pytest
from websockets.asyncio.server import serve

from antiphon_server import client
from antiphon_server.client import ClientError, connect
from antiphon_server.client_socket import resuming
from tests.support.command import FAST_SIM
from tests.support.paths import FIXTURES
from tests.support.relay import relayed
from tests.support.server import COMPLETED, fixture, serving
from tests.support.sim_speech import WORD_S, speech, words

MANUAL = {"audio": {"input": {"turn_detection": None}}}
AUDIO = "response.output_audio.delta"


@pytest.fixture
async def server():
    async with serving(*FAST_SIM) as server:
        yield server


def said(text):
    return speech(text, 24_000).tobytes()


async def through(session, kind):
    """The events up to and including the next of this type."""
    events = []
    async with asyncio.timeout(90):
        while not events or events[-1]["type"] != kind:
            events.append(await anext(session))
            assert events[-1]["type"] != "error", events[-1]
    return events


async def final(session):
    await session.commit()
    return (await through(session, COMPLETED))[-1]


async def refusal(url, **options):
    with pytest.raises(ClientError) as caught:
        async with connect(url, **options):
            pass
    return caught.value


def test_the_public_names():
    assert client.__all__ == ["ClientError", "Event", "Session", "connect"]
    methods = [name for name in vars(client.Session) if not name.startswith("_")]
    assert methods == ["send", "stream", "commit", "acknowledge"]


async def test_every_kind_of_source_gives_the_same_turn(server):
    data = said(words(5))
    odd_pieces = [data[start : start + 1001] for start in range(0, len(data), 1001)]

    async def arriving():
        for piece in odd_pieces:
            yield piece

    samples = speech(words(5), 24_000)
    arrays = [samples[:5000], samples[5000:]]
    async with connect(server.url, settings=MANUAL) as session:
        for source in (data, bytearray(data), samples, arrays, iter(odd_pieces), arriving()):
            await session.stream(source)
            done = await final(session)
            assert (done["transcript"], done["usage"]["seconds"]) == (words(5), 5 * WORD_S)


@pytest.mark.parametrize("form", [{"type": "audio/pcm", "rate": 48000}, {"type": "audio/pcmu"}])
async def test_a_file_is_sent_in_the_sessions_format(server, form):
    settings = {"audio": {"input": {"turn_detection": None, "format": form}}}
    async with connect(server.url, settings=settings) as session:
        await session.stream(FIXTURES / "capital.wav")
        done = await final(session)
    assert done["usage"]["seconds"] == pytest.approx(len(fixture("capital.wav")) / 24000, abs=0.001)
    assert len(done["transcript"].split()) >= 3


async def test_real_time_is_no_faster_than_the_audio(server):
    async with connect(server.url, settings=MANUAL) as session:
        started = time.monotonic()
        await session.stream(said(words(1)), realtime=True)
        assert time.monotonic() - started >= WORD_S - 0.01


async def test_the_history_keeps_what_was_acknowledged(server):
    async with connect(server.url, settings=MANUAL | {"instructions": "sim:words=8"}) as session:
        await session.send({"type": "response.create"})
        response = (await through(session, "response.done"))[-1]["response"]
        await session.acknowledge(response["id"], 0)
        item_id = (await through(session, "playback.acknowledged"))[-1]["item_id"]
        await session.send({"type": "conversation.item.retrieve", "item_id": item_id})
        item = (await through(session, "conversation.item.retrieved"))[-1]["item"]
    assert len(response["output"][0]["content"][0]["transcript"].split()) == 8
    assert item["content"][0]["transcript"] == ""


@pytest.mark.parametrize("cut_after_bytes", [70_001, 400_003])
async def test_audio_arrives_once_over_a_network_that_keeps_failing(server, cut_after_bytes):
    async with relayed(server) as relay:
        relay.cut_after_up_bytes = cut_after_bytes
        count = cut_after_bytes // 6000
        async with connect(relay.url, settings=MANUAL) as session:
            await session.stream(said(words(count)))
            done = await final(session)
    assert relay.connections > 3
    assert done["transcript"] == words(count)
    assert done["usage"]["seconds"] == pytest.approx(count * WORD_S)


async def test_a_reply_arrives_once_over_a_network_that_keeps_failing(server):
    async def reply_audio(url):
        async with connect(url, settings={"instructions": "sim:words=60"}) as session:
            await session.send({"type": "response.create"})
            events = await through(session, "response.done")
        resumed = [event for event in events if event["type"] == "session.resumed"]
        assert not any("resume_token" in event for event in resumed)
        audio = b"".join(base64.b64decode(e["delta"]) for e in events if e["type"] == AUDIO)
        return audio, len(resumed)

    async with relayed(server) as relay:
        relay.cut_after_down_bytes = 150_001
        audio, resumes = await reply_audio(relay.url)
    assert resumes > 3
    assert (audio, 0) == await reply_audio(server.url)


async def test_a_sender_waits_when_the_server_confirms_nothing(server, monkeypatch):
    monkeypatch.setattr(resuming, "MAX_UNCONFIRMED_BYTES", 300_000)
    taken, full = 0, asyncio.Event()

    async def microphone():
        nonlocal taken
        for word in words(40).split():
            taken += 1
            if taken == 12:
                full.set()
            yield said(word)

    async with relayed(server) as relay, connect(relay.url, settings=MANUAL) as session:
        relay.flowing_up.clear()
        streaming = asyncio.create_task(session.stream(microphone()))
        await full.wait()
        await server.request("GET", "/health")
        assert taken == 12  # 25,600 bytes a word, as base64
        relay.flowing_up.set()
        await streaming
        assert (await final(session))["transcript"] == words(40)


async def test_a_message_that_never_gets_through_ends_the_session(server):
    async with relayed(server) as relay:
        relay.cut_after_up_bytes = 3000
        async with connect(relay.url) as session:
            await session.stream(said(words(1)))
            with pytest.raises(ClientError, match="could not be resumed"):
                await through(session, COMPLETED)
    assert relay.connections < 10


@pytest.mark.parametrize("resume_timeout_s", [0, 0.3])
async def test_a_network_that_stays_down(server, resume_timeout_s):
    async with (
        relayed(server) as relay,
        connect(relay.url, resume_timeout_s=resume_timeout_s) as session,
    ):
        relay.refusing = True
        relay.cut()
        with pytest.raises(ClientError) as reading:
            await anext(session)
        with pytest.raises(ClientError) as sending:
            await session.commit()
    assert reading.value.code == sending.value.code == "connection_lost"
    assert (relay.connections > 1) == bool(resume_timeout_s)


async def test_a_shutdown_comes_after_the_last_events(server):
    async with connect(server.url, settings=MANUAL) as session:
        await session.stream(said(words(3)))
        await session.commit()
        await through(session, "input_audio_buffer.committed")
        await server.service.drain()
        assert (await through(session, COMPLETED))[-1]["transcript"] == words(3)
        with pytest.raises(ClientError, match="shutting down") as caught:
            await through(session, "nothing")
    assert caught.value.code == "session_closed"


@pytest.mark.parametrize("second", ['{"type": "x", "server_event_seq": 3}', "[]", "Hello"])
async def test_a_skipped_or_garbled_event_is_never_passed_over(second):
    async def greet(peer):
        audio = {"input": {"format": {"type": "audio/pcmu"}}}
        created = {"type": "session.created", "session": {"id": "a", "audio": audio}}
        await peer.send(json.dumps(created | {"resume_token": "t", "server_event_seq": 1}))
        await peer.send(second)
        await peer.wait_closed()

    async with (
        serve(greet, "127.0.0.1", 0) as server,
        connect(f"127.0.0.1:{server.sockets[0].getsockname()[1]}") as session,
    ):
        with pytest.raises(ClientError) as caught:
            await anext(session)
    assert caught.value.code == "protocol_error"


async def test_events_that_nobody_reads_are_bounded(server, monkeypatch):
    monkeypatch.setattr(resuming, "MAX_UNREAD_BYTES", 50_000)
    monkeypatch.setattr(resuming, "UNREAD_DEADLINE_S", 0.1)
    async with connect(server.url, settings=MANUAL | {"instructions": "sim:words=30"}) as session:
        await session.send({"type": "response.create"})
        with pytest.raises(ClientError) as caught:
            while True:
                await session.stream(bytes(48_000))
    assert caught.value.code == "events_unread"


async def test_leaving_frees_the_slot_and_keeps_the_callers_exception():
    async with serving("--max-sessions", "1") as server:
        with pytest.raises(KeyError):
            async with connect(server.url) as session:
                assert (await refusal(server.url)).code == "server_full"
                raise KeyError
        assert [event async for event in session] == []
        async with connect(server.url) as second:
            assert second.id != session.id


async def test_keys_and_forms_of_address():
    async with serving("--api-key", "right") as server:
        for url in (
            f"{server.url}/",
            f"{server.url}/v1",
            server.socket_url(model="x"),
            server.url.removeprefix("http://"),
        ):
            async with connect(url, api_key="right\n") as session:
                assert session.id
        for key, cause in ((None, "needs an API key"), ("wrong", "refused"), ("a\nb", "ASCII")):
            error = await refusal(server.url, api_key=key)
            assert error.code == "invalid_api_key" and cause in str(error)


async def test_mistakes_are_named(server, tmp_path):
    for url in ("", "ftp://127.0.0.1", "http://127.0.0.1:port", "http://[::1"):
        assert (await refusal(url)).code == "invalid_url"
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        error = await refusal(f"http://me:secret@127.0.0.1:{unused.getsockname()[1]}")
    assert "connection refused" in str(error) and "secret" not in str(error)
    assert "Is that an Antiphon server" in str(await refusal(f"{server.url}/elsewhere"))
    error = await refusal(server.url, settings={"max_output_tokens": -1})
    assert "max_output_tokens" in str(error)
    async with connect(server.url) as session:
        with pytest.raises(ClientError, match=r"absent\.wav.*No such file"):
            await session.stream(tmp_path / "absent.wav")
