"""Valid and malformed events in any order, with dropped sockets, on a faulty simulator.

Every committed turn must end exactly once, and so must every response. For a long run:

    EVENTS_PER_SEED=25000 make test ARGS="-k any_order --timeout 0"
"""

import asyncio
import base64
import json
import logging
import os
import random

import pytest

from antiphon_server.runtime.service import Service
from antiphon_server.setup.config import Config
from antiphon_server.transports.common.link import LinkClosed
from antiphon_server.transports.realtime.client_events import SessionResume
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.session_object import initial_settings
from antiphon_server.transports.realtime.transport import RealtimeTransport
from tests.support.openai_types import check_server_event
from tests.support.server import COMPLETED, DELTA, FAILED
from tests.support.sim_speech import speech, words

EVENTS_PER_SEED = int(os.environ.get("EVENTS_PER_SEED", "700"))
SIMULATORS = [
    {},
    {"fault": "die", "fault_after_s": 0.5, "fault_count": 3},
    {"duplex": True},
    {"token_ms": 1},
]
JUNK = [None, True, -1, 0, 1e300, 2**63, "", "x" * 300, "\0\n", [], [[]], [None], {}, {"type": 1}]
TOOL = {"type": "function", "name": "look", "parameters": {"type": "object"}}


class LossyLink:
    """Cutting it loses whatever is on its way, in both directions."""

    def __init__(self):
        self.up, self.down = asyncio.Queue(), asyncio.Queue(8)
        self.closed = asyncio.Future()

    @property
    def has_waiting(self):
        return not self.up.empty()

    async def receive(self):
        if (message := await self.up.get()) is None:
            raise LinkClosed(on_purpose=False)
        return message

    async def send(self, text):
        await self.down.put(json.loads(text))

    def cut(self):
        while not self.up.empty():
            self.up.get_nowait()
        self.up.put_nowait(None)
        if not self.closed.done():
            self.closed.set_result(False)


class WildCaller:
    def __init__(self, transport, seed):
        self.transport, self.rng = transport, random.Random(seed)
        self.sent, self.events, self.link = [], [], LossyLink()
        self.item_ids, self.response_ids, self.token = ["none"], ["none"], None
        self.speech = speech(words(64), 24_000).tobytes()
        transport.connect(self.link)

    def send(self, event):
        self.sent.append(event if isinstance(event, str) else json.dumps(event))
        self.link.up.put_nowait(self.sent[-1])

    async def receive(self):
        event = await asyncio.wait_for(self.link.down.get(), 60)
        check_server_event(event)
        self.token = event.get("resume_token", self.token)
        if event["type"] == "conversation.item.added":
            self.item_ids.append(event["item"]["id"])
        if event["type"] == "response.created":
            self.response_ids.append(event["response"]["id"])
        if event["type"].endswith("output_audio.delta"):
            del event["delta"]
        if "server_event_seq" in event:
            self.events.append(event)
        return event

    async def sync(self):
        self.send({"type": "session.heartbeat"})
        while (await self.receive())["type"] != "session.heartbeat_ack":
            pass

    async def drop_and_resume(self):
        # Half of the time the server never learns that the old socket died.
        if self.rng.random() < 0.5:
            self.link.cut()
        for _ in range(self.rng.randrange(20)):
            await asyncio.sleep(0)
        self.link = LossyLink()
        request = SessionResume(
            session_id=self.events[0]["session"]["id"],
            resume_token=self.token,
            last_received_server_event_seq=len(self.events),
        )
        self.transport.resume(self.link, request)
        for message in self.sent[(await self.receive())["client_events_received"] :]:
            self.link.up.put_nowait(message)

    def valid_event(self):
        rng = self.rng
        item, response = rng.choice(self.item_ids[-3:]), rng.choice(self.response_ids[-2:])
        start, size = rng.randrange(len(self.speech) // 2) * 2, rng.choice([3, 4800, 20_000])
        audio = rng.choice([self.speech[start : start + size], bytes(size)])
        audio = base64.b64encode(audio).decode()
        text = rng.choice(["hello", "sim:call", "sim:fail", "sim:words=30"])
        part = rng.choice(
            [{"type": "input_text", "text": text}, {"type": "input_audio", "audio": audio}]
        )
        vad = {
            "type": "server_vad",
            "silence_duration_ms": rng.choice([0, 200]),
            "idle_timeout_ms": 900,
        }
        vad["interrupt_response"] = rng.random() < 0.7
        detection = rng.choice([None, vad, {"type": "semantic_vad", "eagerness": "high"}])
        options = {
            "conversation": rng.choice(["auto", "none"]),
            "output_modalities": [rng.choice(["text", "audio"])],
            "max_output_tokens": rng.choice([1, "inf"]),
            "input": rng.choice([None, None, [{"type": "item_reference", "id": item}]]),
        }
        kind, fields = rng.choice(
            [
                *[("input_audio_buffer.append", {"audio": audio})] * 10,
                *[("input_audio_buffer.commit", {})] * 2,
                *[("response.create", {"response": options})] * 2,
                ("input_audio_buffer.clear", {}),
                ("output_audio_buffer.clear", {}),
                ("response.cancel", {"response_id": rng.choice([None, response])}),
                ("playback.ack", {"response_id": response, "played_ms": rng.randrange(3000)}),
                (
                    "conversation.item.truncate",
                    {"item_id": item, "audio_end_ms": rng.randrange(900)},
                ),
                (
                    rng.choice(["conversation.item.delete", "conversation.item.retrieve"]),
                    {"item_id": item},
                ),
                (
                    "conversation.item.create",
                    {"item": {"type": "message", "role": "user", "content": [part]}},
                ),
                (
                    "session.update",
                    {
                        "session": {
                            "tools": [TOOL],
                            "audio": {"input": {"turn_detection": detection}},
                        }
                    },
                ),
                ("session.event_ack", {}),
            ]
        )
        return {"type": kind, **fields}

    def spoil(self, value):
        if not value or not isinstance(value, dict | list) or self.rng.random() < 0.15:
            return self.rng.choice(JUNK)
        key = self.rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = self.spoil(value[key])
        return value

    async def step(self):
        event, roll = self.valid_event(), self.rng.random()
        if roll < 0.15:
            event = self.spoil(event)
        elif roll < 0.17:
            event = json.dumps(event)[:-3]
        elif event["type"] == "session.event_ack":
            event["server_event_seq"] = len(self.events)
        self.send(event)
        for _ in range(self.rng.choice([0, 0, 5, 40])):
            await asyncio.sleep(0)
            while not self.link.down.empty():
                await self.receive()
        if self.rng.random() < 0.03:
            await self.drop_and_resume()
        # A caller that ran far ahead of the server would know no ids to name.
        if self.rng.random() < 0.04:
            await self.sync()


def check_endings(events):
    """Returns whether everything that began has ended."""
    turns, responses, said = [], set(), {}
    for event in events:
        kind = event["type"]
        if kind == "conversation.item.added" and any(
            part.get("transcript", "") is None for part in event["item"].get("content", [])
        ):
            turns.append(event["item"]["id"])
        elif kind == "input_audio_buffer.timeout_triggered":
            turns.append(event["item_id"])
        elif kind == DELTA:
            said[event["item_id"]] = said.get(event["item_id"], "") + event["delta"]
        elif kind in (COMPLETED, FAILED):
            assert event["item_id"] == turns.pop(0)
            assert kind == FAILED or event["transcript"] == said.get(event["item_id"], "")
        elif kind == "response.created":
            responses.add(event["response"]["id"])
        elif kind == "response.done":
            responses.remove(event["response"]["id"])
        elif kind.startswith("response.") and kind != "response.listen":
            assert event["response_id"] in responses
    return not turns and not responses


@pytest.mark.parametrize("seed", range(len(SIMULATORS)))
async def test_every_turn_and_response_ends_exactly_once(seed, caplog, tmp_path):
    options = {"step_ms": 0} | SIMULATORS[seed]
    service = Service(Config(engine="sim", sim_options=options, record=str(tmp_path)))
    await service.start()
    transport = RealtimeTransport(service, initial_settings(service), Dialect(extensions=True))
    caller = WildCaller(transport, seed)
    try:
        await caller.sync()
        for _ in range(EVENTS_PER_SEED):
            await caller.step()
        await caller.sync()
        while not check_endings(caller.events):
            await caller.receive()
        await caller.drop_and_resume()
        await caller.sync()
        caller.link.cut()
    finally:
        await service.aclose()

    assert [event["server_event_seq"] for event in caller.events] == list(
        range(1, len(caller.events) + 1)
    )
    record = service.recording.store.find("default", caller.events[0]["session"]["id"])
    assert record.detail()["status"] == "complete"
    kinds = {event["type"] for event in caller.events}
    assert kinds >= {COMPLETED, "response.done", "error", "playback.acknowledged"}
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
