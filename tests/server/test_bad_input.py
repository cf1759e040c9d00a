"""A malformed or oversized event is refused by name, and the session goes on with nothing lost."""

import base64
import json

import pytest
from websockets.exceptions import ConnectionClosed

from antiphon_server.session import limits
from tests.support.server import COMPLETED, INSTANT, serving
from tests.support.sim_speech import speech, words

APPEND = "input_audio_buffer.append"


def update(**session):
    return {"type": "session.update", "session": session}


def audio_input(**fields):
    return update(audio={"input": fields})


def create(**item):
    return {"type": "conversation.item.create", "item": item}


def user_says(**part):
    return create(type="message", role="user", content=[part])


REFUSALS = [
    ("{", "invalid_json", None),
    (b"\x00\x01\x02", "invalid_json", None),
    ("", "invalid_json", None),
    ("[1]", "invalid_event", None),
    ({}, "missing_required_parameter", "type"),
    ({"type": ["x"]}, "invalid_value", "type"),
    ({"type": "nope"}, "invalid_value", "type"),
    ({"type": APPEND}, "missing_required_parameter", "audio"),
    ({"type": APPEND, "audio": 5}, "invalid_type", "audio"),
    ({"type": APPEND, "audio": "not base64!"}, "invalid_value", "audio"),
    ({"type": APPEND, "audio": "é"}, "invalid_value", "audio"),
    (
        {"type": APPEND, "audio": "", "video_frames": ["/9j/"]},
        "unsupported_content_type",
        "video_frames",
    ),
    ({"type": "session.update"}, "missing_required_parameter", "session"),
    ({"type": "session.update", "session": 1}, "invalid_type", "session"),
    (update(instructions=5), "invalid_type", "session.instructions"),
    (
        update(instructions="x" * (limits.MAX_TEXT_CHARS + 1)),
        "invalid_value",
        "session.instructions",
    ),
    (update(max_output_tokens=0), "invalid_value", "session.max_output_tokens"),
    (update(voice="alloy"), "unknown_parameter", "session.voice"),
    (update(tools=[{"type": "function"}]), "missing_required_parameter", "session.tools[0].name"),
    (update(ref_audio="file:///voice.wav"), "invalid_value", "session.ref_audio"),
    (audio_input(format={"type": "audio/ogg"}), "invalid_value", "session.audio.input.format.type"),
    (audio_input(format={"rate": 7}), "invalid_value", "session.audio.input.format.rate"),
    (
        audio_input(turn_detection={"type": "x"}),
        "invalid_value",
        "session.audio.input.turn_detection.type",
    ),
    (
        audio_input(turn_detection={"type": "server_vad", "threshold": 2}),
        "invalid_value",
        "session.audio.input.turn_detection.threshold",
    ),
    (user_says(type="input_audio", audio="AA=="), "invalid_value", "item.content"),
    (create(role="user"), "missing_required_parameter", "item.type"),
    (user_says(type="input_text"), "missing_required_parameter", "item.content[0].text"),
    (
        user_says(type="input_image", image_url="cat.png"),
        "invalid_value",
        "item.content[0].image_url",
    ),
    (
        {"type": "conversation.item.truncate", "item_id": "x"},
        "missing_required_parameter",
        "audio_end_ms",
    ),
    ({"type": "playback.ack", "response_id": "x", "played_ms": -1}, "invalid_value", "played_ms"),
    (
        {"type": "response.create", "response": {"output_modalities": []}},
        "invalid_value",
        "response.output_modalities",
    ),
    ({"type": "session.resume"}, "invalid_session_resume", "type"),
    ('{"a":' * 100 + "1" + "}" * 100, "event_too_deep", None),
    ("[" * 5000, "invalid_json", None),
    ({"type": "x", "many": [0] * (limits.MAX_JSON_VALUES + 1)}, "event_too_large", None),
]


async def test_each_bad_event_is_named_and_the_open_turn_survives_them_all():
    async with serving(*INSTANT) as server, server.connect(turn_detection=None) as caller:
        before = await caller.update()
        await caller.say(speech(words(3), 24_000))
        for event, code, param in REFUSALS:
            is_object = isinstance(event, dict)
            await caller.socket.send(json.dumps(event | {"event_id": "e1"}) if is_object else event)
            error = (await caller.until("error"))["error"]
            assert (error["code"], error["param"]) == (code, param), error
            assert param is None or error["event_id"] == "e1"
        assert await caller.update() == before
        assert await caller.transcribe(speech(words(2, 3), 24_000)) == words(5)


@pytest.mark.parametrize(
    "encode",
    [
        base64.encodebytes,
        base64.urlsafe_b64encode,
        lambda data: base64.b64encode(data).rstrip(b"="),
    ],
)
async def test_other_forms_of_base64_give_the_same_transcript(encode):
    async with serving(*INSTANT) as server, server.connect(turn_detection=None) as caller:
        await caller.send(APPEND, audio=encode(speech(words(3), 24_000)[1:].tobytes()).decode())
        assert await caller.transcribe(b"") == words(3)


async def test_the_largest_append_is_taken_and_a_larger_one_is_refused():
    async with (
        serving(*INSTANT) as server,
        server.connect(turn_detection=None, rate_hz=48_000) as caller,
    ):
        await caller.say(bytes(limits.MAX_APPEND_BYTES + 2), limits.MAX_MESSAGE_BYTES)
        assert "15 MiB" in (await caller.until("error"))["error"]["message"]
        await caller.socket.send(" " * (limits.MAX_EVENT_BYTES + 1))
        assert "21 MiB" in (await caller.until("error"))["error"]["message"]

        said = speech(words(2), 48_000).tobytes()
        await caller.say(said.rjust(limits.MAX_APPEND_BYTES, b"\0"), limits.MAX_MESSAGE_BYTES)
        await caller.send("input_audio_buffer.commit")
        final = await caller.until(COMPLETED)
    assert final["transcript"] == words(2)
    assert final["usage"]["seconds"] == limits.MAX_APPEND_BYTES / 96_000


async def test_a_message_past_the_socket_limit_closes_it_with_the_reason():
    async with serving() as server, server.connect() as caller:
        # Only the frame's header: the refusal must not wait for the body.
        length = (limits.MAX_MESSAGE_BYTES + 1).to_bytes(8)
        caller.socket.transport.write(b"\x81\xff" + length + bytes(4))
        with pytest.raises(ConnectionClosed) as closed:
            await caller.receive()
    assert closed.value.rcvd.code == 1009
    assert str(limits.MAX_MESSAGE_BYTES) in closed.value.rcvd.reason
