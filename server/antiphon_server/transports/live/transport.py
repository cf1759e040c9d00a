"""A session's Live end: one socket, and the tasks that read it, write it and play into it."""

import asyncio
import contextlib
import time

from antiphon_server.records import notes
from antiphon_server.runtime.service import Service
from antiphon_server.session import commands, events
from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import SessionSettings
from antiphon_server.transports.common.link import CLOSE_POLICY, CloseFrame, Link, LinkClosed
from antiphon_server.transports.common.outbox import (
    HIGH_WATER_BYTES,
    REPLY_HIGH_WATER_BYTES,
    Outbox,
)
from antiphon_server.transports.common.parsing import Json, missing, parse_object
from antiphon_server.transports.live.config import LiveConfig
from antiphon_server.transports.live.conversation import Change, LiveConversation
from antiphon_server.transports.media.player import RealtimePlayer

_CLOSE_REASONS = {"closed": "close_requested", "agent_ended": "close_requested", "idle": "expired"}
_READER_SLICE_S = 0.001
_MAX_EVENT_ID_CHARS = 512


class LiveTransport:
    def __init__(
        self, service: Service, link: Link, start: Json, defaults: SessionSettings, key_name: str
    ) -> None:
        """Opens a session for a socket's first event. Raises `Refused`."""
        if start.get("type") != "session.start":
            raise Refused("session_not_started", "The first event must be 'session.start'.", "type")
        if start.get("session") is None:
            raise missing("session")
        config = LiveConfig.parse(start["session"])
        # An engine that is still loading cannot describe itself.
        service.admission.check(key_name)
        engine = service.engine.info
        self._runner = service.open_session(config.to_settings(defaults, engine), key_name)
        self._runner.attach(self)
        self.released: asyncio.Future[CloseFrame] = asyncio.Future()
        """Says how to close the link. Cancelling it ends the session."""
        self.released.add_done_callback(lambda _: self._leave())
        self._link = link
        self._metrics = service.metrics
        self._unread_s = service.config.timeouts.unread_s
        self._outbox = Outbox(journaled=False)
        self._conversation = LiveConversation(
            self._runner.id, config, defaults, engine, self._outbox.put
        )
        self._player = RealtimePlayer(config.audio.format.rate_hz)
        self._start_answer, self._close_answer = _answering(start), _answering({})
        self._now_s = asyncio.get_running_loop().time
        self.quiet_since_s: float | None = self._now_s()
        self._is_running = False
        self._ending: events.SessionEnded | None = None
        self._follow_ups: asyncio.Queue[commands.Command] = asyncio.Queue()
        """What the session's own events call for: a few commands for each reply."""
        self._progressed = asyncio.Event()

    async def run(self) -> None:
        self._is_running = True
        try:
            await self._runner.submit(commands.AttachPlayer())
            await self._apply(self._conversation.start(), self._start_answer)
            self._conversation.note_ignored_history()
            async with asyncio.TaskGroup() as tasks:
                jobs = (self._read(), self._write(), self._follow_up(), self._watch())
                helpers = [tasks.create_task(job) for job in jobs]
                await self._play()
                for helper in helpers:
                    helper.cancel()
        finally:
            self._release()

    def on_event(self, event: events.SessionEvent) -> None:
        if isinstance(event, events.SessionEnded):
            self._ending = event
            if not self._is_running:
                self._release()
            return
        self._player.on_event(event)
        for command in self._conversation.on_event(event):
            self._follow_ups.put_nowait(command)
        self._progressed.set()

    async def wait_for_room(self, *, for_reply: bool) -> None:
        if for_reply:
            await self._player.wait_for_room()
        else:
            await self._outbox.wait_for_room(HIGH_WATER_BYTES)

    async def _play(self) -> None:
        """Send the output audio in real time, until the client knows that the session is over."""
        output = self._conversation.output
        try:
            while not self._ending:
                samples, played = await self._player.next_frame()
                output.send_frame(samples)
                if played:
                    self._runner.report(played)
                await self._wait_for_client(REPLY_HIGH_WATER_BYTES)
            if self._ending.cause != "caller_left":
                closed = {
                    "type": "session.closed",
                    "reason": _CLOSE_REASONS.get(self._ending.cause, "connection_lost"),
                    "session": self._conversation.describe(),
                    "usage": {"seconds": output.position_ms / 1000},
                }
                self._outbox.put(closed | self._close_answer)
                await self._wait_for_client(0)
        except TimeoutError:
            reason = f"The client read nothing for {self._unread_s:g} s."
            self._release(CloseFrame(CLOSE_POLICY, reason))

    async def _wait_for_client(self, unsent_bytes: int) -> None:
        if self._outbox.unsent_bytes > unsent_bytes:
            async with asyncio.timeout(self._unread_s):
                await self._outbox.wait_for_room(unsent_bytes)

    async def _write(self) -> None:
        with contextlib.suppress(LinkClosed):
            await self._outbox.write_to(self._link, [])
        self._leave()

    async def _watch(self) -> None:
        """End the session when the socket closes.

        The reader would find the close only behind all the audio that waits for the engine.
        """
        await asyncio.shield(self._link.closed)
        self._leave()

    async def _read(self) -> None:
        busy_s = 0.0
        try:
            while True:
                await self._outbox.wait_for_room(HIGH_WATER_BYTES)
                message = await self._link.receive()
                self.quiet_since_s, began_s = None, time.perf_counter()
                await self._on_message(message)
                self.quiet_since_s = self._now_s()
                # Queued messages come without a wait, so other sessions need to be given a turn.
                busy_s = busy_s + time.perf_counter() - began_s if self._link.has_waiting else 0.0
                if busy_s > _READER_SLICE_S:
                    busy_s = 0.0
                    await asyncio.sleep(0)
        except LinkClosed:
            self._leave()
        except Exception:
            self._runner.end_on_bug()

    async def _on_message(self, message: str | bytes) -> None:
        event: Json = {}
        try:
            event = await parse_object(message)
            if event.get("type") == "session.input_audio.append":
                audio = self._conversation.append(event)
                await self._runner.submit(audio, more_follows=self._link.has_waiting)
                return
            await self._runner.catch_up()
            if event.get("type") == "session.close":
                await self._close(event)
            else:
                await self._apply(self._conversation.handle(event), _answering(event))
        except Refused as refusal:
            await self._runner.catch_up()
            self._metrics.refused_events.labels(refusal.code).inc()
            self._runner.note(notes.EventRefused(refusal.code, refusal.message))
            error = {
                "type": "invalid_request_error",
                "code": refusal.code,
                "message": refusal.message,
                "param": refusal.param,
            }
            answer = _answering(event)
            self._outbox.put({"type": "error", "error": error | answer} | answer)

    async def _close(self, event: Json) -> None:
        """Close the session at the client's request.

        The caller's last words come first. Every turn ends, by its text or by a failure.
        """
        self._close_answer = _answering(event)
        await self._runner.submit(commands.EndInput())
        while not self._conversation.transcript.is_complete:
            self._progressed.clear()
            await self._progressed.wait()
        self._runner.end(events.SessionEnded("closed"))

    async def _apply(self, change: Change, answer: Json) -> None:
        steps, receipt = change
        for command in steps:
            await self._runner.submit(command)
        if receipt:
            self._outbox.put(receipt | answer)

    async def _follow_up(self) -> None:
        while True:
            command = await self._follow_ups.get()
            # Such as a commit with no audio left to commit.
            with contextlib.suppress(Refused):
                await self._runner.submit(command)

    def _leave(self) -> None:
        self._runner.end(events.SessionEnded("caller_left"))

    def _release(self, close: CloseFrame | None = None) -> None:
        if not self.released.done():
            ending = self._runner.ending
            self.released.set_result(
                close or (CloseFrame.after(ending) if ending else CloseFrame())
            )


def _answering(event: Json) -> Json:
    event_id = event.get("event_id")
    return {"client_event_id": event_id[:_MAX_EVENT_ID_CHARS]} if isinstance(event_id, str) else {}
