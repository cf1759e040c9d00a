"""A session's core with no socket, no engine and no clock, so a test orders every input itself."""

from collections import defaultdict, namedtuple
from dataclasses import replace

import numpy as np

from antiphon_engine.audio.pcm import join
from antiphon_engine.audio.vad import FRAME_SAMPLES
from antiphon_engine.contract.engine import (
    EngineInfo,
    ModelInfo,
    ReplyAudio,
    ReplyEnded,
    ReplyStarted,
    ReplyText,
    Transcript,
    Usage,
)
from antiphon_server.session.commands import AppendAudio
from antiphon_server.session.context import Context
from antiphon_server.session.core import Session
from antiphon_server.session.inputs import SpeechScores, VerdictDeadline
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.judges import build_judges
from antiphon_server.transports.realtime.render import render
from antiphon_server.transports.realtime.session_object import merge_settings
from antiphon_server.transports.realtime.to_commands import to_command
from tests.support.openai_types import check_server_event

RATE_HZ = 16_000
LOUD = 1000
# Frames of speech that interrupt a reply by their length, unless their words are read as assents.
INSISTENT = 20
INFO = EngineInfo("test", (ModelInfo("ear", "listening"),), output_rate_hz=24_000, max_sessions=4)
TOOLS_INFO = replace(INFO, tools="called")
MCP_URL = "http://127.0.0.1:9/mcp"
OrderedCall = namedtuple("OrderedCall", "server_id item_id name arguments")


class RecordingTools:
    listed_urls = frozenset([MCP_URL])

    def __init__(self):
        self.servers, self.calls, self.listings = {}, [], 0
        self.wants_tick = self.has_ended = False

    def list_tools(self, server_id, server):
        self.servers[server_id] = server
        self.listings += 1

    def call(self, *order):
        self.calls.append(OrderedCall(*order))

    def disconnect(self, server_id):
        del self.servers[server_id]

    def tick_soon(self):
        self.wants_tick = True

    def end_session(self):
        self.has_ended = True


class RecordingPort:
    def __init__(self):
        self.inputs, self.turns = defaultdict(list), {}
        self.opened, self.committed, self.dropped = [], [], []
        self.requests, self.speculations, self.cancelled, self.reports = {}, [], [], []

    def audio_of(self, turn_id):
        return join([item for item in self.inputs[turn_id] if isinstance(item, np.ndarray)])

    def configure(self, setup):
        self.setup = setup

    def open_turn(self, turn):
        self.opened.append(turn.turn_id)
        self.turns[turn.turn_id] = turn

    def feed_turn(self, turn_id, item):
        assert turn_id in self.opened and turn_id not in self.committed + self.dropped
        self.inputs[turn_id].append(item)

    def commit_turn(self, turn_id):
        self.committed.append(turn_id)

    def drop_turn(self, turn_id):
        self.dropped.append(turn_id)

    def respond(self, reply_id, request):
        self.requests[reply_id] = request

    def speculate(self, request):
        self.speculations.append(request)

    def cancel(self, reply_id):
        self.cancelled.append(reply_id)
        return Usage(7, 3)

    def heard(self, reply_id, samples):
        self.reports.append((reply_id, samples))


class BareSession:
    """A frame counts as speech when its first sample is at least `LOUD`."""

    def __init__(self, turn_detection=None, rate_hz=RATE_HZ, extensions=False, info=INFO):
        audio_format = {"type": "audio/pcm", "rate": rate_hz}
        update = {"audio": {"input": {"format": audio_format, "turn_detection": turn_detection}}}
        self.events, self.typed_events = [], []
        self.port, self.tools = RecordingPort(), RecordingTools()
        settings = merge_settings(SessionSettings(), update)
        self.context = Context(
            "sess_1", settings, info, self.port, self._record, build_judges(info)
        )
        self._extensions = extensions
        self.session = Session(self.context, self.tools)

    def _record(self, event):
        self.typed_events.append(event)
        for rendered in render(event):
            check_server_event(rendered | {"event_id": "event_1"})
            self.events.append(rendered)

    def all(self, kind):
        return [event for event in self.events if event["type"].endswith(kind)]

    def send(self, kind, **fields):
        event = {"type": kind, **fields}
        self.receive(to_command(event, self.context.settings, self._extensions))

    def append(self, data):
        self.receive(AppendAudio(bytes(data)))

    def update(self, **audio_input):
        self.send("session.update", session={"audio": {"input": audio_input}})

    def receive(self, received):
        """At `context.now_s`, which only a test moves on."""
        frames = self.session.receive(received, self.context.now_s)
        if len(frames):
            self.receive(SpeechScores([float(s >= LOUD) for s in frames[::FRAME_SAMPLES]]))

    def sound(self, frames):
        self.append(np.full(frames * FRAME_SAMPLES, LOUD, np.int16))

    def insist(self):
        """Speak for long enough to interrupt any reply, with no words read in time."""
        self.sound(INSISTENT)
        if self.session.is_talked_over:
            self.receive(VerdictDeadline())

    def quiet(self, frames):
        self.append(np.zeros(frames * FRAME_SAMPLES, np.int16))

    def engine(self, *events):
        for event in events:
            self.receive(event)

    def manual_turn(self, text):
        self.sound(5)
        self.send("input_audio_buffer.commit")
        self.engine(Transcript(self.port.committed[-1], text, final=True))

    @property
    def last_reply_id(self):
        return list(self.port.requests)[-1]

    def speak(self, *clauses, end=True):
        """Answer the last request with (text, ms) clauses."""
        reply_id = self.last_reply_id
        self.engine(ReplyStarted(reply_id))
        for text, ms in clauses:
            self.engine(ReplyText(reply_id, text), ReplyAudio(reply_id, np.ones(24 * ms, np.int16)))
        if end:
            self.engine(ReplyEnded(reply_id))
        return reply_id

    def next_history(self):
        options = {"conversation": "none", "output_modalities": ["text"]}
        self.send("response.create", response=options)
        request = self.port.requests[self.last_reply_id]
        self.send("response.cancel", response_id=self.last_reply_id)
        return [(entry.role, entry.text) for entry in request.history]
