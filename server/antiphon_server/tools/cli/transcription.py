"""The work of `antiphon transcribe`: plays a `Recording` to a server, and writes out the result."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Mapping

from tqdm import tqdm

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.contract.engine import Failed
from antiphon_server.client import ClientError, Event, Session, connect
from antiphon_server.runtime.transport import Transport
from antiphon_server.session import events
from antiphon_server.session.commands import AppendAudio, CommitAudio
from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import Transcription
from antiphon_server.setup.config import Config
from antiphon_server.tools.cli.common import CommandError
from antiphon_server.tools.cli.target import Target, reach
from antiphon_server.transports.parsing import validate
from antiphon_server.transports.uploads.decoding import raise_quiet_passages
from antiphon_server.transports.uploads.recording import Recording
from antiphon_server.transports.uploads.subtitles import to_srt, to_vtt
from antiphon_server.transports.uploads.timeline import Timeline, session_settings

_BAR = "{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"
_BAR_DELAY_S = 2


class _RemoteRunner:
    """Reaches a session through a socket, which has no limit on length and survives a drop."""

    def __init__(self, session: Session) -> None:
        self.shutting_down = False
        self._session = session
        self._caught_up = asyncio.Event()
        self._commits = 0

    def attach(self, transport: Transport) -> None:
        self._transport = transport

    def end(self, ending: events.SessionEnded) -> None:
        """Closing the socket does that."""

    async def submit(self, command: AppendAudio | CommitAudio) -> None:
        # `read` meets the same error, after the events that came before it.
        with contextlib.suppress(ClientError):
            if isinstance(command, AppendAudio):
                return await self._session.stream(command.data)
            await self._catch_up()
            commits = self._commits
            # With something to commit, the only server that starts no turn is one shutting down.
            await self._session.stream(bytes(2))
            await self._session.commit()
            await self._catch_up()
            self.shutting_down = self._commits == commits
            return None
        return await asyncio.Future()

    async def read(self, on_progress: Callable[[], object]) -> None:
        try:
            async for event in self._session:
                if event["type"] == "session.heartbeat_ack":
                    self._caught_up.set()
                elif typed := _typed(event):
                    self._commits += isinstance(typed, events.Committed)
                    self._transport.on_event(typed)
                    on_progress()
        except ClientError as error:
            self._transport.on_event(Failed(error.code, error.message))

    async def _catch_up(self) -> None:
        self._caught_up.clear()
        await self._session.send({"type": "session.heartbeat"})
        await self._caught_up.wait()


def _typed(event: Event) -> events.SessionEvent | None:
    item_id, error = event.get("item_id", ""), event.get("error", {})
    match event["type"].rpartition(".")[2]:
        case "speech_started":
            return events.SpeechStarted(item_id, event["audio_start_ms"])
        case "speech_stopped":
            return events.SpeechStopped(item_id, event["audio_end_ms"])
        case "committed":
            return events.Committed(item_id, None)
        case "delta":
            return events.TranscriptDelta(item_id, event["delta"])
        case "completed":
            return events.TranscriptCompleted(item_id, event["transcript"], 0)
        case "failed":
            return events.TranscriptFailed(item_id, Failed(error["code"], error["message"]))
        case "error" if error["code"] != "input_audio_buffer_commit_empty":
            return Failed(error["code"], error["message"])
    return None


async def transcribe(
    choice: Target | Config, samples: Pcm, hints: Mapping[str, object]
) -> tuple[Timeline, str | None]:
    """The transcript, and why it stops early if it does."""
    try:
        settings = session_settings(validate(Transcription, hints))
    except Refused as refusal:
        raise CommandError(refusal.message) from None
    raise_quiet_passages(samples)
    update = settings.model_dump(include={"type": True, "audio": {"input"}})
    async with (
        reach(choice) as target,
        connect(target.url, api_key=target.api_key, settings=update) as session,
    ):
        return await _play(_RemoteRunner(session), samples)


async def _play(runner: _RemoteRunner, samples: Pcm) -> tuple[Timeline, str | None]:
    recording, total_s, failure = Recording(runner), len(samples) / LISTEN_RATE_HZ, None
    with tqdm(total=total_s, bar_format=_BAR, delay=_BAR_DELAY_S, disable=None, leave=False) as bar:
        async with asyncio.TaskGroup() as tasks:
            playing = tasks.create_task(recording.run())
            reading = tasks.create_task(
                runner.read(lambda: bar.update(recording.timeline.transcribed_s - bar.n))
            )
            try:
                async for _ in recording.transcribe(samples):
                    pass
            except Refused as refusal:
                failure = refusal.message
            playing.cancel()
            reading.cancel()
    return recording.timeline, failure


def render(timeline: Timeline, text_format: str) -> str:
    if text_format == "srt":
        return to_srt(timeline.segments)
    if text_format == "vtt":
        return to_vtt(timeline.segments)
    if text_format == "json":
        segments = [
            {
                "start": round(segment.start_s, 3),
                "end": round(segment.end_s, 3),
                "text": segment.text,
            }
            for segment in timeline.segments
        ]
        whole = {"text": timeline.text, "duration": round(timeline.duration_s, 3)}
        return json.dumps(whole | {"segments": segments}, ensure_ascii=False, indent=2) + "\n"
    return f"{timeline.text}\n"
