"""Who may bring a telephone call, and what a faulty carrier or setting is told."""

import json

import pytest
from twilio.request_validator import RequestValidator
from websockets.exceptions import InvalidStatus

from antiphon_engine.contract.errors import StartupError
from antiphon_server.setup.flags import parse_config
from antiphon_server.transports.phone.twilio import is_signed
from tests.support.phone import (
    TWILIO_FLAGS,
    TWILIO_TOKEN,
    TWILIO_URL,
    WEBHOOK_SECRET,
    AsteriskCall,
    TwilioCall,
    basic,
    open_socket,
    twilio_signature,
    webhook_receiver,
)
from tests.support.server import serving

RED, BLUE = "red:key-0123456789", "blue-key-0123456789"
TWILIO_SOCKET = "wss://voice.example.com/v1/phone/twilio"


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys.toml").write_text(f'red.key = "{RED}"\nblue.key = "{BLUE}"\n')
    return ("--keys-file", str(path))


async def handshake_status(server, path, headers):
    try:
        async with open_socket(server, path, additional_headers=headers):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code


async def test_asterisk_needs_a_key_and_no_other_route_takes_one_its_way(keys):
    async with serving(*keys) as server:
        for headers in ({}, basic("wrong"), {"Authorization": "Basic !é".encode("latin-1")}):
            for path in ("calls", "calls/rtc_1/outcome", "calls/rtc_1/dialled"):
                answer = await server.request("POST", f"/v1/phone/asterisk/{path}", headers=headers)
                assert answer.status_code == 401
        assert await handshake_status(server, "/v1/phone/asterisk", basic("wrong")) == 401
        assert await handshake_status(server, "/v1/phone/asterisk", basic(RED)) == 101
        assert await handshake_status(server, "/v1/realtime", basic(RED)) == 401
        bearer = {"Authorization": f"Bearer {RED}"}
        issued = await server.request(
            "POST", "/v1/realtime/client_secrets", headers=bearer, json={}
        )
        secret = issued.json()["value"]
        assert await handshake_status(server, "/v1/phone/asterisk", basic(secret)) == 401


async def test_a_call_exists_only_for_its_own_key(keys):
    async with webhook_receiver() as webhooks, serving(*keys, *webhooks.flags) as server:
        async with AsteriskCall.dial(server, key=RED) as call:
            await webhooks.next()
            blue, body = {"Authorization": f"Bearer {BLUE}"}, {"target_uri": "tel:1"}
            paths = [
                f"realtime/calls/{call.id}/{v}" for v in ("accept", "reject", "refer", "hangup")
            ]
            for path in (*paths, f"phone/asterisk/calls/{call.id}/outcome"):
                answer = await server.request("POST", f"/v1/{path}", headers=blue, json=body)
                assert answer.status_code == 404, path
            for taken in (call.id, "rtc_w3_" + "0" * 20, "../x"):
                async with AsteriskCall.connect(server, BLUE, CALL_ID=taken) as other:
                    await other.socket.wait_closed()
                    assert "in use, or was not issued" in other.socket.close_reason
            assert not call.is_closed


async def test_twilio_needs_its_signature_on_every_route():
    form = {"From": "+15555550123"}
    async with serving(*TWILIO_FLAGS) as server:
        for step in ("?agent=a%20b", "/rtc_1/outcome", "/rtc_1/dialled"):
            url = TWILIO_URL + (path := f"/v1/phone/twilio/calls{step}")
            for headers, status in (
                (twilio_signature(url, form), 200),
                ({}, 403),
                (twilio_signature(url, form, token="another"), 403),
                (twilio_signature(url, {"From": "+15555550124"}), 403),
                (twilio_signature(f"{url}x", form), 403),
            ):
                answer = await server.request("POST", path, data=form, headers=headers)
                assert answer.status_code == status
        signed = twilio_signature(TWILIO_SOCKET)
        assert await handshake_status(server, "/v1/phone/twilio", signed) == 101
        assert await handshake_status(server, "/v1/phone/twilio", {}) == 403
        assert await handshake_status(server, "/v1/phone/twilio/calls/rtc_1", signed) == 403


async def test_twilio_is_refused_until_it_has_a_token_and_a_key(keys):
    for flags, cause in (
        ((), "--twilio-auth-token"),
        ((*TWILIO_FLAGS, *keys), "--twilio-key-name"),
    ):
        async with serving(*flags) as server:
            headers = twilio_signature(f"{TWILIO_URL}/v1/phone/twilio/calls")
            answer = await server.request("POST", "/v1/phone/twilio/calls", headers=headers)
            assert answer.status_code == 403 and cause in answer.text


class Form(list):
    """Pairs, as Twilio's validator reads a form with repeated names."""

    def getall(self, name):
        return [value for key, value in list.__iter__(self) if key == name]

    def __iter__(self):
        return (name for name, _ in list.__iter__(self))


@pytest.mark.parametrize("pairs", [[], [("b", "2"), ("a", "Zoë &"), ("b", "1"), ("B", "")]])
@pytest.mark.parametrize("ours", ["https://a.example/p?x=%2B1&y", "https://a.example:8443/p"])
@pytest.mark.parametrize(
    "signed",
    [
        "https://a.example/p?x=%2B1&y",
        "https://a.example:443/p?x=%2B1&y",
        "https://a.example/p?x=+1&y",
        "https://a.example:8443/p",
        "https://a.example/p",
        "https://a.example/p/",
        "http://a.example/p",
    ],
)
def test_a_signature_is_judged_as_twilios_own_validator_judges_it(ours, signed, pairs):
    validator = RequestValidator(TWILIO_TOKEN)
    signature = validator.compute_signature(signed, Form(pairs))
    expected = validator.validate(ours, Form(pairs), signature)
    assert is_signed(signature, TWILIO_TOKEN, ours, pairs) == expected


async def test_twilios_socket_works_from_anybodys_twiml(tmp_path):
    (tmp_path / "desk.yaml").write_text("greeting: Hello there.")
    async with serving(*TWILIO_FLAGS, "--agents", str(tmp_path)) as server:
        async with TwilioCall.connect(server, TWILIO_SOCKET, agent="desk") as call:
            await call.answered()
            await call.hear(seconds=0.3)


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ("MEDIA_START connection_id:antiphon format:slin24", "f(json)"),
        (json.dumps({"event": "MEDIA_START", "format": "opus"}), "c(slin24)"),
        (json.dumps({"event": "DTMF_END"}), "'event'"),
        (b"\0\1", "not valid JSON"),
    ],
)
async def test_a_faulty_dialplan_is_told_what_to_change(first, cause, caplog):
    async with serving() as server, open_socket(server, "/v1/phone/asterisk") as socket:
        await socket.send(first)
        await socket.wait_closed()
    assert socket.close_code == 1008 and cause in socket.close_reason and cause in caplog.text


def test_faulty_settings_are_refused_at_the_start(capsys):
    with pytest.raises(StartupError, match="--webhook-url and --webhook-secret together"):
        parse_config(["--webhook-secret", WEBHOOK_SECRET])
    with pytest.raises(StartupError, match="--twilio-url and --twilio-auth-token together"):
        parse_config(["--twilio-url", TWILIO_URL])
    for flag, value, cause in (
        ("--webhook-secret", "whsec_hunter2", "base64"),
        ("--webhook-url", "ws://a.example", "https://"),
    ):
        with pytest.raises(SystemExit):
            parse_config([flag, value])
        assert cause in (error := capsys.readouterr().err) and value not in error
