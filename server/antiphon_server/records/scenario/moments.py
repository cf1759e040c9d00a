"""What a scenario repeats or expects of a call, in order of time."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

from antiphon_server.records.audio_file import Side
from antiphon_server.records.layout import Json
from antiphon_server.records.record import Record
from antiphon_server.records.scenario.session import changes

# At one time, they go in this order, so a reply comes after whatever it answers.
Kind: TypeAlias = Literal[
    "reply_cleared",
    "speech_ended",
    "reply_ended",
    "assent_delivered",
    "turn_committed",
    "settings_changed",
    "typed",
    "tool_answered",
    "reply_requested",
    "went_idle",
    "reply_began",
    "tool_called",
    "speech_began",
    "agent_ended",
]
_BEFORE_A_TURN = ("reply_began", "tool_called")
_AFTER_A_TURN = ("reply_ended", "assent_delivered")


@dataclass(frozen=True, slots=True)
class Moment:
    at_ms: int
    kind: Kind
    about: Json
    """The message, the tool's call or the line of the record."""


def moments_of(record: Record, detail: Json) -> list[Moment]:
    asides: set[str] = set()
    moments = [*_of_client(detail, record.events(), asides), *_of_caller(record, detail)]
    moments += _of_replies(detail, asides, {m.about["id"] for m in moments if m.kind == "typed"})
    if detail["ended"] and detail["ended"]["cause"] == "agent_ended":
        moments.append(Moment(detail["ended"]["at_ms"], "agent_ended", {}))
    turns = [moment.about for moment in moments if moment.kind == "speech_began"]
    starts_ms = [turn["start_ms"] for turn in turns]

    def order(moment: Moment) -> tuple[int, int]:
        return moment.at_ms, get_args(Kind).index(moment.kind)

    def outside_turns(moment: Moment) -> Moment:
        """To wait for the server in mid-turn would hold back the audio that it needs."""
        index = bisect_right(starts_ms, moment.at_ms) - 1
        if index < 0 or moment.at_ms >= turns[index]["end_ms"]:
            return moment
        if moment.kind in _BEFORE_A_TURN:
            return replace(moment, at_ms=turns[index]["start_ms"])
        if moment.kind in _AFTER_A_TURN:
            return replace(moment, at_ms=turns[index]["end_ms"])
        return moment

    return sorted(map(outside_turns, sorted(moments, key=order)), key=order)


def _of_client(detail: Json, lines: Iterable[Json], asides: set[str]) -> list[Moment]:
    """Its requests. The ids of its responses that were out of band are added to `asides`."""
    moments: list[Moment] = []
    first_ms = min(each["start_ms"] for each in detail["messages"] if not each.get("response_id"))
    settings, previous = detail["settings"], ""
    for line in lines:
        kind, at_ms = line["type"], line["at_ms"]
        if kind == "command.create_response" and not line["options"]["out_of_band"]:
            # A reply's own instructions would be an agent's.
            asked = {} if detail["agent"] else line["options"]["settings"]
            request = changes(settings, settings | asked)
            moments.append(Moment(at_ms, "reply_requested", request))
        elif kind == "command.reply_when_free" or line.get("wants_answer"):
            moments.append(Moment(at_ms, "reply_requested", {}))
        elif kind == "event_refused" and previous == "command.create_response" and moments:
            moments.pop()
        elif kind == "response_created" and line["response"]["options"]["out_of_band"]:
            asides.add(line["response"]["id"])
        elif kind == "idle_timeout":
            moments.append(Moment(at_ms, "went_idle", line))
        elif kind == "session_updated" and at_ms > first_ms and not detail["agent"]:
            if update := changes(settings, line["settings"]):
                about = {"update": update, "settings": line["settings"]}
                moments.append(Moment(at_ms, "settings_changed", about))
            settings = line["settings"]
        is_aside = kind == "command.create_response" and line["options"]["out_of_band"]
        previous = "" if is_aside else kind
    return moments


def _of_caller(record: Record, detail: Json) -> Iterator[Moment]:
    held = {overlap["item_id"] for overlap in detail["overlaps"] if not overlap["interrupted"]}
    for message in detail["messages"]:
        if message.get("response_id"):
            continue
        if message["kind"] == "text":
            # The server answers a telephone's keys by itself.
            is_keys = detail["transport"] == "phone" and message["role"] == "user"
            yield Moment(message["start_ms"], "typed", message | {"is_answered": is_keys})
        elif _lacks_audio(message, record, detail):
            is_answered = message["committed_by"] == "server"
            typed = message | {"is_answered": is_answered, "was_spoken": True}
            yield Moment(message["end_ms"], "typed", typed)
        elif record.audio().frames_of(message["start_ms"], message["end_ms"]):
            committed_ms = message["committed_ms"]
            is_held = message["id"] in held and (committed_ms or 0) > message["end_ms"] + 100
            yield Moment(message["start_ms"], "speech_began", message)
            yield Moment(message["end_ms"], "speech_ended", message)
            if is_held:
                yield Moment(committed_ms, "assent_delivered", message)
            elif committed_ms is not None:
                yield Moment(message["end_ms"], "turn_committed", message)


def _lacks_audio(turn: Json, record: Record, detail: Json) -> bool:
    """Its words are known, but it was masked, or a full disk or a kill kept it from the file."""
    start_ms, end_ms, text = turn["start_ms"], turn["end_ms"], turn["text"].strip()
    spans = (span for span in detail["masked"] if span["start_ms"] < end_ms)
    if "*" in text and any(start_ms < span["end_ms"] for span in spans):
        return True
    return bool(text) and not record.read_audio(start_ms, end_ms)[:, Side.CALLER].any()


def _of_replies(detail: Json, asides: set[str], typed: set[str]) -> Iterator[Moment]:
    replies = {each["response_id"]: each for each in detail["messages"] if each.get("response_id")}
    talked_over = {
        overlap["response_id"]
        for overlap in detail["overlaps"]
        if overlap["interrupted"] and overlap["item_id"] not in typed
    }
    shown: set[str] = set()
    private: set[str] = set()
    for tool in detail["tools"]:
        if tool["private"] or tool["response_id"] in asides:
            private.add(tool["response_id"])
            continue
        shown.add(tool["response_id"])
        reply = replies.get(tool["response_id"])
        began_ms = min(tool["start_ms"], reply["start_ms"]) if reply else tool["start_ms"]
        yield Moment(began_ms, "tool_called", tool | {"reply": reply})
        if tool["output"] is not None and not tool["server"]:
            yield Moment(max(tool["end_ms"], began_ms + 1), "tool_answered", tool)
    first_turn_ms = min(each["start_ms"] for each in detail["messages"] if each["role"] == "user")
    for response_id, reply in replies.items():
        # Whether these come again depends on how long a tool takes, and on the model's whim.
        is_filler = reply["recited"] and reply["start_ms"] > first_turn_ms
        is_unsure = is_filler or (response_id in private and response_id not in shown)
        never_sounded = reply["kind"] == "text" and reply["status"] != "completed"
        if response_id in asides or is_unsure or never_sounded:
            continue
        if response_id not in shown:
            yield Moment(reply["start_ms"], "reply_began", reply)
        end_ms = max(reply["end_ms"], reply["start_ms"] + 1)
        if not reply["cut"]:
            yield Moment(end_ms, "reply_ended", reply)
        elif response_id not in talked_over:
            yield Moment(end_ms, "reply_cleared", reply)
