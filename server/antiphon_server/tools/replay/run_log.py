"""Everything that a run sent and received, and the rules that every run must keep."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import orjson
import pybase64

from antiphon_server.client import Event
from antiphon_server.session.settings import AudioFormat
from antiphon_server.tools import event_names as names

COMMIT = "input_audio_buffer.commit"
APPEND = "input_audio_buffer.append"
_CALLS = ("function_call", "mcp_call")


class Failure(Exception):
    """The server did not do what the scenario expects."""


class LoggedEvent(NamedTuple):
    time_s: float
    sender: Literal["client", "server"]
    event: Event


@dataclass(slots=True, eq=False)
class LoggedReply:
    response: Event
    """As `response.created` gave it, then as `response.done` did."""
    text: str = ""
    item_id: str | None = None
    audio: bytearray = field(default_factory=bytearray)
    played_ms: int = 0

    @property
    def done(self) -> bool:
        return bool(self.response["status"] != "in_progress")

    @property
    def format(self) -> AudioFormat:
        return AudioFormat(**self.response["audio"]["output"]["format"])

    @property
    def audio_ms(self) -> int:
        return int(self.format.duration_ms(len(self.audio)))

    @property
    def output_tokens(self) -> int | None:
        return self.response["usage"]["output_tokens"] if self.response["usage"] else None


@dataclass(slots=True, eq=False)
class LoggedCall:
    item: Event
    reply: LoggedReply
    is_taken: bool = False

    @property
    def arguments(self) -> object:
        """As JSON, or as text if the model wrote something else."""
        try:
            return orjson.loads(self.item["arguments"] or "{}")
        except orjson.JSONDecodeError:
            return self.item["arguments"]


class RunLog:
    def __init__(self) -> None:
        self.entries: list[LoggedEvent] = []
        self.input_audio = bytearray()
        self.input_format = AudioFormat()
        self.turn_ends: list[Event] = []
        """The `completed` or `failed` event of each turn."""
        self.replies: list[LoggedReply] = []
        self.replies_before_turn_end: list[int] = []
        """For each turn, how many replies were past waiting for it."""
        self.calls: list[LoggedCall] = []
        self._by_type: dict[str, list[Event]] = defaultdict(list)
        self._deltas: dict[str, str] = defaultdict(str)
        self._started_s = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    def received(self, kind: str) -> list[Event]:
        return self._by_type[kind]

    def note_sent(self, event: Event) -> None:
        self.entries.append(LoggedEvent(self.elapsed_s, "client", event))

    def note_audio(self, audio: bytes) -> None:
        self.input_audio += audio
        self.note_sent({"type": APPEND, "audio_bytes": len(audio)})

    def note_received(self, event: Event) -> None:
        """Add a server's event. Raises `Failure` for an event that no correct server sends."""
        kind = event["type"]
        audio = pybase64.b64decode(event.pop("delta")) if kind == names.REPLY_AUDIO else b""
        if audio:
            event["audio_bytes"] = len(audio)
        self.entries.append(LoggedEvent(self.elapsed_s, "server", event))
        self._by_type[kind].append(event)
        if kind == names.TRANSCRIPT_DELTA:
            self._deltas[event["item_id"]] += event["delta"]
        elif kind in (names.TRANSCRIPT_DONE, names.TRANSCRIPT_FAILED):
            self._end_turn(event)
        elif kind == "response.created":
            self.replies.append(LoggedReply(event["response"]))
        elif kind == "response.done":
            reply = self._open_reply(event["response"]["id"], kind)
            reply.response = event["response"]
            self.calls += [
                LoggedCall(item, reply)
                for item in reply.response["output"]
                if item["type"] in _CALLS and item.get("status") != "incomplete"
            ]
        elif kind == names.REPLY_AUDIO or kind in names.REPLY_TEXT:
            reply = self._open_reply(event["response_id"], kind)
            reply.item_id = event["item_id"]
            reply.audio += audio
            reply.text += event.get("delta", "")

    def _end_turn(self, event: Event) -> None:
        item_id = event["item_id"]
        if any(end["item_id"] == item_id for end in self.turn_ends):
            raise Failure(f"The turn {item_id} ended twice.")
        self.turn_ends.append(event)
        self.replies_before_turn_end.append(sum(bool(r.done or r.item_id) for r in self.replies))
        deltas = self._deltas.pop(item_id, "")
        if deltas != event.get("transcript", deltas):
            raise Failure(f"The deltas say {deltas!r}, and the transcript {event['transcript']!r}.")

    def _open_reply(self, response_id: str, kind: str) -> LoggedReply:
        for reply in self.replies:
            if reply.response["id"] == response_id and not reply.done:
                return reply
        raise Failure(f"{kind} came for {response_id}, which is not in progress.")

    def since_last_turn(self) -> list[LoggedEvent]:
        """The events from the last commit on, whichever side made it, or all if there was none."""
        start, awaits_answer = 0, False
        for index, entry in enumerate(self.entries):
            if entry.event["type"] == COMMIT:
                start, awaits_answer = index, True
            elif entry.event["type"] == names.COMMITTED:
                start, awaits_answer = start if awaits_answer else index, False
        return self.entries[start:]
