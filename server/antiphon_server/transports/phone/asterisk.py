"""Asterisk's `chan_websocket`, with JSON control messages, and what its dialplan is told."""

from typing import Literal, assert_never

from pydantic import BaseModel

from antiphon_engine.audio import pcm
from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import AudioFormat
from antiphon_server.transports.common.parsing import parse_object, validate
from antiphon_server.transports.phone.line import (
    HungUp,
    Invitation,
    LineFailed,
    Mark,
    MediaLink,
    Outcome,
    Received,
    Rejected,
    Transferred,
    key_named,
    mark_named,
)

SUBPROTOCOL = "media"
UNANSWERED = (b"BUSY", b"CHANUNAVAIL", b"CONGESTION", b"NOANSWER")
"""The values of DIALSTATUS with which a transferred caller is still on the line."""
# The formats that OpenAI's session object can name.
_FORMATS = {
    "slin24": AudioFormat(),
    "ulaw": AudioFormat(type="audio/pcmu"),
    "alaw": AudioFormat(type="audio/pcma"),
}
_VARIABLE = "ANTIPHON_VAR_"


class _MediaStart(BaseModel):
    event: Literal["MEDIA_START"]
    format: str
    channel_variables: dict[str, str] = {}


class AsteriskLine:
    frame_ms = 20  # Asterisk drops what is left over of a message.

    def __init__(self, link: MediaLink) -> None:
        self._link = link
        self._sample_bytes = 1

    async def read_invitation(self) -> Invitation:
        message = await self._link.receive()
        if isinstance(message, str) and message.startswith("MEDIA_START"):
            raise Refused("invalid_event", "Add f(json) to the options of Dial(WebSocket/...).")
        start = validate(_MediaStart, await parse_object(message))
        if start.format not in _FORMATS:
            message = "Give Dial(WebSocket/...) the option c(slin24), c(ulaw) or c(alaw)."
            raise Refused("invalid_value", message, "format")
        self._sample_bytes = pcm.bytes_per_sample(_FORMATS[start.format].type)
        given = start.channel_variables
        headers: list[tuple[str, str]] = []
        while header := given.get(f"ANTIPHON_HEADER_{len(headers) + 1}"):
            name, _, value = header.partition(":")
            headers.append((name, value.strip()))
        return Invitation(
            # Not the id in the socket's address: calls that start at once can swap those.
            call_id=given.get("ANTIPHON_CALL_ID") or None,
            format=_FORMATS[start.format],
            max_gap_s=0.5,  # It sends nothing while a phone that suppresses silence sends nothing.
            agent=given.get("ANTIPHON_AGENT") or None,
            caller=given.get("ANTIPHON_CALLER", ""),
            called=given.get("ANTIPHON_CALLED", ""),
            variables={
                name.removeprefix(_VARIABLE): value
                for name, value in given.items()
                if name.startswith(_VARIABLE)
            },
            sip_headers=tuple(headers),
        )

    async def receive(self) -> Received:
        message = await self._link.receive()
        if isinstance(message, bytes):
            if len(message) % self._sample_bytes:
                # It would turn all later audio into noise.
                raise Refused("invalid_audio", "A frame ends in half a sample.")
            return message
        event = await parse_object(message)
        match event.get("event"):
            case "MEDIA_MARK_PROCESSED":
                return mark_named(event.get("correlation_id"))
            case "DTMF_END":
                return key_named(event.get("digit"))
            case "ERROR":
                message = f"Asterisk reported: {str(event.get('error_text'))[:200]!r}."
                raise LineFailed("line_error", message)
        return None

    async def answer(self) -> None:
        await self._link.send('{"command":"ANSWER"}')

    async def play(self, audio: bytes, mark: Mark) -> None:
        await self._link.send(audio)
        await self._link.send(f'{{"command":"MARK_MEDIA","correlation_id":"{mark.number}"}}')

    async def clear(self) -> None:
        await self._link.send('{"command":"FLUSH_MEDIA"}')


def render_outcome(outcome: Outcome) -> str:
    """A verb and its argument, for the dialplan's CUT()."""
    match outcome:
        case HungUp():
            return "hangup"
        case Rejected(sip_status):
            return f"reject {sip_status}"
        case Transferred(uri):
            return f"transfer {uri}"
        case _:
            assert_never(outcome)
