"""Plays a recording into an ordinary transcription session, as its client."""

import asyncio
from collections.abc import AsyncIterator, Iterator

import orjson
import pybase64

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, encode
from antiphon_server.runtime.service import Service, Unavailable
from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import Transcription
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.link import Farewell
from antiphon_server.transports.realtime.parsing import Json
from antiphon_server.transports.realtime.session_object import merge_settings
from antiphon_server.transports.uploads.timeline import Timeline, audio_input


class Recording:
    """Holds a session from its creation, which raises `Unavailable`, until it ends or is closed."""

    has_waiting = False

    def __init__(self, service: Service, hints: Transcription) -> None:
        self.timeline = Timeline(0)
        self._service = service
        self._all_taken = False
        self._script: Iterator[Json] = iter(())
        self._playing = asyncio.Event()
        # Bounded by the transcript of the longest upload. None ends it.
        self._news: asyncio.Queue[str | Unavailable | None] = asyncio.Queue()
        wanted = audio_input(hints.model_dump(include=set(Transcription.model_fields)))
        defaults = service.default_settings(transcription=True)
        settings = merge_settings(defaults, {"audio": {"input": wanted}})
        self._released = service.open_session(settings, Dialect()).attach(self)
        self._released.add_done_callback(lambda _: self._on_released())

    def play(self, samples: Pcm) -> None:
        self.timeline = Timeline(len(samples) / LISTEN_RATE_HZ)
        self._script = _client_events(samples)
        self._playing.set()

    async def deltas(self) -> AsyncIterator[str]:
        """The pieces of the text as they come. Raises `Unavailable` rather than leave a gap."""
        while (news := await self._news.get()) is not None:
            if isinstance(news, Unavailable):
                raise news
            yield news

    def close(self) -> None:
        self._released.cancel()

    async def receive(self) -> str:
        while (event := next(self._script, None)) is None:
            self._playing.clear()
            await self._playing.wait()
        return orjson.dumps(event).decode()

    async def send(self, text: str) -> None:
        if self._released.done():
            return
        event = orjson.loads(text)
        try:
            if delta := self.timeline.follow(event):
                self._news.put_nowait(delta)
        except Refused as refusal:
            self._end(self._shutdown() or Unavailable(refusal.code, refusal.message))
            return
        if event["type"] == "session.heartbeat_ack":
            # A session that is draining starts no new turn, so it may have passed over speech.
            if shutdown := self._shutdown():
                self._end(shutdown)
                return
            self._all_taken = True
        if self._all_taken and not self.timeline.open_turns:
            self._end(None)

    def _shutdown(self) -> Unavailable | None:
        fault = self._service.unhealthy()
        return fault if fault and fault.code == "server_shutting_down" else None

    def _end(self, failure: Unavailable | None) -> None:
        self._news.put_nowait(failure)
        self.close()

    def _on_released(self) -> None:
        if not self._released.cancelled():
            farewell = self._released.result()
            assert isinstance(farewell, Farewell)
            message = f"The transcription was cut short. {farewell.reason}"
            self._end(self._shutdown() or Unavailable("session_closed", message))


def _client_events(samples: Pcm) -> Iterator[Json]:
    for start in range(0, len(samples), LISTEN_RATE_HZ):
        data = encode(samples[start : start + LISTEN_RATE_HZ], "audio/pcm")
        yield {"type": "input_audio_buffer.append", "audio": pybase64.b64encode_as_string(data)}
    yield {"type": "input_audio_buffer.commit"}
    yield {"type": "session.heartbeat"}
