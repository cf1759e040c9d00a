"""Writes a call's moments as a scenario's steps."""

from typing import assert_never

import orjson

from antiphon_server.records.layout import Json
from antiphon_server.records.scenario.moments import Moment
from antiphon_server.records.scenario.yaml_text import Step
from antiphon_server.setup.yaml_file import MAX_DURATION_S

# In a replay, turn detection may need a few frames more than it did in the call.
_MARGIN_MS = 300
_SHORTEST_GAP_MS = 100
_INLINE_OUTPUT_CHARS = 500
_MASK = "****"


class Script:
    """The caller's own gaps are kept. The server's are not, since a replay waits for the server."""

    def __init__(self, settings: Json, *, checks_replies: bool) -> None:
        self.steps: list[Step] = []
        self.clips: dict[str, tuple[int, int]] = {}
        """Each audio file's name, with its place in the record in ms."""
        self.texts: dict[str, str] = {}
        self._settings = settings
        self._checks_replies = checks_replies
        self._at_ms = 0
        self._clip: str | None = None
        """The turn that is being said."""
        self._playing: Json | None = None
        self._unchecked: Json | None = None
        """The current reply, until a step has waited for its end."""
        self._is_reply_due = False
        """The server has been given a turn that it answers by itself."""
        self._open_calls: list[str] = []

    def add(self, moment: Moment) -> None:
        about, at_ms = moment.about, moment.at_ms
        match moment.kind:
            case "speech_began":
                self._go_to(at_ms)
                self._clip = f"turn-{len(self.clips) + 1}.wav"
                self.clips[self._clip] = (about["start_ms"], about["end_ms"])
                self._at_ms = about["start_ms"]
                if self._playing and self._detection:
                    # Another model's reply may be longer, and be interrupted where this was not.
                    self._unchecked = None
                    self._playing = None if self._playing["cut"] else self._playing
            case "speech_ended":
                self._go_to(at_ms)
                self._clip = None
            case "turn_committed" | "assent_delivered":
                self._end_turn(about)
            case "went_idle":
                self._go_idle(at_ms)
            case "typed":
                self._go_to(at_ms)
                self._type(about)
            case "reply_requested":
                if not self._is_reply_due:
                    self._go_to(at_ms)
                    self._check_reply()
                    self._step("respond", about or None)
            case "reply_began":
                self._begin_reply(about, at_ms)
                self._unchecked = about
                if about["kind"] == "speech":
                    self._step("expect_speaking", note=about["text"])
            case "reply_ended":
                self._end_reply(about, at_ms)
            case "reply_cleared":
                self._go_to(at_ms)
                self._playing = self._unchecked = None
                self._step("send", "output_audio_buffer.clear")
            case "tool_called":
                self._begin_reply(about["reply"], at_ms)
                self._expect_call(about)
            case "tool_answered":
                self._go_to(at_ms)
                self._answer_call(about)
            case "settings_changed":
                self._go_to(at_ms)
                self._settings = about["settings"]
                self._step("send", {"type": "session.update", "session": about["update"]})
            case "agent_ended":
                self._step("expect_end")
            case unknown:
                assert_never(unknown)

    @property
    def _detection(self) -> Json | None:
        detection: Json | None = self._settings["audio"]["input"]["turn_detection"]
        return detection

    @property
    def _answers_turns(self) -> bool:
        is_conversation = self._settings["type"] == "realtime"
        return is_conversation and bool(self._detection and self._detection["create_response"])

    def _step(self, name: str, value: object = None, note: str = "") -> None:
        self.steps.append(Step(name, value, note))

    def _go_to(self, at_ms: int) -> None:
        """Pass the time until then as the caller did: speaking, listening or in silence."""
        from_ms, self._at_ms = self._at_ms, max(self._at_ms, at_ms)
        if at_ms <= from_ms:
            return
        if self._clip:
            start_ms, end_ms = self.clips[self._clip]
            part = {"file": self._clip, "from": _time(from_ms - start_ms)}
            if at_ms < end_ms:
                part["to"] = _time(at_ms - start_ms)
            self._step("say", self._clip if (from_ms, at_ms) == (start_ms, end_ms) else part)
        elif at_ms - from_ms < _SHORTEST_GAP_MS:
            return
        elif self._playing:
            self._listen(_time(at_ms - self._playing["start_ms"]))
        else:
            # With no turn detection, silence that is sent would join the next turn.
            self._step("pause" if self._detection else "wait", _time(at_ms - from_ms))

    def _listen(self, until: str) -> None:
        self._step("listen" if self._detection else "play", until)

    def _go_idle(self, at_ms: int) -> None:
        note = "The timeout counts from when the server thinks that the reply has played."
        self._step("send", "output_audio_buffer.clear", note)
        idle_ms = (self._detection or {}).get("idle_timeout_ms") or 0
        self._step("pause", _time(idle_ms + _MARGIN_MS))
        self._step("expect_transcript", "")
        self._at_ms, self._playing = max(self._at_ms, at_ms), None

    def _end_turn(self, turn: Json) -> None:
        self._unchecked = None
        if turn["committed_by"] == "client":
            self._step("commit")
        else:
            # A turn's audio leaves out most of a long wait for its end.
            silence_ms = max(0, turn["committed_ms"] - self._at_ms) + _MARGIN_MS
            self._step("pause", _time(silence_ms))
            self._at_ms += silence_ms
            self._is_reply_due = self._answers_turns and bool(turn["text"].strip())
        if turn["status"] == "completed":
            self._step("expect_transcript", turn["text"].strip())
        else:
            self._step("expect_transcript", note="In the call, this turn got no transcript.")

    def _type(self, message: Json) -> None:
        text = message["text"].strip()
        if message["role"] != "user":
            kind = "output_text" if message["role"] == "assistant" else "input_text"
            content = [{"type": kind, "text": text}]
            item = {"type": "message", "role": message["role"], "content": content}
            self._step("send", {"type": "conversation.item.create", "item": item})
            return
        note = (
            "This was spoken, but the record lacks its audio." if message.get("was_spoken") else ""
        )
        self._step("type", text, note)
        self._is_reply_due = message["is_answered"] and self._answers_turns
        if self._is_reply_due:
            self._check_reply()
            self._step("respond")

    def _begin_reply(self, reply: Json | None, at_ms: int) -> None:
        if self._unchecked and self._unchecked["kind"] == "text":
            self._check_reply()
        self._unchecked = None
        self._at_ms, self._is_reply_due = max(self._at_ms, at_ms), False
        self._playing = reply if reply and reply["kind"] == "speech" else None

    def _end_reply(self, reply: Json, at_ms: int) -> None:
        if self._playing and self._playing["id"] == reply["id"]:
            self._listen("all")
            self._playing, self._at_ms = None, max(self._at_ms, at_ms)
        if self._unchecked and self._unchecked["id"] == reply["id"]:
            self._check_reply()

    def _check_reply(self) -> None:
        reply, self._unchecked = self._unchecked, None
        if reply is None or reply["status"] not in ("completed", "incomplete"):
            return
        checks = {"text": reply["text"].strip()} if self._checks_replies else {}
        if reply["status"] == "incomplete":
            checks["status"] = "incomplete"
        self._step("expect_reply", checks or None, reply["text"] * (reply["kind"] == "text"))

    def _expect_call(self, tool: Json) -> None:
        try:
            arguments = orjson.loads(tool["arguments"])
        except orjson.JSONDecodeError:
            arguments = None
        given = arguments.items() if isinstance(arguments, dict) else ()
        known = {name: value for name, value in given if not _is_hidden(value)}
        call = {"name": tool["name"], "arguments": known}
        self._step("expect_tool_call", call if known else tool["name"])
        if not tool["server"]:
            self._open_calls.append(tool["name"])

    def _answer_call(self, tool: Json) -> None:
        answer = {} if self._open_calls[0] == tool["name"] else {"name": tool["name"]}
        self._open_calls.remove(tool["name"])
        self._is_reply_due = False
        if len(tool["output"]) > _INLINE_OUTPUT_CHARS:
            answer["file"] = f"output-{len(self.texts) + 1}.txt"
            self.texts[answer["file"]] = tool["output"]
        else:
            answer["output"] = tool["output"]
        self._step("answer_tool_call", answer if set(answer) != {"output"} else tool["output"])


def _time(duration_ms: int) -> str:
    return f"{min(duration_ms / 1000, MAX_DURATION_S):.3f}".rstrip("0").rstrip(".") + "s"


def _is_hidden(value: object) -> bool:
    """Whether the record holds a mask or a placeholder where the model gave a value."""
    text = orjson.dumps(value).decode()
    return _MASK in text or "[secret]" in text
