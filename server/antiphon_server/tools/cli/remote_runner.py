"""Lets a `Recording` be played to a server through a socket."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Self

from antiphon_engine.contract.details import Gap, TranscriptDetails, Word
from antiphon_engine.contract.engine import Failed
from antiphon_server.client import ClientError, Event, Session
from antiphon_server.runtime.racing import race
from antiphon_server.runtime.transport import Transport
from antiphon_server.session import events
from antiphon_server.session.commands import AppendAudio, CommitAudio


class RemoteRunner:
    """Reaches a session through a socket, which has no limit on length and survives a drop."""

    def __init__(self, session: Session) -> None:
        self.shutting_down = False
        self._session = session
        self._caught_up = asyncio.Event()
        self._commits = 0

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Gives the session's events to the transport, which must be attached before any await."""
        task = asyncio.create_task(self._run())
        try:
            yield self
        finally:
            task.cancel()
            await asyncio.wait([task])

    def attach(self, transport: Transport) -> None:
        self._transport = transport

    def end(self, ending: events.SessionEnded) -> None:
        """Does nothing. Closing the socket does that."""

    async def submit(self, command: AppendAudio | CommitAudio) -> None:
        # `_read` meets the same error, after the events that came before it.
        with contextlib.suppress(ClientError):
            if isinstance(command, AppendAudio):
                return await self._session.stream(command.data)
            await self.catch_up()
            # With something to commit, the only server that starts no turn is one shutting down.
            # But a first commit, soon after a detected turn, is taken to mean that turn.
            self.shutting_down = not (await self._commit() or await self._commit())
            return None
        return await asyncio.Future()

    async def _run(self) -> None:
        await race(self._transport.run(), self._read())

    async def _read(self) -> None:
        try:
            async for event in self._session:
                if event["type"] == "session.heartbeat_ack":
                    self._caught_up.set()
                elif typed := _typed(event):
                    self._commits += isinstance(typed, events.Committed)
                    self._transport.on_event(typed)
        except ClientError as error:
            self._transport.on_event(Failed(error.code, error.message))
        except (KeyError, TypeError) as error:
            message = f"The server sent an event that cannot be read ({error!r})."
            self._transport.on_event(Failed("invalid_event", message))

    async def _commit(self) -> bool:
        """Commit the audio so far, and say whether that made a turn."""
        commits = self._commits
        await self._session.stream(bytes(2))
        await self._session.commit()
        await self.catch_up()
        return self._commits > commits

    async def catch_up(self) -> None:
        """Returns once the audio so far has given its events."""
        self._caught_up.clear()
        with contextlib.suppress(ClientError):
            await self._session.send({"type": "session.heartbeat"})
        await self._caught_up.wait()


def _typed(event: Event) -> events.SessionEvent | None:
    item_id, error = event.get("item_id", ""), event.get("error", {})
    match event["type"].rpartition(".")[2]:
        case "speech_started":
            return events.SpeechStarted(item_id, event["audio_start_ms"])
        case "speech_stopped":
            return events.SpeechStopped(item_id, event["audio_end_ms"])
        case "fields_ignored":
            return events.FieldsIgnored(tuple(event["fields"].items()))
        case "committed":
            return events.Committed(item_id, None)
        case "delta":
            return events.TranscriptDelta(item_id, event["delta"])
        case "completed":
            details = _details(event)
            return events.TranscriptCompleted(item_id, event["transcript"], 0, details=details)
        case "failed":
            return events.TranscriptFailed(item_id, Failed(error["code"], error["message"]))
        case "error" if error["code"] != "input_audio_buffer_commit_empty":
            return Failed(error["code"], error["message"])
    return None


def _details(event: Event) -> TranscriptDetails:
    words = tuple(
        Word(word["word"], word["start"], word["end"], word["probability"])
        for word in event.get("words", ())
    )
    return TranscriptDetails(
        words,
        tuple(language["code"] for language in event.get("languages", ())),
        event.get("avg_logprob"),
        event.get("no_speech_prob"),
        tuple(Gap(gap["start"], gap["end"]) for gap in event.get("untranscribed", ())),
        tuple(event.get("warnings", ())),
    )
