"""Folds a record's lines into what a person wants to see. It reads nothing but the stored form."""

from operator import itemgetter

from antiphon_server.records.layout import Json
from antiphon_server.records.timeline.messages import CallerTurn, Message, Reply, words_of
from antiphon_server.records.timeline.overlaps import Overlaps
from antiphon_server.records.timeline.waits import Waits

_PREVIEW_CHARS = 120
# Other parts of the timeline say what these do. Every other unknown line becomes a note.
_ROUTINE = frozenset(
    {"committed", "speech_stopped", "item_done", "item_retrieved", "item_truncated", "output_added"}
    | {"playback_started", "words_played", "playback_finished", "playback_acknowledged"}
    | {"output_cleared", "tool_listing_started", "tool_call_written"}
)
_HEADING = ("id", "version", "started_at", "engine", "simulated", "models")


class Timeline:
    """A line of the type X goes to the method `_on_X`."""

    def __init__(self) -> None:
        self.last_ms = 0
        self.stop_reason: str | None = None
        self.ended: Json | None = None
        self._heading: Json = {}
        self._takes_own_turns = False
        self._transport: str | None = None
        self._agent: str | None = None
        self._settings: Json = {}
        self._first_settings: Json | None = None
        self._messages: dict[str, Message] = {}
        self._replies: dict[str, Reply] = {}
        self._spoken: set[str] = set()
        self._recited: set[str] = set()
        self._last_sounding: Reply | None = None
        self._waits = Waits()
        self._overlaps = Overlaps()
        self._tools: dict[str, Json] = {}
        """By their item's id, because a model may use a `call_id` again."""
        self._errors: list[Json] = []
        self._masked: list[Json] = []
        self._notes: list[Json] = []

    @property
    def has_begun(self) -> bool:
        return bool(self._heading)

    def add(self, line: Json) -> None:
        kind = line["type"]
        self.last_ms = line["at_ms"]
        if handle := getattr(self, f"_on_{kind}", None):
            handle(line)
        elif not (kind in _ROUTINE or kind.startswith("command.")):
            self._notes.append({name: line[name] for name in line if name != "wall_ms"})

    def summary(self, duration_ms: int, status: str, reason: str | None) -> Json:
        said = [each for each in self._messages.values() if each.role == "user" and each.text]
        return {
            **self._heading,
            "object": "call",
            "duration_ms": duration_ms,
            "status": status,
            "incomplete_reason": reason,
            "transport": self._transport,
            "model": self._settings.get("model"),
            "agent": self._agent,
            "preview": said[0].text.strip()[:_PREVIEW_CHARS] if said else "",
            "turn_count": len(said),
            "tool_count": len(self._tools),
            "interruption_count": sum(each["interrupted"] for each in self._overlaps.all),
            "error_count": len(self._errors),
            "slowest_wait_ms": max((each["total_ms"] for each in self._waits.ended), default=None),
            "ended": self.ended,
        }

    def stored_summary(self, duration_ms: int, status: str, reason: str | None) -> Json:
        """With the words that a search looks through."""
        said = (each.text for each in self._messages.values() if each.role != "system")
        tools = (tool["name"] for tool in self._tools.values() if not tool["private"])
        answered = (note for note in self._notes if note["type"] == "call_answered")
        names = (note[name] or "" for note in answered for name in ("call_id", "caller", "called"))
        words = "\n".join((*said, *tools, *names))
        return self.summary(duration_ms, status, reason) | {"words": words}

    def details(self) -> Json:
        shown = (each for each in self._messages.values() if each.text or not _is_blank(each))
        return {
            "settings": self._first_settings or self._settings,
            "messages": sorted((each.render() for each in shown), key=itemgetter("start_ms")),
            "waits": self._waits.ended,
            "tools": list(self._tools.values()),
            "overlaps": self._overlaps.all,
            "errors": self._errors,
            "masked": _merged(self._masked),
            "notes": self._notes,
        }

    def _on_record_started(self, line: Json) -> None:
        self._heading = {name: line[name] for name in _HEADING}
        self._takes_own_turns = line["takes_own_turns"]
        self._on_session_updated(line)

    def _on_record_stopped(self, line: Json) -> None:
        self.stop_reason = line["reason"]

    def _on_session_updated(self, line: Json) -> None:
        self._settings, self._agent = line["settings"], line["agent"]

    def _on_transport_joined(self, line: Json) -> None:
        self._transport = self._transport or line["transport"]

    def _on_session_ended(self, line: Json) -> None:
        self.ended = {"cause": line["cause"], "reason": line["reason"], "at_ms": line["at_ms"]}
        if line["cause"] == "failure" and not self._errors:
            self._add_error(line, {"code": "session_failed", "message": line["reason"]})

    def _on_audio_masked(self, line: Json) -> None:
        self._masked.append({name: line[name] for name in ("channel", "start_ms", "end_ms")})

    def _on_failed(self, line: Json) -> None:
        self._add_error(line, line)

    _on_event_refused = _on_failed

    def _add_error(self, line: Json, error: Json) -> None:
        # Work that was under way when a call ended has not gone wrong.
        if error["code"] != "session_closed":
            found = {"at_ms": line["at_ms"], "code": error["code"], "message": error["message"]}
            self._errors.append(found)

    def _turn(self, line: Json) -> CallerTurn:
        turn = self._messages.get(line["item_id"])
        if not isinstance(turn, CallerTurn):
            start_ms = line["start_ms" if "start_ms" in line else "at_ms"]
            turn = CallerTurn(line["item_id"], "user", start_ms, status="in_progress")
            self._messages[turn.id] = turn
            self._first_settings = self._first_settings or self._settings
        return turn

    def _on_overlap_started(self, line: Json) -> None:
        reply = self._last_sounding
        self._overlaps.begin(line, reply.response_id if reply else None)

    def _on_overlap_dismissed(self, line: Json) -> None:
        self._overlaps.dismiss(line)
        if line.get("item_id"):
            self._turn(line)

    def _on_speech_started(self, line: Json) -> None:
        if line["item_id"] in self._messages:
            return  # An assent that was held.
        self._turn(line)
        reply = self._last_sounding
        playing_id = reply.response_id if reply and reply.end_ms > line["at_ms"] else None
        detection = self._settings["audio"]["input"]["turn_detection"] or {}
        may_interrupt = detection.get("interrupt_response", True)
        self._overlaps.take_for_turn(line, playing_id, may_interrupt=may_interrupt)

    def _on_cleared(self, line: Json) -> None:
        self._overlaps.end_turn()
        self._notes.append({"type": "cleared", "at_ms": line["at_ms"]})

    def _on_caller_turn(self, line: Json) -> None:
        turn = self._turn(line)
        turn.start_ms, turn.end_ms = line["start_ms"], line["end_ms"]
        turn.speech_end_ms, turn.committed_ms = line["speech_end_ms"], line["at_ms"]
        turn.committed_by = line["committed_by"]
        self._waits.on_turn(line)
        if not line["was_held"]:
            self._overlaps.end_turn()

    def _on_transcript_delta(self, line: Json) -> None:
        turn = self._turn(line)
        turn.text += line["text"]
        if turn.committed_ms is None:
            turn.end_ms = line["at_ms"]

    def _on_transcript_completed(self, line: Json) -> None:
        turn = self._turn(line)
        turn.status, turn.word_times_ms = "completed", line["word_times_ms"]
        self._waits.on_transcript(line, ends_wait=self._settings["type"] == "transcription")

    def _on_transcript_failed(self, line: Json) -> None:
        self._turn(line).status = "failed"
        self._waits.on_transcript(line, ends_wait=False)
        self._add_error(line, line["failure"])

    def _on_item_added(self, line: Json) -> None:
        item = line["item"]
        if item["type"] == "result_item":
            called = (t for t in reversed(self._tools.values()) if t["call_id"] == item["call_id"])
            if (tool := next(called, None)) and tool["server"] is None:
                tool.update(output=item["output"], end_ms=line["at_ms"])
        elif item["type"] == "message_snapshot" and item["status"] != "in_progress":
            texts = (part["text"] for part in item["parts"] if part["kind"] != "input_image")
            if text := "\n".join(filter(None, texts)):
                self._messages[item["id"]] = Message(item["id"], item["role"], line["at_ms"], text)
                self._first_settings = self._first_settings or self._settings
                self._waits.forget_turn()

    def _on_model_asked(self, line: Json) -> None:
        if line["recites"]:
            self._recited.add(line["response_id"])
        else:
            self._waits.on_asked(line["response_id"], line)

    def _on_model_answered(self, line: Json) -> None:
        self._waits.on_answered(line)

    def _on_model_listened(self, line: Json) -> None:
        self._waits.forget_turn()

    def _on_response_created(self, line: Json) -> None:
        response = line["response"]
        settings = self._settings | response["options"]["settings"]
        if "audio" in settings["output_modalities"]:
            self._spoken.add(response["id"])
        if self._takes_own_turns:
            self._waits.on_asked(response["id"], line)  # It may speak unasked.

    def _on_part_added(self, line: Json) -> None:
        response_id, item = line["output"]["response_id"], line["output"]["item"]
        reply = Reply(item["id"], "assistant", line["at_ms"], "", "in_progress", response_id)
        reply.is_recited = response_id in self._recited
        self._messages[reply.id] = self._replies[response_id] = reply

    def _on_text_delta(self, line: Json) -> None:
        reply = self._messages.get(line["item_id"])
        if isinstance(reply, Reply):
            reply.add_text(line["text"])
            if reply.response_id not in self._spoken:
                self._waits.on_output(reply.response_id, line, is_spoken=False)

    def _on_audio_delta(self, line: Json) -> None:
        reply = self._last_sounding = self._replies[line["response_id"]]
        reply.sent_ms = line["sent_ms"]
        self._waits.on_output(reply.response_id, line, is_spoken=True)

    def _on_reply_playing(self, line: Json) -> None:
        self._replies[line["response_id"]].stretches.append((line["from_ms"], line["start_ms"]))

    def _on_reply_heard(self, line: Json) -> None:
        reply = self._replies[line["response_id"]]
        reply.heard_ms, reply.heard_words = line["heard_ms"], len(words_of(line["text"]))
        if line["is_cut"] and (line["heard_ms"] < reply.sent_ms or reply.status == "cancelled"):
            reply.is_cut = True
            self._overlaps.on_cut(reply.response_id)

    def _on_reply_left_unplayed(self, line: Json) -> None:
        reply = self._replies[line["response_id"]]
        reply.heard_ms, reply.heard_words, reply.is_cut = line["played_ms"], None, True

    def _on_response_done(self, line: Json) -> None:
        response = line["response"]
        if reply := self._replies.get(response["id"]):
            reply.status = response["status"]
        if response["failure"]:
            self._add_error(line, response["failure"])

    def _on_output_done(self, line: Json) -> None:
        """Of a function call, or of a tool that the server runs."""
        item, response_id = line["output"]["item"], line["output"]["response_id"]
        if "arguments" not in item:
            return
        self._waits.on_output(response_id, line, is_spoken=False)
        self._tools.setdefault(item["id"], {"start_ms": line["at_ms"], "end_ms": None}).update(
            call_id=item["call_id"],
            response_id=response_id,
            name=item["name"],
            arguments=item["arguments"],
            output=item.get("output"),
            error=(item.get("error") or {}).get("message"),
            server=item.get("server_label"),
            private=item.get("is_private", False),
        )

    _on_tool_call_started = _on_output_done

    def _on_tool_listing_ended(self, line: Json) -> None:
        item = line["item"]
        names = [tool["name"] for tool in item["tools"]]
        listed = {"server": item["server_label"], "tools": names, "error": item["error"]}
        self._notes.append({"type": "tools_listed", "at_ms": line["at_ms"], **listed})
        if item["error"]:
            message = "An MCP server's tools could not be listed."
            self._add_error(line, {"code": "tool_listing_failed", "message": message})

    def _on_tool_call_ended(self, line: Json) -> None:
        self._on_output_done(line)
        item = line["output"]["item"]
        self._tools[item["id"]]["end_ms"] = line["at_ms"]
        self._add_tool_error(line, item.get("error"))

    def _on_tool_returned(self, line: Json) -> None:
        """After the end of the call."""
        tool, outcome = self._tools[line["item_id"]], line["outcome"]
        if isinstance(outcome, str):
            tool.update(end_ms=line["at_ms"], output=outcome, error=None)
        else:
            tool.update(end_ms=line["at_ms"], error=outcome["message"])
            self._add_tool_error(line, outcome)

    def _add_tool_error(self, line: Json, error: Json | None) -> None:
        if error and error["type"] != "withdrawn":
            message = "A tool that the server runs has failed."
            self._add_error(line, {"code": "tool_failed", "message": message})


def _is_blank(message: Message) -> bool:
    """The turn that stands for an idle timeout."""
    return isinstance(message, CallerTurn) and message.end_ms <= message.start_ms


def _merged(spans: list[Json]) -> list[Json]:
    merged: list[Json] = []
    for span in sorted(spans, key=itemgetter("channel", "start_ms")):
        last = merged[-1] if merged else None
        if last and last["channel"] == span["channel"] and span["start_ms"] <= last["end_ms"]:
            last["end_ms"] = max(last["end_ms"], span["end_ms"])
        else:
            merged.append(dict(span))
    return merged
