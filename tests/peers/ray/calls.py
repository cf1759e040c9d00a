"""The deployment that the Ray tests run, and their callers."""

import asyncio
import contextlib
import json
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed

from tests.peers.ray.cluster import RAY_TOKEN
from tests.support.polling import until
from tests.support.server import COMPLETED, DEADLINE_S, Caller, Server
from tests.support.sim_speech import speech, words

KEY = {"Authorization": "Bearer test-key"}
HEARTBEAT = json.dumps({"type": "session.heartbeat"})
SLOTS = 3
# The engine dies for good this far into a turn.
FATAL_WORDS = 30
SIM_OPTIONS = {"step_ms": 0, "fault": "die", "fault_after_s": 10, "restart_s": 3600}
SETUP = {
    "env": {
        "ANTIPHON_API_KEY": "test-key",
        "ANTIPHON_KEYS_FILE": "~/keys.toml",
        "ANTIPHON_AGENTS": "~/agents",
        "ANTIPHON_RECORD": "~/records",
        "ANTIPHON_MAX_SESSIONS": str(SLOTS),
        "ANTIPHON_RESUME_GRACE": "300",
        "ANTIPHON_SIM_OPTIONS": json.dumps(SIM_OPTIONS),
    },
    "args": {"restart_s": 1, "linger_s": 8},
    "health_check_period_s": 1,
}
AGENT = "variables: {name: }\ngreeting: Hello, {{name}}."
QUICK = {"upscale_delay_s": 0, "downscale_delay_s": 0, "look_back_period_s": 2}


class Calls:
    """Callers that are all hung up at the end of a test, so that their slots are free again."""

    def __init__(self, url):
        self.server = Server(url)
        self._callers = []

    async def dial(self, headers=KEY, **options):
        socket = await self.server.open_socket(headers=headers, extensions=1, **options)
        self._callers.append(Caller(socket))
        return self._callers[-1]

    async def open(self, **options):
        caller = await self.dial(**options)
        await caller.until("session.created")
        await caller.update(audio={"input": {"turn_detection": None}})
        return caller

    async def fill(self):
        callers = await asyncio.gather(*(self.open() for _ in range(2 * SLOTS)))
        return sorted(callers, key=replica_of)

    async def resume(self, dropped, **changes):
        caller = await self.dial(resume=1)
        await caller.send("session.resume", **resume_request(dropped) | changes)
        return caller

    async def hang_up(self, *callers):
        for caller in callers or self._callers:
            with contextlib.suppress(ConnectionClosed):
                await caller.send("session.close")
            await close_code(caller)


def replica_of(caller):
    return caller.events[0]["session"]["id"].split("_")[1]


def resume_request(caller):
    return {
        "session_id": caller.events[0]["session"]["id"],
        "resume_token": caller.events[0]["resume_token"],
        "last_received_server_event_seq": caller.events[-1]["server_event_seq"],
    }


def drop(caller):
    caller.socket.transport.abort()


def audio(count, start=0):
    return speech(words(count, start), 24_000)


async def close_code(caller):
    with contextlib.suppress(ConnectionClosed):
        while True:
            await caller.receive()
    return caller.socket.close_code


async def drop_in_mid_turn(calls, number, caller):
    before, after = audio(3, number), audio(3, number + 3)
    await caller.say(before)
    await caller.sync()
    # The others leave their old socket open, as a lost network does.
    if number % 2:
        drop(caller)
    back = await calls.resume(caller)
    # Sent at once, so that it is under way while the owner is being found.
    await back.say(after)
    resumed = await back.until("session.resumed")
    assert resumed["input_audio_bytes_received"] == before.nbytes
    await back.send("input_audio_buffer.commit")
    assert (await back.until(COMPLETED))["transcript"] == words(6, number)


def stopping(status):
    return [name for name, found in status["replicas"].items() if found["state"] == "STOPPING"]


async def until_ray_exports(cluster, by_replica, metric="sessions", **labels):
    async def exported():
        token = {"Authorization": f"Bearer {RAY_TOKEN}"}
        page = await Server(cluster.metrics_url).request("GET", "/metrics", headers=token)
        found = Counter()
        for family in text_string_to_metric_families(page.text):
            for sample in family.samples:
                if (
                    sample.name == f"ray_antiphon_{metric}"
                    and labels.items() <= sample.labels.items()
                ):
                    found[sample.labels["replica"]] += sample.value
        return all(found[name] == pytest.approx(value) for name, value in by_replica.items())

    await until(exported, DEADLINE_S)
