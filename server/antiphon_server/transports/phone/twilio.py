"""Twilio's Media Streams, the TwiML that starts and follows one, and Twilio's signature."""

import base64
import hmac
from collections.abc import Iterable, Mapping
from typing import Literal
from xml.etree.ElementTree import Element, SubElement, tostring

import orjson
import pybase64
from pydantic import BaseModel, Field
from yarl import URL

from antiphon_server.session.settings import AudioFormat
from antiphon_server.transports.common.link import LinkClosed
from antiphon_server.transports.common.parsing import decode_base64, parse_object, validate
from antiphon_server.transports.phone.line import (
    TARGET_RINGS_S,
    Invitation,
    Mark,
    MediaLink,
    Outcome,
    Received,
    Transferred,
    key_named,
    mark_named,
)


class _MediaFormat(BaseModel):
    encoding: Literal["audio/x-mulaw"] = "audio/x-mulaw"
    rate_hz: Literal[8000] = Field(8000, alias="sampleRate")


class _Stream(BaseModel):
    stream_sid: str = Field(alias="streamSid", max_length=64)
    call_sid: str = Field("", alias="callSid")
    parameters: dict[str, str] = Field({}, alias="customParameters")
    media_format: _MediaFormat | None = Field(None, alias="mediaFormat")


class _Start(BaseModel):
    event: Literal["start"]
    start: _Stream


class TwilioLine:
    frame_ms = 1

    def __init__(self, link: MediaLink, call_id: str | None) -> None:
        self._link = link
        self._call_id = call_id
        self._stream_sid = ""

    async def read_invitation(self) -> Invitation:
        event = await parse_object(await self._link.receive())
        if event.get("event") == "connected":
            event = await parse_object(await self._link.receive())
        stream = validate(_Start, event).start
        self._stream_sid = stream.stream_sid
        given = stream.parameters
        agent, caller, called = (given.pop(name, "") for name in ("agent", "caller", "called"))
        headers = {"From": caller, "To": called, "Call-ID": stream.call_sid}
        return Invitation(
            call_id=self._call_id,
            format=AudioFormat(type="audio/pcmu"),
            max_gap_s=4,  # Twilio sends silence too, so a gap is the network's. Words may follow.
            agent=agent or None,
            caller=caller,
            called=called,
            variables=given,
            sip_headers=tuple((name, value) for name, value in headers.items() if value),
        )

    async def receive(self) -> Received:
        match await parse_object(await self._link.receive()):
            case {"event": "media", "media": {"payload": payload}}:
                return decode_base64(payload, "media.payload")
            case {"event": "mark", "mark": {"name": name}}:
                return mark_named(name)
            case {"event": "dtmf", "dtmf": {"digit": digit}}:
                return key_named(digit)
            case {"event": "stop"}:
                raise LinkClosed(on_purpose=True)
        return None

    async def answer(self) -> None:
        """Twilio answered when it opened the stream."""

    async def play(self, audio: bytes, mark: Mark) -> None:
        await self._send("media", media={"payload": pybase64.b64encode_as_string(audio)})
        await self._send("mark", mark={"name": str(mark.number)})

    async def clear(self) -> None:
        await self._send("clear")

    async def _send(self, kind: str, **fields: object) -> None:
        event = {"event": kind, "streamSid": self._stream_sid, **fields}
        await self._link.send(orjson.dumps(event).decode())


def is_signed(signature: str, auth_token: str, url: str, form: Iterable[tuple[str, str]]) -> bool:
    """Whether Twilio sent this form to this address, which is the one that Twilio was given."""
    fields = "".join(name + value for name, value in sorted(set(form)))
    parts = URL(url, encoded=True)
    host, rest = parts.host_subcomponent, parts.raw_path_qs
    # Twilio signs the port or not as it pleases, and may end a socket's address with a slash.
    endings = ("", "/") if parts.scheme in ("ws", "wss") else ("",)
    forms = [
        f"{parts.scheme}://{host}{port}{rest}{ending}{fields}"
        for port in ("", f":{parts.port}")
        for ending in endings
    ]
    digests = (hmac.digest(auth_token.encode(), text.encode(), "sha1") for text in forms)
    return any(hmac.compare_digest(base64.b64encode(d), signature.encode()) for d in digests)


def socket_url(http_url: str) -> str:
    return http_url.replace("http", "ws", 1)


def render_connect(call_url: str, parameters: Mapping[str, str]) -> str:
    """TwiML that opens the call's socket, and asks for its outcome when that has closed."""
    response = Element("Response")
    connect = SubElement(response, "Connect", action=f"{call_url}/outcome")
    stream = SubElement(connect, "Stream", url=socket_url(call_url))
    for name, value in parameters.items():
        SubElement(stream, "Parameter", name=name, value=value)
    return tostring(response, "unicode")


def render_busy() -> str:
    return '<Response><Reject reason="busy" /></Response>'


def render_outcome(call_url: str, outcome: Outcome | None) -> str:
    """Twilio has answered by now, so a rejection is a hang-up."""
    response = Element("Response")
    if isinstance(outcome, Transferred):
        # The first is told when the dialling has ended, and the second as soon as somebody answers.
        url, noun = f"{call_url}/dialled", "Number" if outcome.uri.startswith("tel:") else "Sip"
        dial = SubElement(response, "Dial", action=url, timeout=str(TARGET_RINGS_S))
        target = SubElement(dial, noun, statusCallback=url, statusCallbackEvent="answered")
        target.text = outcome.uri.removeprefix("tel:")
    else:
        SubElement(response, "Hangup")
    return tostring(response, "unicode")


def is_unanswered(form: Mapping[str, str]) -> bool:
    """Whether a report of a `<Dial>` says that nobody answered, and the caller is still there."""
    is_on_line = form.get("CallStatus") != "completed"
    return is_on_line and form.get("DialCallStatus") in ("busy", "failed", "no-answer")
