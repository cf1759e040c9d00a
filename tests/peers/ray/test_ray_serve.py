"""deploy/ray.yaml on a real local Ray cluster: two simulator replicas of three slots each."""

import asyncio
import contextlib
import ipaddress
import json
import secrets
from collections import Counter

import psutil
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from antiphon_server.session.limits import MAX_EVENT_BYTES, MIB
from tests.peers.ray.calls import (
    FATAL_WORDS,
    HEARTBEAT,
    KEY,
    QUICK,
    SETUP,
    SLOTS,
    Calls,
    audio,
    close_code,
    drop,
    drop_in_mid_turn,
    replica_of,
    resume_request,
    stopping,
    until_ray_exports,
)
from tests.support.collector import CALLER_SPAN_ID, TRACEPARENT, Collector
from tests.support.keys import SALES, SUPPORT, toml
from tests.support.live import dial
from tests.support.phone import TWILIO_FLAGS, AsteriskCall, Busy, TwilioCall, webhook_receiver
from tests.support.placed_calls import accept, act_on, talk_and_refer
from tests.support.polling import until, until_gone
from tests.support.server import COMPLETED, DEADLINE_S, Caller, Server
from tests.support.sim_speech import words


async def test_with_no_key_nothing_starts_and_callers_are_told_to_come_back(cluster):
    cluster.run(env={})
    cluster.until(lambda status: "Set ANTIPHON_API_KEY on every node" in status["message"])
    caller = await Calls(cluster.url).dial()
    assert (await caller.until("error"))["error"]["code"] == "server_starting"
    assert await close_code(caller) == 1013


async def test_the_config_runs_replicas_with_workers(cluster):
    env = SETUP["env"] | {"ANTIPHON_WORKERS": "2"}
    cluster.run(env=env, autoscaling={"min_replicas": 2, "max_replicas": 2})
    replicas = await asyncio.to_thread(cluster.replicas, 2)
    workers = [worker for replica in replicas.values() for worker in replica.children()]
    calls = Calls(cluster.url)
    callers = await calls.fill()
    assert Counter(map(replica_of, callers)) == dict.fromkeys(replicas, SLOTS)
    assert {caller.events[0]["session"]["id"].split("_")[2] for caller in callers} == {"w0", "w1"}
    assert (await (await calls.dial()).until("error"))["error"]["code"] == "server_full"
    await asyncio.gather(*(drop_in_mid_turn(calls, *pair) for pair in enumerate(callers)))
    await until_ray_exports(cluster, dict.fromkeys(replicas, SLOTS))
    await calls.hang_up()

    cluster.run(**SETUP, autoscaling={"min_replicas": 2, "max_replicas": 2})
    await asyncio.to_thread(cluster.replicas, 2, without=replicas)
    assert len(workers) == 4
    await until_gone(workers, DEADLINE_S)


async def test_sessions_spread_until_every_replica_is_full(calls, replicas):
    callers = await calls.fill()
    assert Counter(map(replica_of, callers)) == dict.fromkeys(replicas, SLOTS)
    heard = await asyncio.gather(*(c.transcribe(audio(4, n)) for n, c in enumerate(callers)))
    assert heard == [words(4, n) for n in range(len(callers))]
    assert callers[0].reply_audio((await callers[0].respond())["id"])

    one_too_many = await calls.dial()
    assert (await one_too_many.until("error"))["error"]["code"] == "server_full"
    assert await close_code(one_too_many) == 1013
    assert (await calls.server.request("GET", "/health")).status_code == 200


async def test_a_teams_limit_is_for_each_replica_and_removing_its_key_reaches_them_all(
    cluster, calls, replicas
):
    support, sales = {"api-key": SUPPORT}, {"api-key": SALES}
    issued = await calls.server.request(
        "POST", "/openai/v1/realtime/client_secrets", headers=support
    )
    secret = {"Authorization": f"Bearer {issued.json()['value']}"}
    team = [await calls.open(headers=support), await calls.open(headers=secret)]
    assert set(map(replica_of, team)) == set(replicas)
    third = await calls.dial(secret)
    assert (await third.until("error"))["error"]["code"] == "key_limit_reached"
    assert await team[0].transcribe(audio(5)) == words(5)
    await until_ray_exports(cluster, {replica_of(team[0]): 2}, "heard_seconds_total", key="support")

    stranger = await calls.dial(sales, resume=1)
    await stranger.send("session.resume", **resume_request(team[0]))
    assert (await stranger.until("error"))["error"]["code"] == "session_resume_expired"

    azure_url = cluster.url.replace("http", "ws", 1) + "/openai/realtime?deployment=voice"
    async with connect(azure_url, additional_headers=sales, proxy=None) as socket:
        other = Caller(socket)
        assert (await other.until("session.created"))["session"]["model"] == "voice"
        (cluster.folder / "keys.toml").write_text(toml(sales=(SALES, None)))
        assert [await close_code(caller) for caller in team] == [1008, 1008]
        for revoked in (support, secret):
            with pytest.raises(InvalidStatus, match="401"):
                await calls.dial(revoked)
        await other.sync()


async def test_a_full_replica_passes_callers_on_though_ray_sees_it_idle(calls):
    callers = await calls.fill()
    waiting, leaving = callers[:SLOTS], callers[-1]
    for caller in waiting:
        drop(caller)
    for _ in range(5):
        await calls.hang_up(leaving)
        leaving = await calls.open()
        assert replica_of(leaving) == replica_of(callers[-1])
    for caller in waiting:
        await (await calls.resume(caller)).until("session.resumed")


async def test_every_session_resumes_while_all_replicas_are_full(calls):
    await asyncio.gather(
        *(drop_in_mid_turn(calls, *pair) for pair in enumerate(await calls.fill()))
    )


async def test_a_resume_is_passed_on_from_a_session_that_it_opened_by_accident(calls):
    dropped = await calls.open()
    drop(dropped)
    for _ in range(SLOTS):
        back = await calls.dial()
        await back.until("session.created")
        if replica_of(back) != replica_of(dropped):
            break
    assert replica_of(back) != replica_of(dropped)
    await back.send("session.resume", **resume_request(dropped))
    await back.until("session.resumed")
    assert len(back.all("session.created")) == 1
    assert await back.transcribe(audio(3)) == words(3)


async def test_a_bad_resume_is_refused_with_its_cause(calls):
    caller = await calls.open()
    for change, code in [
        ({"resume_token": "wrong"}, "invalid_resume_token"),
        ({"session_id": "sess_gone_0123"}, "session_resume_expired"),
        ({"session_id": "to:a,b\r\n"}, "session_resume_expired"),
    ]:
        refused = await calls.resume(caller, **change)
        assert (await refused.until("error"))["error"]["code"] == code
        assert await close_code(refused) == 1008
    await caller.sync()


async def test_webrtc_is_refused_by_name(calls):
    refused = await calls.server.request("POST", "/v1/realtime/calls", headers=KEY, content="v=0")
    assert refused.status_code == 400 and "behind Ray" in refused.json()["error"]["message"]


async def test_a_long_client_secret_works_on_every_replica(calls, replicas):
    session = {"type": "realtime", "instructions": secrets.token_hex(20_000)}
    issued = await calls.server.request(
        "POST", "/v1/realtime/client_secrets", headers=KEY, json={"session": session}
    )
    secret = issued.json()["value"]
    assert len(secret) > 16_384
    as_browser = {
        "headers": None,
        "subprotocols": ["realtime", f"openai-insecure-api-key.{secret}"],
    }
    callers = [await calls.open(**as_browser) for _ in range(SLOTS + 1)]
    assert set(map(replica_of, callers)) == set(replicas)
    for caller in callers:
        assert caller.socket.subprotocol == "realtime"
        assert caller.events[0]["session"]["instructions"] == session["instructions"]


async def test_an_agents_secret_works_on_every_replica(calls, replicas):
    session = {"type": "realtime", "prompt": {"id": "clinic", "variables": {"name": "Ada"}}}
    issued = await calls.server.request(
        "POST", "/v1/realtime/client_secrets", headers=KEY, json={"session": session}
    )
    secret = {"Authorization": f"Bearer {issued.json()['value']}"}
    callers = [await calls.dial(secret) for _ in range(SLOTS + 1)]
    for caller in callers:
        greeting = await caller.until("response.output_audio_transcript.done")
        assert greeting["transcript"] == "Hello, Ada."
    assert set(map(replica_of, callers)) == set(replicas)


async def test_any_replica_answers_for_the_records_of_all(calls):
    callers = await calls.fill()
    for caller in callers:
        await caller.transcribe(audio(2))
    await calls.hang_up()
    ids = {caller.events[0]["session"]["id"] for caller in callers}

    async def are_listed():
        page = await calls.server.request("GET", "/v1/calls?q=amber&limit=100", headers=KEY)
        return ids <= {call["id"] for call in page.json()["data"] if call["status"] == "complete"}

    await until(are_listed, DEADLINE_S)
    for call_id in ids:
        sound = await calls.server.request("GET", f"/v1/calls/{call_id}/audio", headers=KEY)
        assert len(sound.content) > 4 * len(audio(2))


async def test_a_live_call_goes_through_the_gateway(calls, replicas):
    async with dial(calls.server, "test-key") as caller:
        await caller.until("session.started")
        await caller.say(words(5))
        await caller.hear(f"You said: {words(5)}")
    # Only the gateway passes a caller on from a full replica.
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(2 * SLOTS - 1):
            caller = await stack.enter_async_context(dial(calls.server, "test-key"))
            await caller.until("session.started")


async def test_a_wrong_key_is_refused_at_the_handshake(calls):
    with pytest.raises(InvalidStatus) as refused:
        await calls.dial(headers={"Authorization": "Bearer wrong"})
    assert refused.value.response.status_code == 401
    assert json.loads(refused.value.response.body)["error"]["code"] == "invalid_api_key"


async def test_a_replicas_own_port_needs_the_key_too(calls, replicas):
    caller = await calls.open()
    # Ray's own ports are IPv6 sockets.
    found = replicas[replica_of(caller)].net_connections("tcp4")
    [(host, port)] = {c.laddr for c in found if c.status == psutil.CONN_LISTEN}
    with pytest.raises(InvalidStatus, match="HTTP 401"):
        await Server(f"http://{host}:{port}").open_socket()
    await caller.sync()


async def test_a_callers_headers_do_not_reach_ray(calls, replicas):
    steering = {"X-Session-Id": f"to:{min(replicas)}", "X-Request-Timeout-Seconds": "0.001"}
    callers = [await calls.open(headers=KEY | steering) for _ in range(2 * SLOTS)]
    assert set(map(replica_of, callers)) == set(replicas)


async def test_the_largest_event_passes_the_proxy(calls):
    caller = await calls.open()
    await caller.socket.send(HEARTBEAT.ljust(MAX_EVENT_BYTES))
    await caller.until("session.heartbeat_ack")
    await caller.socket.send(HEARTBEAT.ljust(MAX_EVENT_BYTES + 1))
    assert (await caller.until("error"))["error"]["code"] == "event_too_large"


async def test_a_stalled_replica_holds_its_caller_back_and_loses_nothing(calls, replicas):
    caller = await calls.open()
    owner, sent = replicas[replica_of(caller)], 0
    owner.suspend()
    try:
        # Far more than the sockets' buffers hold.
        with pytest.raises(TimeoutError):
            while sent < 200:
                sent += 1
                await asyncio.wait_for(caller.socket.send(HEARTBEAT.ljust(MIB // 2)), 2)
    finally:
        owner.resume()
    for _ in range(sent):
        await caller.until("session.heartbeat_ack")


async def test_a_caller_that_stops_reading_is_dropped_and_slows_no_one(calls):
    other = await calls.open()
    update = {"instructions": "a" * 200_000}
    async with calls.server.connect(headers=KEY) as deaf:
        for _ in range(16):  # While it reads, output goes on past the buffers.
            await deaf.update(**update)
        deaf.socket.transport.pause_reading()

        async def ask_for_ever():
            while True:
                await deaf.send("session.update", session=update)

        asking = asyncio.create_task(ask_for_ever())
        assert await other.transcribe(audio(3)) == words(3)
        with pytest.raises(ConnectionClosed):
            await asyncio.wait_for(asking, DEADLINE_S)
    await calls.hang_up(other)
    await calls.fill()


async def test_ray_exports_the_metrics_of_every_replica(cluster, calls, replicas):
    await calls.fill()
    await until_ray_exports(cluster, dict.fromkeys(replicas, SLOTS))


async def test_a_killed_replica_is_replaced_and_the_other_is_untouched(cluster, calls, replicas):
    callers = await calls.fill()
    lost, kept = callers[:SLOTS], callers[SLOTS:]
    for caller in kept:
        await caller.say(audio(3))
    replicas[replica_of(lost[0])].kill()

    assert [await close_code(caller) for caller in lost] == [1011] * SLOTS
    too_late = await calls.resume(lost[0])
    assert (await too_late.until("error"))["error"]["code"] == "session_resume_expired"
    now = await asyncio.to_thread(cluster.replicas, 2, without=[replica_of(lost[0])])
    [replacement] = now.keys() - replicas.keys()
    newcomers = [await calls.open() for _ in range(SLOTS)]
    assert set(map(replica_of, newcomers)) == {replacement}
    assert await newcomers[0].transcribe(audio(2)) == words(2)
    for caller in kept:
        assert await caller.transcribe(audio(3, 3)) == words(6)


async def test_the_health_check_replaces_a_dead_engine(cluster, calls):
    caller = await calls.open()
    await caller.say(audio(FATAL_WORDS))
    await caller.send("input_audio_buffer.commit")
    assert await close_code(caller) == 1012
    assert len(caller.all("conversation.item.input_audio_transcription.failed")) == 1

    now = await asyncio.to_thread(cluster.replicas, 2, without=[replica_of(caller)])
    assert set(map(replica_of, await calls.fill())) == set(now)


async def test_scaling_follows_open_sessions_and_scale_down_drains(cluster, calls, replicas):
    callers = await calls.fill()
    pair = [callers[0], callers[-1]]
    await calls.hang_up(*callers[1:-1])
    for caller in pair:
        await caller.say(audio(3))
    scaling = QUICK | {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 2.5}
    cluster.run(**SETUP, autoscaling=scaling)

    [name] = stopping(await asyncio.to_thread(cluster.until, stopping))
    staying, leaving = sorted(pair, key=lambda caller: replica_of(caller) == name)
    # The call goes on, and the turn that is open when its time is up still gets its transcript.
    assert await leaving.transcribe(audio(2, 3)) == words(5)
    await leaving.say(audio(4))
    assert await close_code(leaving) == 1012
    assert leaving.all(COMPLETED)[-1]["transcript"] == words(4)
    await asyncio.to_thread(replicas[name].wait, DEADLINE_S)
    assert await staying.transcribe(audio(1, 3)) == words(4)

    await calls.open()
    await calls.open()
    now = await asyncio.to_thread(cluster.replicas, 2, without=[name])
    assert replica_of(await calls.open()) in now.keys() - replicas.keys()


def test_the_cluster_stays_on_loopback(cluster, replicas):
    addresses = set()
    for process in cluster.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)


async def test_telephone_calls_reach_their_replica_and_worker_even_while_it_stops(
    cluster, replicas
):
    server, before = Server(cluster.url), replicas
    async with webhook_receiver() as webhooks, contextlib.AsyncExitStack() as stack:
        flags = (*TWILIO_FLAGS, *webhooks.flags, "--workers", "2", "--max-sessions", "2")
        flags += ("--silence-timeout", "0")
        names = (f"ANTIPHON_{flag[2:].upper().replace('-', '_')}" for flag in flags[::2])
        env = SETUP["env"] | dict(zip(names, flags[1::2], strict=True))
        setup = SETUP | {"env": env, "args": {"linger_s": 600}}
        cluster.run(**setup, autoscaling={"min_replicas": 2, "max_replicas": 2})
        replicas = await asyncio.to_thread(cluster.replicas, 2, without=before)

        async def ring(dialling):
            call = await stack.enter_async_context(dialling)
            call.id = (await webhooks.next()).data.call_id
            return call

        # The last has no id from the dialplan, so the gateway must find the one place that is left.
        calls = [await ring(AsteriskCall.dial(server, key="test-key"))]
        calls += [await ring(TwilioCall.dial(server)) for _ in range(2)]
        calls.append(await ring(AsteriskCall.connect(server, "test-key")))
        assert Counter(call.id.split("_")[1] for call in calls) == dict.fromkeys(replicas, 2)
        assert {call.id.split("_")[2] for call in calls} <= {"w0", "w1"}
        with pytest.raises(Busy):
            await ring(TwilioCall.dial(server))
        *with_ids, hung_up = calls
        on_each = {call.id.split("_")[1]: call for call in with_ids}.values()
        [rejected] = [call for call in with_ids if call not in on_each]
        for call in (*on_each, hung_up):
            await accept(call, KEY)
        await act_on(rejected, "reject", KEY, status_code=486)
        # Twilio has answered the call already, so it can only hang up.
        is_asterisk = isinstance(rejected, AsteriskCall)
        assert await rejected.outcome() == (("reject", "486") if is_asterisk else ("hangup",))
        await act_on(hung_up, "hangup", KEY)
        await hung_up.until(lambda: hung_up.is_closed)
        for call_id, headers, status in ((hung_up.id, None, 401), ("rtc_gone_w0_00", KEY, 404)):
            path = f"/v1/realtime/calls/{call_id}/hangup"
            assert (await server.request("POST", path, headers=headers)).status_code == status
            with pytest.raises(InvalidStatus, match=str(status)):
                await server.open_socket(call_id=call_id, headers=headers)

        cluster.run(**setup, autoscaling={"min_replicas": 1, "max_replicas": 1})
        [name] = stopping(await asyncio.to_thread(cluster.until, stopping))
        for call in on_each:
            await talk_and_refer(call, KEY)
    await until_gone([replicas[name]], DEADLINE_S)


async def test_a_replica_continues_the_callers_trace(cluster, replicas):
    with Collector() as collector:
        setup = SETUP | {"env": SETUP["env"] | collector.env}
        cluster.run(**setup, autoscaling={"min_replicas": 1, "max_replicas": 1})
        await asyncio.to_thread(cluster.replicas, 1, without=replicas)
        options = {"turn_detection": None, "headers": KEY | {"traceparent": TRACEPARENT}}
        async with Server(cluster.url).connect(**options) as caller:
            await caller.transcribe(audio(3))
            await caller.respond()
        [turn] = await asyncio.to_thread(collector.wait_for_turns, 1)
    assert turn.parent_id == CALLER_SPAN_ID
    assert set(collector.steps_of(turn)) == {"listening", "language model", "voice", "response"}
