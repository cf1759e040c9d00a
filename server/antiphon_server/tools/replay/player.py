"""Plays one scenario, step by step, in a session of its own."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from antiphon_engine.audio.pcm import Pcm, encode, resample
from antiphon_server.client import ClientError, Event, Session
from antiphon_server.client_socket.endpoint import Endpoint
from antiphon_server.client_socket.errors import error_in
from antiphon_server.client_socket.resuming import ResumingSocket, apply_settings, open_socket
from antiphon_server.session.settings import AudioFormat
from antiphon_server.tools import event_names as names
from antiphon_server.tools.replay.run_log import (
    COMMIT,
    Failure,
    LoggedCall,
    LoggedReply,
    RunLog,
)
from antiphon_server.tools.replay.wording import Wording

RATE_HZ = 24_000
_RESUME_TIMEOUT_S = 30
_RESAMPLING_SLACK_MS = 2
# After one of these is sent, a turn's length is no longer the sum of its steps.
_CHANGES_TURNS = ("input_audio_buffer.", "session.update", "conversation.item.create")

Action: TypeAlias = partial[Coroutine[Any, Any, None]]
"""A method of `ScenarioPlayer`, with the arguments that the file gave."""


@dataclass(frozen=True, slots=True)
class ScenarioStep:
    line: int
    name: str
    on_model: Action
    on_simulator: Action


@dataclass(frozen=True, slots=True)
class Scenario:
    path: Path
    steps: list[ScenarioStep]
    timeout_s: float
    settings: Event = field(default_factory=dict)
    settings_line: int = 0
    ignores_other_replies: bool = False


@dataclass(slots=True)
class Outcome:
    scenario: Scenario
    log: RunLog
    duration_s: float = 0
    line: int = 0
    """Of the step that was under way."""
    failure: str | None = None
    timed_out: bool = False
    session_id: str = ""


async def play(scenario: Scenario, endpoint: Endpoint, *, realtime: bool) -> Outcome:
    """Raises `ClientError` only if the server cannot be reached at all."""
    outcome = Outcome(scenario, RunLog(), line=scenario.settings_line)
    transcription = scenario.settings.get("type") == "transcription"
    async with open_socket(
        endpoint, transcription=transcription, resume_timeout_s=_RESUME_TIMEOUT_S
    ) as socket:
        outcome.session_id = socket.created["session"]["id"]
        differs = any(step.on_simulator is not step.on_model for step in scenario.steps)
        simulated = differs and (await endpoint.first_model()).get("simulated") is True
        try:
            settings = await apply_settings(socket, scenario.settings)
            await ScenarioPlayer(socket, settings, outcome, realtime).run(simulated)
        except (Failure, ClientError) as failure:
            outcome.failure = str(failure)
        outcome.duration_s = outcome.log.elapsed_s
    return outcome


class ScenarioPlayer:
    def __init__(
        self, socket: ResumingSocket, settings: Event, outcome: Outcome, realtime: bool
    ) -> None:
        self._socket = socket
        self._session = Session(socket, settings)
        self._outcome = outcome
        self._log = outcome.log
        self._log.input_format = AudioFormat(**settings["audio"]["input"]["format"])
        self._realtime = realtime
        self._script = outcome.scenario.steps
        self._news = asyncio.Event()
        self._fault: Failure | ClientError | None = None
        self._taken: Counter[str] = Counter()
        """How many of each kind of thing earlier expectations have used."""
        self._reply: LoggedReply | None = None
        self._reply_is_checked = True
        self._ignores_other_replies = outcome.scenario.ignores_other_replies
        self._unanswered: list[LoggedCall] = []
        self._counts_audio = settings["audio"]["input"]["turn_detection"] is None
        self._turn_bytes = 0
        self._turn_lengths_ms: list[float] = []

    async def run(self, simulated: bool) -> None:
        listening = asyncio.create_task(self._listen())
        try:
            for step in self._script:
                self._outcome.line = step.line
                await self._within_time(step.on_simulator if simulated else step.on_model)
            # Once this is answered, any error that the last steps caused has come.
            if self._script[-1].name != "expect_end":
                await self._within_time(ScenarioPlayer._catch_up)
        finally:
            listening.cancel()
            await asyncio.wait([listening])

    async def _within_time(self, action: Callable[["ScenarioPlayer"], Awaitable[None]]) -> None:
        timeout_s = self._outcome.scenario.timeout_s
        self._awaited = "the server to take what was sent"
        try:
            async with asyncio.timeout(timeout_s) as self._deadline:
                await action(self)
        except TimeoutError:
            self._outcome.timed_out = True
            raise Failure(f"Waited {timeout_s:g} s for {self._awaited}.") from None

    def _allow(self, duration_s: float) -> None:
        """The time that a step itself takes does not count against the timeout."""
        self._deadline.reschedule((self._deadline.when() or 0) + duration_s)

    async def _listen(self) -> None:
        expected = (step.on_model for step in self._script if step.name == "expect_event")
        allowed_errors = sum(action.keywords["pattern"]["type"] == "error" for action in expected)
        try:
            async for event in self._session:
                self._log.note_received(event)
                if len(self._log.received("error")) > allowed_errors:
                    raise Failure(f"The server sent an error: {_explain(event)}")
                self._news.set()
        except (Failure, ClientError) as fault:
            self._fault = fault
            self._news.set()

    async def _until(self, awaited: str, ready: Callable[[], object]) -> None:
        self._awaited = awaited
        while not self._fault and not ready():
            self._news.clear()
            await self._news.wait()
        if self._fault:
            raise self._fault

    async def _ask(self, event: Event, answer_type: str) -> Event:
        answers = self._log.received(answer_type)
        before = len(answers)
        await self.send(event)
        await self._until(answer_type, lambda: len(answers) > before)
        return answers[before]

    async def _catch_up(self) -> None:
        await self._ask({"type": "session.heartbeat"}, "session.heartbeat_ack")

    async def wait(self, duration_s: float) -> None:
        self._allow(duration_s)
        await asyncio.sleep(duration_s)

    async def disconnect(self, duration_s: float) -> None:
        self._allow(duration_s)
        resumes = self._log.received("session.resumed")
        before = len(resumes)
        self._log.note_sent({"type": "(connection dropped)"})
        await asyncio.sleep(0)  # Lets queued audio leave, so that some is in flight.
        self._socket.drop(duration_s)
        await self._until("the session to resume", lambda: len(resumes) > before)

    async def pause(self, duration_s: float) -> None:
        await self.say(np.zeros(round(duration_s * RATE_HZ), np.int16))

    async def say(self, samples: Pcm) -> None:
        self._allow(len(samples) / RATE_HZ)
        wanted = self._log.input_format
        audio = await asyncio.to_thread(
            lambda: encode(resample(samples, RATE_HZ, wanted.rate_hz), wanted.type)
        )
        self._log.note_audio(audio)
        self._turn_bytes += len(audio)
        await self._session.stream(audio, realtime=self._realtime)

    async def send(self, event: Event) -> None:
        if event["type"] == COMMIT:
            if self._turn_bytes:
                self._turn_lengths_ms.append(self._log.input_format.duration_ms(self._turn_bytes))
            self._turn_bytes = 0
        elif event["type"].startswith(_CHANGES_TURNS):
            self._counts_audio = False
        self._log.note_sent(event)
        await self._session.send(event)

    async def play(self, until_ms: int | None, sends_silence: bool = False) -> None:
        """None plays the whole reply."""
        reply = self._reply
        assert reply
        await self._until(
            "the reply's audio",
            lambda: reply.done or (until_ms is not None and reply.audio_ms >= until_ms),
        )
        played_ms = reply.audio_ms if until_ms is None else min(until_ms, reply.audio_ms)
        if self._ignores_other_replies and not reply.audio:
            return
        if sends_silence and played_ms > reply.played_ms:
            await self.pause((played_ms - reply.played_ms) / 1000)
        elif self._realtime and played_ms > reply.played_ms:
            await self.wait((played_ms - reply.played_ms) / 1000)
        reply.played_ms = max(reply.played_ms, played_ms)
        ack = {"type": "playback.ack", "response_id": reply.response["id"], "played_ms": played_ms}
        noted_ms = (await self._ask(ack, "playback.acknowledged"))["played_ms"]
        if noted_ms != reply.played_ms:
            raise Failure(f"{reply.played_ms} ms was played, and the server noted {noted_ms} ms.")

    async def expect_transcript(self, wording: Wording) -> None:
        ends, index = self._log.turn_ends, self._taken["turns"]
        await self._until("a transcript", lambda: len(ends) > index)
        self._taken["turns"] += 1
        if self._ignores_other_replies:
            self._pass_over(self._log.replies_before_turn_end[index])
        if ends[index]["type"] == names.TRANSCRIPT_FAILED:
            raise Failure(f"The turn failed: {_explain(ends[index])}")
        if self._counts_audio and index < len(self._turn_lengths_ms):
            sent_ms, held_ms = self._turn_lengths_ms[index], ends[index]["usage"]["seconds"] * 1000
            if abs(sent_ms - held_ms) > _RESAMPLING_SLACK_MS:
                raise Failure(f"{sent_ms:.0f} ms was said, and the turn holds {held_ms:.0f} ms.")
        _check_wording(wording, ends[index]["transcript"])

    def _pass_over(self, reply_count: int) -> None:
        self._taken["replies"] = max(self._taken["replies"], reply_count)
        self._reply_is_checked = True

    async def _next_reply(self) -> LoggedReply:
        replies, index = self._log.replies, self._taken["replies"]
        await self._until("a reply", lambda: len(replies) > index)
        self._taken["replies"] += 1
        self._reply, self._reply_is_checked = replies[index], False
        return replies[index]

    async def expect_speaking(self) -> None:
        while not (reply := await self._next_reply()).audio:
            await self._until("the reply's first audio", lambda: reply.audio or reply.done)
            if reply.audio:
                return
            if not self._ignores_other_replies or reply.response["status"] == "failed":
                raise Failure(f"The reply has no audio. It is {_status_of(reply)}")

    async def expect_reply(self, wording: Wording, status: str, output_tokens: int | None) -> None:
        reply = (not self._reply_is_checked and self._reply) or await self._next_reply()
        await self._until("the reply's end", lambda: reply.done)
        self._reply_is_checked = True
        if reply.response["status"] != status:
            raise Failure(f"Expected the reply to be {status}, and it is {_status_of(reply)}")
        if output_tokens not in (None, reply.output_tokens):
            raise Failure(f"Expected {output_tokens} tokens, and got {reply.output_tokens}.")
        _check_wording(wording, reply.text)

    async def expect_tool_call(self, name: str, arguments: Event) -> None:
        """Takes the call by its name, since a model may make several in any order."""

        def named() -> list[LoggedCall]:
            return [c for c in self._log.calls if c.item["name"] == name and not c.is_taken]

        await self._until(f"a call of the tool {name}", named)
        call = next((call for call in named() if _fits(call.arguments, arguments)), None)
        if call is None:
            got = named()[0].arguments
            raise Failure(f"Expected {name} to be called with {arguments}, and got {got!r}.")
        call.is_taken = True
        if call.item["type"] == "function_call":
            self._unanswered.append(call)
        self._pass_over(self._log.replies.index(call.reply) + 1)
        self._reply = call.reply

    async def answer_tool_call(self, name: str | None, output: str) -> None:
        call = next((c for c in self._unanswered if name in (None, c.item["name"])), None)
        if call is None:
            raise Failure(f"No expected call{f' of {name}' if name else ''} awaits an answer.")
        self._unanswered.remove(call)
        item = {"type": "function_call_output", "call_id": call.item["call_id"], "output": output}
        await self.send({"type": "conversation.item.create", "item": item})

    async def expect_listening(self) -> None:
        listens, replies = self._log.received("response.listen"), self._log.replies
        await self._until(
            "the model to choose to listen",
            lambda: len(listens) > self._taken["listens"] or len(replies) > self._taken["replies"],
        )
        if len(listens) == self._taken["listens"]:
            raise Failure("Expected the model to listen, and it began a reply.")
        self._taken["listens"] += 1

    async def expect_end(self) -> None:
        try:
            await self._until("the server to end the session", lambda: False)
        except ClientError as error:
            if error.code != "session_closed":
                raise

    async def expect_heard(self, wording: Wording) -> None:
        _check_wording(wording, await self._heard_text())

    async def _heard_text(self) -> str:
        if not (self._reply and self._reply.item_id):
            return ""
        request = {"type": "conversation.item.retrieve", "item_id": self._reply.item_id}
        item = (await self._ask(request, "conversation.item.retrieved"))["item"]
        return "".join(part.get("transcript") or part.get("text") or "" for part in item["content"])

    async def expect_event(self, pattern: Event) -> None:
        await self._until(f"an event like {pattern}", lambda: self._take_event(pattern))

    def _take_event(self, pattern: Event) -> bool:
        entries = self._log.entries
        while self._taken["events"] < len(entries):
            _, sender, event = entries[self._taken["events"]]
            self._taken["events"] += 1
            if sender == "server" and _fits(event, pattern):
                return True
        return False


def _check_wording(wording: Wording, actual: str) -> None:
    if expected := wording.unmet_by(actual):
        raise Failure(f"Expected {expected}, and got {actual!r}.")


def _fits(actual: object, pattern: object) -> bool:
    if isinstance(pattern, dict) and isinstance(actual, dict):
        return all(key in actual and _fits(actual[key], part) for key, part in pattern.items())
    if isinstance(pattern, list) and isinstance(actual, list):
        return len(actual) == len(pattern) and all(map(_fits, actual, pattern))
    return actual == pattern


def _explain(holder: Event) -> str:
    error = error_in(holder)
    return f"{error.message} ({error.code})"


def _status_of(reply: LoggedReply) -> str:
    if reply.response["status"] == "failed":
        return f"failed: {_explain(reply.response['status_details'])}"
    return f"{reply.response['status']}."
