"""The Realtime events of a call, on its data channel or on a sideband socket."""

import contextlib

from antiphon_server.runtime.runner import Runner
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import AudioDelta, PlaybackAcknowledged, SessionEvent
from antiphon_server.transports.common.errors import HttpRefused
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.realtime.dialect import Dialect
from antiphon_server.transports.realtime.render import EXTENSION_EVENTS, render
from antiphon_server.transports.realtime.to_commands import APPEND
from antiphon_server.transports.realtime.transport import RealtimeTransport

_MAX_CHANNELS = 8


def without_formats(update: object) -> object:
    """Removes the audio formats that clients name, since a call's offer settles its codec."""
    for side in ("input", "output"):
        # An update of the wrong shape is refused later, by the code that can say why.
        with contextlib.suppress(TypeError, KeyError):
            del update["audio"][side]["format"]  # type: ignore[index]
    return update


class _CallDialect(Dialect):
    def inbound(self, event: Json) -> list[Json]:
        kind = event.get("type")
        if kind == APPEND and event.get("audio"):
            message = "A call's audio comes on its track or its line, and not in events."
            raise Refused("unsupported_event", message, "audio")
        if kind in ("playback.ack", "session.resume"):
            raise Refused("unsupported_event", f"A call has no use for '{kind}'.", "type")
        without_formats(event.get("session"))
        without_formats(event.get("response"))
        return [event]


class EventChannel(RealtimeTransport):
    """One data channel or sideband of a call. The call goes on when it has gone.

    `extensions` adds the events that are not OpenAI's. A call cannot resume, even with them.
    """

    def __init__(self, service: Service, runner: Runner, *, extensions: bool = False) -> None:
        if len(channels_of(runner)) >= _MAX_CHANNELS:
            message = f"A call has at most {_MAX_CHANNELS} sockets and data channels."
            raise HttpRefused(409, "too_many_sidebands", message)
        self._extensions = extensions
        super().__init__(service, runner.settings, _CallDialect(), joining=runner)

    def on_event(self, event: SessionEvent) -> None:
        if self._extensions and isinstance(event, AudioDelta):
            self.send(self._queued(event))
        elif self._extensions and isinstance(event, EXTENSION_EVENTS):
            for rendered in render(event):
                self.send(rendered)
        elif not isinstance(event, AudioDelta | PlaybackAcknowledged):
            super().on_event(event)

    def _queued(self, delta: AudioDelta) -> Json:
        """Stands in for audio that travels on the track, so that a client can place the words."""
        rate_hz = self._runner.settings.audio.output.format.rate_hz
        return {
            "type": "output_audio_buffer.queued",
            "response_id": delta.output.response_id,
            "duration_ms": len(delta.audio) // 2 * 1000 / rate_hz,
        }


def channels_of(runner: Runner) -> list[EventChannel]:
    return [transport for transport in runner.transports if isinstance(transport, EventChannel)]
