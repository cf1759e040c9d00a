"""The routes that Asterisk and Twilio use, and OpenAI's `accept`, `reject` and `refer`."""

from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request, Response, WebSocket
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field
from starlette.requests import HTTPConnection

from antiphon_server.http.access import Caller
from antiphon_server.http.routes.common import AccessDep, KeyDep, ServiceDep, read_body
from antiphon_server.http.routes.sockets import serve_socket
from antiphon_server.http.session_choice import chosen_settings
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.transports.common.errors import HttpRefused
from antiphon_server.transports.common.parsing import Json, parse_object, validate
from antiphon_server.transports.media.directory import NoSuchCall
from antiphon_server.transports.phone import asterisk, twilio
from antiphon_server.transports.phone.call import PhoneCall
from antiphon_server.transports.phone.line import HungUp, SipStatus
from antiphon_server.transports.phone.switchboard import Switchboard
from antiphon_server.transports.webrtc.channel import without_formats

router = APIRouter()

_ASTERISK = "/v1/phone/asterisk"
_TWILIO = "/v1/phone/twilio"
_CALL = "/v1/realtime/calls/{call_id}"
_MAX_FORM_FIELDS = 200


async def _switchboard(connection: HTTPConnection) -> Switchboard:
    switchboard: Switchboard = connection.app.state.switchboard
    return switchboard


async def _asterisks_key(connection: HTTPConnection, access: AccessDep) -> str:
    return access.check_request(connection, allows_basic=True).name


SwitchboardDep = Annotated[Switchboard, Depends(_switchboard)]
AsterisksKey = Annotated[str, Depends(_asterisks_key)]


@router.post(f"{_ASTERISK}/calls")
async def offer_to_asterisk(switchboard: SwitchboardDep, key_name: AsterisksKey) -> Response:
    return PlainTextResponse(switchboard.offer_id(key_name))


@router.websocket(_ASTERISK)
async def asterisk_media(
    socket: WebSocket, switchboard: SwitchboardDep, key_name: AsterisksKey
) -> None:
    await serve_socket(
        socket,
        lambda link: switchboard.serve(asterisk.AsteriskLine(link), key_name),
        asterisk.SUBPROTOCOL,
    )


@router.post(f"{_ASTERISK}/calls/{{call_id}}/outcome")
async def tell_asterisk(
    call_id: str, switchboard: SwitchboardDep, key_name: AsterisksKey
) -> Response:
    if (outcome := switchboard.read_outcome(call_id, key_name)) is None:
        raise NoSuchCall
    return PlainTextResponse(asterisk.render_outcome(outcome))


@router.post(f"{_ASTERISK}/calls/{{call_id}}/dialled")
async def hear_from_asterisk(
    call_id: str,
    request: Request,
    service: ServiceDep,
    switchboard: SwitchboardDep,
    key_name: AsterisksKey,
) -> Response:
    status = await read_body(request, service.config.timeouts.http_s)
    comes_back = switchboard.note_dialled(
        call_id, key_name, is_unanswered=status in asterisk.UNANSWERED
    )
    return PlainTextResponse("return" if comes_back else "hangup")


@router.post(f"{_TWILIO}/calls")
async def offer_to_twilio(
    request: Request, service: ServiceDep, switchboard: SwitchboardDep
) -> Response:
    form = await _read_twilios_form(request, service)
    try:
        call_id = switchboard.offer_id(service.config.twilio_key_name)
    except Unavailable:
        return _twiml(twilio.render_busy())
    numbers = {"caller": form.get("From", ""), "called": form.get("To", "")}
    parameters = {**request.query_params, **numbers}
    return _twiml(twilio.render_connect(_twilios_url(service, call_id), parameters))


@router.websocket(_TWILIO)
@router.websocket(f"{_TWILIO}/calls/{{call_id}}")
async def twilio_media(socket: WebSocket, service: ServiceDep, switchboard: SwitchboardDep) -> None:
    _check_twilio(socket, service, [])
    call_id, key_name = socket.path_params.get("call_id"), service.config.twilio_key_name
    await serve_socket(
        socket, lambda link: switchboard.serve(twilio.TwilioLine(link, call_id), key_name)
    )


@router.post(f"{_TWILIO}/calls/{{call_id}}/outcome")
async def tell_twilio(
    call_id: str, request: Request, service: ServiceDep, switchboard: SwitchboardDep
) -> Response:
    await _read_twilios_form(request, service)
    outcome = switchboard.read_outcome(call_id, service.config.twilio_key_name)
    # Twilio would answer an error by reading out a message of its own.
    return _twiml(twilio.render_outcome(_twilios_url(service, call_id), outcome))


@router.post(f"{_TWILIO}/calls/{{call_id}}/dialled")
async def hear_from_twilio(
    call_id: str, request: Request, service: ServiceDep, switchboard: SwitchboardDep
) -> Response:
    is_unanswered = twilio.is_unanswered(await _read_twilios_form(request, service))
    call_url, key_name = _twilios_url(service, call_id), service.config.twilio_key_name
    if switchboard.note_dialled(call_id, key_name, is_unanswered=is_unanswered):
        return _twiml(twilio.render_connect(call_url, {}))
    return _twiml(twilio.render_outcome(call_url, HungUp()))


class _Rejection(BaseModel):
    status_code: int = Field(SipStatus.DECLINE, ge=400, le=699, strict=True)


class _Referral(BaseModel):
    target_uri: str


@router.post(f"{_CALL}/accept")
async def accept(request: Request, service: ServiceDep, key: KeyDep) -> Response:
    session = await _read_object(request, service)
    call = _find(request, key.name)
    without_formats(session)
    await call.accept(
        chosen_settings(service, Caller(key.name), {}, session, offered=call.variables)
    )
    return Response()


@router.post(f"{_CALL}/reject")
async def reject(request: Request, service: ServiceDep, key: KeyDep) -> Response:
    rejection = validate(_Rejection, await _read_object(request, service))
    _find(request, key.name).reject(rejection.status_code)
    return Response()


@router.post(f"{_CALL}/refer")
async def refer(request: Request, service: ServiceDep, key: KeyDep) -> Response:
    referral = validate(_Referral, await _read_object(request, service))
    _find(request, key.name).refer(referral.target_uri)
    return Response()


def _find(request: Request, key_name: str) -> PhoneCall:
    call_id, state = request.path_params["call_id"], request.app.state
    call: PhoneCall | None = state.switchboard.find(call_id, key_name)
    if call:
        return call
    state.calls.find(call_id, key_name)
    raise Refused("unsupported_transport", "This is a WebRTC call, so it can only be hung up.")


async def _read_object(request: Request, service: Service) -> Json:
    body = await read_body(request, service.config.timeouts.http_s)
    return await parse_object(bytes(body) or "{}")


async def _read_twilios_form(request: Request, service: Service) -> dict[str, str]:
    body = await read_body(request, service.config.timeouts.http_s)
    try:
        text = body.decode()
        form = parse_qsl(text, keep_blank_values=True, max_num_fields=_MAX_FORM_FIELDS)
    except ValueError as error:
        raise Refused("invalid_form", f"The form cannot be read: {error}") from None
    _check_twilio(request, service, form)
    return dict(form)


def _check_twilio(
    connection: HTTPConnection, service: Service, form: list[tuple[str, str]]
) -> None:
    """A proxy changes the address, so the signature is checked against --twilio-url."""
    config, scope = service.config, connection.scope
    if not (config.twilio_auth_token and config.twilio_url):
        message = "To take Twilio's calls, set --twilio-auth-token and --twilio-url."
        raise HttpRefused(403, "twilio_not_configured", message)
    url = config.twilio_url + scope["path"][scope["path"].rindex(_TWILIO) :]
    if isinstance(connection, WebSocket):
        url = twilio.socket_url(url)
    elif query := scope["query_string"].decode("latin-1"):
        url += f"?{query}"
    signature = connection.headers.get("x-twilio-signature", "")
    if not twilio.is_signed(signature, config.twilio_auth_token, url, form):
        message = "X-Twilio-Signature does not fit --twilio-auth-token and --twilio-url."
        raise service.admission.counted(HttpRefused(403, "invalid_signature", message))
    if config.twilio_key_name not in service.admission.keys:
        message = "Twilio's calls belong to no key. Give --twilio-key-name one of --keys-file."
        raise HttpRefused(403, "twilio_not_configured", message)


def _twilios_url(service: Service, call_id: str) -> str:
    return f"{service.config.twilio_url}{_TWILIO}/calls/{call_id}"


def _twiml(text: str) -> Response:
    return Response(text, media_type="text/xml")
