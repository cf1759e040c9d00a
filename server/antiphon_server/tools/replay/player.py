"""Plays one scenario, step by step, in a session of its own."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

import numpy as np

from antiphon_engine.audio.pcm import Pcm, encode, resample
from antiphon_server.client import ClientError, Event, Session
from antiphon_server.client_socket.endpoint import Endpoint
from antiphon_server.client_socket.errors import error_in
from antiphon_server.client_socket.resuming import ResumingSocket, apply_settings, open_socket
from antiphon_server.tools import event_names as names
from antiphon_server.tools.replay import steps
from antiphon_server.tools.replay.record import COMMIT, Failure, Format, Record, RecordedReply
from antiphon_server.tools.replay.steps import RATE_HZ, Action, Expectation, Scenario
from antiphon_server.tools.replay.wording import Wording

_RESUME_TIMEOUT_S = 30
_RESAMPLING_SLACK_MS = 2
# After one of these is sent, a turn's length is no longer the sum of its steps.
_CHANGES_TURNS = ("input_audio_buffer.", "session.update", "conversation.item.create")


@dataclass(slots=True)
class Outcome:
    scenario: Scenario
    record: Record
    duration_s: float = 0
    line: int = 0
    """Of the step that was under way."""
    failure: str | None = None
    timed_out: bool = False


async def play(scenario: Scenario, endpoint: Endpoint, *, realtime: bool) -> Outcome:
    """Raises `ClientError` only if the server cannot be reached at all."""
    outcome = Outcome(scenario, Record(), line=scenario.settings_line)
    transcription = scenario.settings.get("type") == "transcription"
    async with open_socket(
        endpoint, transcription=transcription, resume_timeout_s=_RESUME_TIMEOUT_S
    ) as channel:
        differs = any(step.on_simulator is not step.on_model for step in scenario.steps)
        simulated = differs and (await endpoint.first_model()).get("simulated") is True
        try:
            settings = await apply_settings(channel, scenario.settings)
            await _Player(channel, settings, outcome, realtime).run(simulated)
        except (Failure, ClientError) as failure:
            outcome.failure = str(failure)
        outcome.duration_s = outcome.record.elapsed_s
    return outcome


class _Player:
    def __init__(
        self, channel: ResumingSocket, settings: Event, outcome: Outcome, realtime: bool
    ) -> None:
        self._channel = channel
        self._session = Session(channel, settings)
        self._outcome = outcome
        self._record = outcome.record
        self._record.input_format = Format.of(settings["audio"]["input"])
        self._realtime = realtime
        self._script = outcome.scenario.steps
        self._news = asyncio.Event()
        self._fault: Failure | ClientError | None = None
        self._awaited = "the server to take the audio"
        self._taken: Counter[str] = Counter()
        """How many of each kind of thing earlier expectations have used."""
        self._reply: RecordedReply | None = None
        self._reply_is_checked = True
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
            await self._within_time(None)
        finally:
            listening.cancel()
            await asyncio.wait([listening])

    async def _within_time(self, step: Action | Expectation | None) -> None:
        timeout_s = self._outcome.scenario.timeout_s
        try:
            async with asyncio.timeout(timeout_s + _own_duration_s(step)) as self._deadline:
                if step is None:
                    await self._ask({"type": "session.heartbeat"}, "session.heartbeat_ack")
                elif isinstance(step, Action):
                    await self._act(step)
                else:
                    await self._expect(step)
        except TimeoutError:
            self._outcome.timed_out = True
            raise Failure(f"Waited {timeout_s:g} s for {self._awaited}.") from None

    async def _listen(self) -> None:
        expected = (s.on_model for s in self._script if isinstance(s.on_model, steps.ExpectEvent))
        allowed_errors = sum(step.pattern["type"] == "error" for step in expected)
        try:
            async for event in self._session:
                self._record.note_received(event)
                if len(self._record.received("error")) > allowed_errors:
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

    async def _send(self, event: Event) -> None:
        self._record.note_sent(event)
        await self._session.send(event)

    async def _ask(self, event: Event, answer_type: str) -> Event:
        answers = self._record.received(answer_type)
        before = len(answers)
        await self._send(event)
        await self._until(answer_type, lambda: len(answers) > before)
        return answers[before]

    async def _act(self, step: Action) -> None:
        self._awaited = "the server to take what was sent"
        match step:
            case steps.Say(samples):
                await self._speak(samples)
            case steps.PauseStep(duration_s):
                await self._speak(np.zeros(round(duration_s * RATE_HZ), np.int16))
            case steps.Wait(duration_s):
                await asyncio.sleep(duration_s)
            case steps.Send(event):
                self._count_turn(event)
                await self._send(event)
            case steps.Play(until_ms):
                await self._play(until_ms)
            case steps.Disconnect(duration_s):
                resumes = self._record.received("session.resumed")
                before = len(resumes)
                self._record.note_sent({"type": "(connection dropped)"})
                await asyncio.sleep(0)  # Lets queued audio leave, so that some is in flight.
                self._channel.drop(duration_s)
                await self._until("the session to resume", lambda: len(resumes) > before)
            case _:
                assert_never(step)

    async def _speak(self, samples: Pcm) -> None:
        encoding, rate_hz = self._record.input_format
        audio = await asyncio.to_thread(
            lambda: encode(resample(samples, RATE_HZ, rate_hz), encoding)
        )
        self._record.note_audio(audio)
        self._turn_bytes += len(audio)
        await self._session.stream(audio, realtime=self._realtime)

    def _count_turn(self, event: Event) -> None:
        if event["type"] == COMMIT:
            if self._turn_bytes:
                self._turn_lengths_ms.append(
                    self._record.input_format.duration_ms(self._turn_bytes)
                )
            self._turn_bytes = 0
        elif event["type"].startswith(_CHANGES_TURNS):
            self._counts_audio = False

    async def _play(self, until_ms: int | None) -> None:
        reply = self._reply
        assert reply
        await self._until(
            "the reply's audio",
            lambda: reply.done or (until_ms is not None and reply.audio_ms >= until_ms),
        )
        played_ms = reply.audio_ms if until_ms is None else min(until_ms, reply.audio_ms)
        if self._realtime and played_ms > reply.played_ms:
            playing_s = (played_ms - reply.played_ms) / 1000
            self._deadline.reschedule((self._deadline.when() or 0) + playing_s)
            await asyncio.sleep(playing_s)
        reply.played_ms = max(reply.played_ms, played_ms)
        ack = {"type": "playback.ack", "response_id": reply.response["id"], "played_ms": played_ms}
        noted_ms = (await self._ask(ack, "playback.acknowledged"))["played_ms"]
        if noted_ms != reply.played_ms:
            raise Failure(f"{reply.played_ms} ms was played, and the server noted {noted_ms} ms.")

    async def _expect(self, step: Expectation) -> None:
        match step:
            case steps.ExpectTranscript(wording):
                _check_wording(wording, await self._next_transcript())
            case steps.ExpectSpeaking():
                reply = await self._next_reply()
                await self._until("the reply's first audio", lambda: reply.audio or reply.done)
                if not reply.audio:
                    raise Failure(f"The reply has no audio. It is {_status_of(reply)}")
            case steps.ExpectReply():
                await self._check_reply(step)
            case steps.ExpectListening():
                await self._check_listening()
            case steps.ExpectHeard(wording):
                _check_wording(wording, await self._heard_text())
            case steps.ExpectEvent(pattern):
                await self._until(f"an event like {pattern}", lambda: self._take_event(pattern))
            case _:
                assert_never(step)

    async def _next_transcript(self) -> str:
        ends, index = self._record.turn_ends, self._taken["turns"]
        await self._until("a transcript", lambda: len(ends) > index)
        self._taken["turns"] += 1
        if ends[index]["type"] == names.TRANSCRIPT_FAILED:
            raise Failure(f"The turn failed: {_explain(ends[index])}")
        if self._counts_audio and index < len(self._turn_lengths_ms):
            sent_ms, held_ms = self._turn_lengths_ms[index], ends[index]["usage"]["seconds"] * 1000
            if abs(sent_ms - held_ms) > _RESAMPLING_SLACK_MS:
                raise Failure(f"{sent_ms:.0f} ms was said, and the turn holds {held_ms:.0f} ms.")
        return str(ends[index]["transcript"])

    async def _next_reply(self) -> RecordedReply:
        replies, index = self._record.replies, self._taken["replies"]
        await self._until("a reply", lambda: len(replies) > index)
        self._taken["replies"] += 1
        self._reply, self._reply_is_checked = replies[index], False
        return replies[index]

    async def _check_reply(self, step: steps.ExpectReply) -> None:
        reply = (not self._reply_is_checked and self._reply) or await self._next_reply()
        await self._until("the reply's end", lambda: reply.done)
        self._reply_is_checked = True
        if reply.response["status"] != step.status:
            raise Failure(f"Expected the reply to be {step.status}, and it is {_status_of(reply)}")
        if step.output_tokens not in (None, reply.output_tokens):
            raise Failure(f"Expected {step.output_tokens} tokens, and got {reply.output_tokens}.")
        _check_wording(step.wording, reply.text)

    async def _check_listening(self) -> None:
        listens, replies = self._record.received("response.listen"), self._record.replies
        await self._until(
            "the model to choose to listen",
            lambda: len(listens) > self._taken["listens"] or len(replies) > self._taken["replies"],
        )
        if len(listens) == self._taken["listens"]:
            raise Failure("Expected the model to listen, and it began a reply.")
        self._taken["listens"] += 1

    async def _heard_text(self) -> str:
        if not (self._reply and self._reply.item_id):
            return ""
        request = {"type": "conversation.item.retrieve", "item_id": self._reply.item_id}
        item = (await self._ask(request, "conversation.item.retrieved"))["item"]
        return "".join(part.get("transcript") or part.get("text") or "" for part in item["content"])

    def _take_event(self, pattern: Event) -> bool:
        entries = self._record.entries
        while self._taken["events"] < len(entries):
            _, sender, event = entries[self._taken["events"]]
            self._taken["events"] += 1
            if sender == "server" and _fits(event, pattern):
                return True
        return False


def _own_duration_s(step: Action | Expectation | None) -> float:
    if isinstance(step, steps.Say):
        return len(step.samples) / RATE_HZ
    return (
        step.duration_s if isinstance(step, steps.PauseStep | steps.Wait | steps.Disconnect) else 0
    )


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


def _status_of(reply: RecordedReply) -> str:
    if reply.response["status"] == "failed":
        return f"failed: {_explain(reply.response['status_details'])}"
    return f"{reply.response['status']}."
