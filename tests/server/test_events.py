"""OpenAI's GA events over a socket: their order, their fields and their errors."""

import base64
import itertools

import pytest
import pytest_asyncio
from openai import AsyncOpenAI
from openai.types import Model

from tests.support.backends import Backend
from tests.support.server import COMPLETED, serving
from tests.support.sim_speech import silence, speech, words
from tests.support.spies import record_turns

pytestmark = pytest.mark.asyncio(loop_scope="module")

INSTANT = ("--sim-options", '{"step_ms": 0}')
TEXT = {"output_modalities": ["text"]}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server():
    async with serving(*INSTANT) as server:
        yield server


@pytest_asyncio.fixture(loop_scope="module")
async def caller(server):
    async with server.connect(rate_hz=16_000) as caller:
        yield caller


def message(text, item_id=None, role="user"):
    kind = "output_text" if role == "assistant" else "input_text"
    content = [{"type": kind, "text": text}]
    return {"type": "message", "id": item_id, "role": role, "content": content}


def text_of(response):
    [part] = response["output"][0]["content"]
    return part.get("text") or part["transcript"]


def order(events):
    return [kind for kind, _ in itertools.groupby(event["type"] for event in events)]


async def history(caller):
    """What the language model sees."""
    response = await caller.respond(instructions="sim:history", conversation="none", **TEXT)
    return text_of(response).split(" | ")[1:]


async def create(caller, item, **fields):
    await caller.send("conversation.item.create", item=item, **fields)
    added = await caller.until("conversation.item.added")
    await caller.until("conversation.item.done")
    return added


async def test_a_spoken_turn_comes_in_openais_order(caller):
    start = len(caller.events)
    await caller.say(speech(words(2)))
    await caller.say(silence(1))
    response = (await caller.until("response.done"))["response"]
    events = caller.events[start:]
    assert order(e for e in events if not e["type"].endswith(".delta")) == [
        "input_audio_buffer.speech_started",
        "input_audio_buffer.speech_stopped",
        "input_audio_buffer.committed",
        "conversation.item.added",
        "conversation.item.done",
        COMPLETED,
        "response.created",
        "response.output_item.added",
        "conversation.item.added",
        "response.content_part.added",
        "response.output_audio.done",
        "response.output_audio_transcript.done",
        "response.content_part.done",
        "response.output_item.done",
        "conversation.item.done",
        "response.done",
    ]
    asked, answered = caller.all("conversation.item.added")
    assert asked["item"]["content"] == [{"type": "input_audio", "transcript": None}]
    assert (asked["previous_item_id"], answered["previous_item_id"]) == (None, asked["item"]["id"])
    deltas = caller.all("response.output_audio_transcript.delta")
    assert "".join(e["delta"] for e in deltas) == text_of(response) == f"You said: {words(2)}."
    assert len({event["event_id"] for event in events}) == len(events)


async def test_typed_text_gets_a_text_only_reply_with_usage(caller):
    await caller.update(**TEXT)
    await caller.type("good morning")
    start = len(caller.events)
    response = await caller.respond()
    assert order(caller.events[start:])[4:7] == [
        "response.output_text.delta",
        "response.output_text.done",
        "response.content_part.done",
    ]
    assert not caller.all("response.output_audio.delta")
    assert response["output"][0]["content"] == [
        {"type": "output_text", "text": "You said: good morning."}
    ]
    usage = response["usage"]
    assert (usage["input_tokens"], usage["output_tokens"], usage["total_tokens"]) == (2, 4, 6)


async def test_items_go_where_previous_item_id_says_and_can_be_deleted(caller):
    await create(caller, message("one", "a"))
    await create(caller, message("three", "c"))
    middle = await create(caller, message("two", "b", "assistant"), previous_item_id="a")
    first = await create(caller, message("zero", "z", "system"), previous_item_id="root")
    assert (middle["previous_item_id"], first["previous_item_id"]) == ("a", None)
    assert await history(caller) == ["system: zero", "user: one", "assistant: two", "user: three"]

    await caller.send("conversation.item.retrieve", item_id="b")
    assert (await caller.until("conversation.item.retrieved"))["item"] == middle["item"]
    await caller.send("conversation.item.delete", item_id="b")
    assert (await caller.until("conversation.item.deleted"))["item_id"] == "b"
    assert await history(caller) == ["system: zero", "user: one", "user: three"]


async def test_an_assistant_message_may_come_as_input_text(caller):
    added = await create(caller, message("Hello.") | {"role": "assistant"})
    assert added["item"]["content"] == [{"type": "output_text", "text": "Hello."}]


async def test_an_audio_item_is_transcribed_before_it_is_answered(caller):
    content = [{"type": "input_audio", "audio": base64.b64encode(speech(words(2))).decode()}]
    await create(caller, {"type": "message", "id": "a", "role": "user", "content": content})
    assert text_of(await caller.respond(**TEXT)) == f"You said: {words(2)}."
    await caller.send("conversation.item.retrieve", item_id="a")
    item = (await caller.until("conversation.item.retrieved"))["item"]
    assert item["content"] == [{"type": "input_audio", "transcript": words(2)}]


async def test_mistakes_get_openais_codes_and_the_clients_event_id(caller):
    await create(caller, message("one", "a"))
    mcp = [{"type": "mcp", "server_label": "files", "server_url": "http://127.0.0.1:9/mcp"}]
    mistakes = [
        ("conversation.item.create", {"item": message("x", "a")}, "item_create_duplicate_item_id"),
        (
            "conversation.item.create",
            {"item": message("x"), "previous_item_id": "nowhere"},
            "item_create_invalid_previous_item_id",
        ),
        ("conversation.item.retrieve", {"item_id": "x"}, "item_retrieve_invalid_item_id"),
        ("conversation.item.delete", {"item_id": "x"}, "item_delete_invalid_item_id"),
        (
            "conversation.item.truncate",
            {"item_id": "a", "content_index": 0, "audio_end_ms": 0},
            "unsupported_content_type",
        ),
        ("input_audio_buffer.commit", {}, "input_audio_buffer_commit_empty"),
        ("response.cancel", {}, "response_cancel_not_active"),
        ("session.update", {"session": {"voice": "ash"}}, "unknown_parameter"),
        ("session.update", {"session": {"prompt": {"id": "pmpt_1"}}}, "invalid_value"),
        ("session.update", {"session": {"tools": mcp}}, "mcp_server_not_allowed"),
    ]
    for number, (kind, fields, code) in enumerate(mistakes):
        await caller.send(kind, event_id=f"mine_{number}", **fields)
        error = (await caller.until("error"))["error"]
        assert (error["code"], error["event_id"]) == (code, f"mine_{number}")
    assert await history(caller) == ["user: one"]


async def test_an_update_merges_and_the_echo_is_the_whole_session(caller):
    vad = {"type": "server_vad", "silence_duration_ms": 700}
    expected = await caller.update(
        type="realtime",
        model="gpt-realtime-of-next-year",
        instructions="Be brief.",
        audio={"input": {"turn_detection": vad}, "output": {"voice": "cedar"}},
    )
    assert expected["model"] == "gpt-realtime-of-next-year"
    assert expected["audio"]["input"]["turn_detection"]["interrupt_response"] is True
    echo = await caller.update(
        instructions=None,
        a_field_of_next_year=1,
        audio={"input": {"turn_detection": {"threshold": 0.6}}, "output": {"speed": 1.25}},
    )
    expected["audio"]["input"]["turn_detection"]["threshold"] = 0.6
    expected["audio"]["output"]["speed"] = 1.25
    assert echo == expected

    await caller.send("session.update", session={"instructions": "Lost.", "audio": 3})
    await caller.until("error")
    assert await caller.update() == expected
    echo = await caller.update(instructions="", audio={"input": {"turn_detection": None}})
    assert (echo["instructions"], echo["audio"]["input"]["turn_detection"]) == ("", None)


async def test_the_echo_has_no_transcription_field_that_the_client_did_not_set(caller):
    """Pipecat fails on any field there that it does not know."""
    assert list(caller.events[0]["session"]["audio"]["input"]["transcription"]) == ["model"]


async def test_overrides_and_metadata_last_for_one_response(caller):
    await caller.update(instructions="sim:history usual")
    overridden = await caller.respond(
        instructions="sim:history special and long",
        max_output_tokens=3,
        metadata={"topic": "tea"},
        **TEXT,
    )
    assert text_of(overridden) == "instructions: sim:history special"
    assert overridden["status_details"] == {"type": "incomplete", "reason": "max_output_tokens"}
    created = caller.all("response.created")[0]["response"]
    assert created["metadata"] == overridden["metadata"] == {"topic": "tea"}
    usual = await caller.respond()
    assert text_of(usual).startswith("instructions: sim:history usual")
    assert (usual["output_modalities"], usual["metadata"]) == (["audio"], None)


async def test_an_out_of_band_response_runs_beside_the_main_one_and_leaves_no_item(caller):
    await create(caller, message("one", "a"))
    await create(caller, message("two", "b"))
    await caller.send("response.create", response={"instructions": "sim:stall", **TEXT})
    await caller.until("response.output_text.delta")
    await caller.send("response.create")
    error = (await caller.until("error"))["error"]
    assert error["code"] == "conversation_already_has_active_response"

    items = [{"type": "item_reference", "id": "a"}, message("aside")]
    aside = await caller.respond(
        conversation="none", instructions="sim:history", input=items, **TEXT
    )
    assert text_of(aside) == "instructions: sim:history | user: one | user: aside"
    assert aside["conversation_id"] is None
    await caller.send("response.cancel")
    cancelled = (await caller.until("response.done"))["response"]
    assert cancelled["status_details"] == {"type": "cancelled", "reason": "client_cancelled"}
    assert len(caller.all("conversation.item.added")) == 3
    assert await history(caller) == ["user: one", "user: two", "assistant: You"]


async def test_idle_timeout_prompts_a_reply_after_that_much_silent_audio(caller):
    await caller.update(audio={"input": {"turn_detection": {"idle_timeout_ms": 1500}}})
    await caller.say(silence(1.4))
    await caller.sync()
    assert not caller.all("input_audio_buffer.timeout_triggered")
    await caller.say(silence(0.3))
    assert (await caller.until("response.done"))["response"]["status"] == "completed"
    [timeout] = caller.all("input_audio_buffer.timeout_triggered")
    assert timeout["audio_end_ms"] - timeout["audio_start_ms"] == 1500
    assert caller.all("input_audio_buffer.committed")[0]["item_id"] == timeout["item_id"]


async def test_voice_and_speed_reach_the_voice():
    with Backend() as backend:
        async with (
            serving(*INSTANT, "--tts-url", backend.url) as server,
            server.connect() as caller,
        ):
            await caller.update(audio={"output": {"voice": "marin", "speed": 1.25}})
            await caller.respond()
            response = await caller.respond(audio={"output": {"voice": {"id": "voice_1"}}})
    assert response["audio"]["output"]["voice"] == "voice_1"
    first, *_, last = [(request["voice"], request["speed"]) for request in backend.speech_requests]
    assert (first, last) == (("marin", 1.25), ("voice_1", 1.25))


async def test_language_and_prompt_reach_the_recogniser(server):
    turns = record_turns(server.service.engine)
    async with server.connect(turn_detection=None, rate_hz=16_000) as caller:
        for hints in ({"language": "de", "prompt": "Köln"}, {"language": None}):
            await caller.update(audio={"input": {"transcription": hints}})
            await caller.transcribe(speech(words(1)))
    assert [(turn.language, turn.prompt) for turn in turns] == [("de", "Köln"), (None, "Köln")]


async def test_events_that_cross_the_servers_on_the_wire_are_no_errors(caller):
    await caller.say(speech(words(2)))
    await caller.say(silence(1))
    response = (await caller.until("response.done"))["response"]
    item_id = response["output"][0]["id"]
    for _ in range(2):
        await caller.send("response.cancel", response_id=response["id"])
        await caller.send("response.cancel")
        await caller.send(
            "conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=99_000
        )
        await caller.send("input_audio_buffer.commit")
        await caller.send("output_audio_buffer.clear")
        await caller.send("input_audio_buffer.append", audio="")
        await caller.send("input_audio_buffer.clear")
        await caller.say(silence(0.1))
    await caller.sync()
    sent_ms = len(caller.reply_audio(response["id"])) // 48
    assert [e["audio_end_ms"] for e in caller.all("conversation.item.truncated")] == [sent_ms] * 2
    assert len(caller.all("response.done")) == 1


async def test_create_response_and_interrupt_response_can_be_turned_off(caller):
    flags = {"create_response": False, "interrupt_response": False}
    await caller.update(audio={"input": {"turn_detection": flags}})
    await caller.send("response.create", response={"instructions": "sim:stall", **TEXT})
    await caller.until("response.output_text.delta")
    await caller.say(speech(words(2)))
    await caller.say(silence(1))
    await caller.until(COMPLETED)
    assert not caller.all("response.done")
    await caller.send("response.cancel")
    await caller.until("response.done")
    assert (await history(caller))[-1] == f"user: {words(2)}"
    assert len(caller.all("response.created")) == 2


@pytest.mark.parametrize(
    ("model", "detects"), [("gpt-4o-transcribe", True), ("gpt-realtime-whisper", False)]
)
async def test_a_transcription_session_detects_turns_where_openais_would(server, model, detects):
    async with server.connect(intent="transcription") as caller:
        audio = {"input": {"transcription": {"model": model}}}
        session = await caller.update(type="transcription", audio=audio)
        assert bool(session["audio"]["input"]["turn_detection"]) == detects
        await caller.send("response.create")
        assert (await caller.until("error"))["error"]["code"] == "unsupported_event"


async def test_the_sdk_lists_the_models(server):
    async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        listed = [Model.model_validate(m.model_dump()) async for m in client.models.list()]
    assert [model.id for model in listed] == [m.name for m in server.service.engine.info.models]
