"""The code and the field that each kind of refusal names, which clients branch on."""

import json

import pytest

from antiphon_server import client
from tests.support.server import serving

ITEM = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
APPEND, CREATE = "input_audio_buffer.append", "conversation.item.create"
MISSING, INVALID = "missing_required_parameter", "invalid_value"


def event(kind, **fields):
    return json.dumps({"type": kind, **fields})


def update(**session):
    return event("session.update", session=session)


def on_no_item(verb, **fields):
    text = event(f"conversation.item.{verb}", item_id="none", **fields)
    return text, f"item_{verb}_invalid_item_id", "item_id"


async def refusal(caller, text):
    await caller.socket.send(text)
    return (await caller.until("error"))["error"]


async def test_refused_events():
    mistakes = [
        ("{", "invalid_json", None),
        ("[]", "invalid_event", None),
        ("{}", MISSING, "type"),
        (event("no.such.event"), INVALID, "type"),
        (update(tracing=json.loads("[" * 99 + "]" * 99)), "event_too_deep", None),
        (event(APPEND), MISSING, "audio"),
        (event(APPEND, audio="?"), INVALID, "audio"),
        (event(APPEND, audio="A" * (20 * 2**20 + 8)), "audio_too_large", "audio"),
        (update(instructions=1), "invalid_type", "session.instructions"),
        (update(audio={"output": {"speed": 9}}), INVALID, "session.audio.output.speed"),
        (update(modalities=["text"]), "unknown_parameter", "session.modalities"),
        (update(prompt={"id": "p"}), INVALID, "session.prompt"),
        (event("input_audio_buffer.commit"), "input_audio_buffer_commit_empty", None),
        (event("response.cancel"), "response_cancel_not_active", None),
        (event(CREATE, item=ITEM | {"id": "taken"}), "item_create_duplicate_item_id", "item.id"),
        (
            event(CREATE, item=ITEM, previous_item_id="none"),
            "item_create_invalid_previous_item_id",
            "previous_item_id",
        ),
        on_no_item("retrieve"),
        on_no_item("delete"),
        on_no_item("truncate", content_index=0, audio_end_ms=0),
        (
            event("playback.ack", response_id="none", played_ms=0),
            "playback_item_not_found",
            "response_id",
        ),
    ]
    async with serving() as server, server.connect() as caller:
        await caller.send(CREATE, item=ITEM | {"id": "taken"})
        for text, code, param in mistakes:
            error = await refusal(caller, text)
            assert (error["code"], error["param"]) == (code, param), text[:80]
            assert error["type"] == "invalid_request_error"
        assert await server.metric("antiphon_refused_events_total") == len(mistakes)


async def test_too_many_responses():
    stalled = {"instructions": "sim:stall"}
    async with serving() as server, server.connect() as caller:
        await caller.type("Hi")
        await caller.send("response.create", response=stalled)
        second = await refusal(caller, event("response.create"))
        aside = event("response.create", response=stalled | {"conversation": "none"})
        for _ in range(4):
            await caller.socket.send(aside)
        fifth = await refusal(caller, aside)
    assert second["code"] == "conversation_already_has_active_response"
    assert fifth["code"] == "too_many_responses"


async def test_the_duplex_dialect_has_its_own_codes():
    async with serving() as server, server.open_socket(duplex=1) as socket:

        async def code_of(text):
            await socket.send(text)
            while (answer := json.loads(await socket.recv()))["type"] != "error":
                pass
            return answer["error"]["code"]

        await socket.send(update())
        assert await code_of(event("conversation.item.delete", item_id="none")) == "item_not_found"
        await socket.send(event(CREATE, item=ITEM))
        await socket.send(event("response.create", response={"instructions": "sim:stall"}))
        assert await code_of(event("response.create")) == "response_already_active"


async def test_a_server_with_no_key_refuses_other_names_and_sites():
    async with serving("--allow-host", "b.example") as server:
        for header, code in {
            ("Host", "b.example"): None,
            ("Host", "c.example"): "host_not_allowed",
            ("Origin", "https://c.example"): "origin_not_allowed",
        }.items():
            answer = await server.request("GET", "/v1/models", headers=[header])
            assert answer.json().get("error", {}).get("code") == code


async def test_the_python_clients_own_codes():
    async with serving() as server:
        async with client.connect(server.url) as session:
            with pytest.raises(client.ClientError) as not_audio:
                await session.stream(__file__)
        with pytest.raises(client.ClientError) as closed:
            await session.commit()
    assert (not_audio.value.code, closed.value.code) == ("invalid_audio_file", "client_closed")
