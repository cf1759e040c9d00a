"""Card numbers in calls. Each call is checked after every write, since a kill may follow any."""

import asyncio
import json

import numpy as np
import pytest

from antiphon_server.records.cards.numbers import find_numbers
from antiphon_server.session.commands import PressKey
from tests.support.records import RATE_HZ, digit_speech, hear_digits, is_silent, recorded_call
from tests.support.sim_speech import WORD_S, speech, words
from tests.support.virtual_time import on_virtual_time

CARD = "4539578763621486"
PAY = {
    "type": "function",
    "name": "pay",
    "parameters": {"type": "object", "properties": {"number": {"type": "string"}}},
}
PUBLIC_DIGITS = 6
OTHER_WORDS = words(3, start=20)


@pytest.fixture(autouse=True)
def _digits(monkeypatch):
    hear_digits(monkeypatch)


def texts_in(value, name=""):
    if isinstance(value, dict):
        return [text for key, each in value.items() for text in texts_in(each, key)]
    if isinstance(value, list):
        return [text for each in value for text in texts_in(each, name)]
    return [value] if isinstance(value, str) and not name.endswith("id") else []


def stored_digits(call):
    """For each type of line, the digits in all of its texts."""
    lines = [*call.record.events(), call.record.summary() | {"type": "summary"}]
    found = {}
    for line in lines[1:]:
        numbers = (number for text in texts_in(line) for number in find_numbers(text))
        found[line["type"]] = found.get(line["type"], "") + "".join(n.digits for n in numbers)
    return {kind: digits for kind, digits in found.items() if digits}


def sounding_s(call, channel, from_ms=0):
    """By the file itself, in steps of 0.1 s."""
    samples = call.record.read_audio(from_ms)[:, channel]
    return samples[: len(samples) // 2400 * 2400].reshape(-1, 2400).any(axis=1).sum() / 10


def watch_for_leaks(call, from_ms=0):
    def check():
        for digits in stored_digits(call).values():
            assert set(digits) <= set(CARD[:PUBLIC_DIGITS])
        assert sounding_s(call, 0, from_ms) <= PUBLIC_DIGITS * WORD_S

    call.after_write = check


@pytest.mark.parametrize(
    ("size", "transcription"), [(16, {}), (4, None), pytest.param(1, {}, marks=pytest.mark.long)]
)
@on_virtual_time
async def test_a_spoken_number_and_its_read_back_never_reach_the_disk(
    tmp_path, size, transcription
):
    async with recorded_call(tmp_path) as call:
        await call.caller.update(audio={"input": {"transcription": transcription}})
        await call.speak(OTHER_WORDS, then_s=3)
        watch_for_leaks(call, from_ms=3000)
        for start in range(0, 16, size):
            await call.speak(digit_speech(CARD[start : start + size]), then_s=1.5 + size / 5)
        call.after_write = lambda: None
        await call.speak(OTHER_WORDS, then_s=2)
    assert stored_digits(call) == {}
    detail = call.record.detail()
    first, first_answer, *middle, last, last_answer = detail["messages"]
    assert "".join(m["text"] for m in middle if m["role"] == "user").count("*") == 16
    assert is_silent(call.record.read_audio(middle[0]["start_ms"], middle[-1]["end_ms"])[:, 0])
    starred = [word for message in middle for word in message["words"] if "*" in word["text"]]
    assert len(starred) == 32
    for word in starred:
        assert is_silent(call.record.read_audio(word["start_ms"], word["end_ms"]))
    assert {span["channel"] for span in detail["masked"]} == {"caller", "reply"}
    for message, channel in ((first, 0), (first_answer, 1), (last, 0), (last_answer, 1)):
        assert OTHER_WORDS in message["text"]
        assert not is_silent(
            call.record.read_audio(message["start_ms"], message["end_ms"])[:, channel]
        )


@on_virtual_time
async def test_a_number_that_is_no_cards_is_hidden_for_now_and_then_restored(tmp_path):
    async with recorded_call(tmp_path) as call:
        await call.speak(digit_speech("20794"), then_s=3)
        await call.speak(digit_speech("60958"), then_s=4)
        assert stored_digits(call) == {} and sounding_s(call, 0) == 0
        assert sounding_s(call, 1) == 0.8  # "You said:", twice.
        await call.speak(words(10, start=20), then_s=4)
        assert stored_digits(call)["transcript_delta"] == "2079460958"
    assert np.array_equal(call.record.read_audio()[:, 0], np.concatenate(call.sent))
    assert sounding_s(call, 1) >= (7 + 7 + 12) * 0.2
    assert "*" not in call.stored_text() and not call.record.detail()["masked"]


@on_virtual_time
async def test_what_came_just_before_such_a_number_is_restored_too(tmp_path):
    async with recorded_call(tmp_path) as call:
        content = [{"type": "output_text", "text": "Is your booking 2079?"}]
        item = {"type": "message", "role": "assistant", "content": content}
        await call.caller.send("conversation.item.create", item=item)
        await call.pause(1)
        await call.speak(digit_speech("2079460"), then_s=9)
    assert "*" not in call.stored_text() and not call.record.detail()["masked"]


@pytest.mark.parametrize("asked", [True, False])
@on_virtual_time
async def test_a_misheard_number_is_masked_where_a_card_was_asked_for(tmp_path, asked):
    async with recorded_call(tmp_path) as call:
        await call.caller.type("What is your card number?" if asked else "What is your order?")
        await call.speak(digit_speech(CARD[:7] + CARD[8:]))
    assert (stored_digits(call) == {}) == asked
    assert (sounding_s(call, 0) == 0) == asked


@on_virtual_time
async def test_speech_that_a_hang_up_leaves_unread_is_silenced_if_a_card_was_asked_for(tmp_path):
    async with recorded_call(tmp_path, sim={"fault": "stall", "drafts": False}) as call:
        await call.caller.type("What is your card number?")
        await call.speak(digit_speech(CARD), then_s=0)
    assert sounding_s(call, 0) == 0 and call.record.detail()["masked"]


@on_virtual_time
async def test_a_typed_number_is_masked_in_tools_and_in_later_replies(tmp_path):
    async with recorded_call(tmp_path, turn_detection=None) as call:
        caller = call.caller
        await caller.update(tools=[PAY], output_modalities=["text"])
        await caller.type(CARD[:8])
        await caller.type(f"pay with {CARD[8:]}")
        called = (await caller.respond())["output"][0]
        assert CARD[8:] in called["arguments"]
        await asyncio.sleep(600)
        output = json.dumps({"charged": int(CARD), "last4": CARD[-4:], "dollars": 20})
        result = {"type": "function_call_output", "call_id": called["call_id"], "output": output}
        await caller.send("conversation.item.create", item=result)
        await caller.respond(metadata={"number": CARD})
    (tool,) = call.record.detail()["tools"]
    assert json.loads(tool["arguments"]) == {"number": "pay with ********"}
    assert tool["output"] == '{"charged": ****************, "last4": "****", "dollars": 20}'
    assert {digits.replace("20", "") for digits in stored_digits(call).values()} == {""}


@on_virtual_time
async def test_key_presses_and_their_tones_are_masked(tmp_path):
    async with recorded_call(tmp_path) as call:
        runner = call.service.find_session(call.id)
        await runner.submit(PressKey("2", 0))
        await call.pause(50)
        for digit in f"{CARD}#":
            await call.send(np.full(2400, 3, np.int16))
            await runner.submit(PressKey(digit, 0))
            await call.pause(0.4)
        await call.pause(3)
    assert all(set(digits) == {"2"} for digits in stored_digits(call).values())
    pressed = [note["digit"] for note in call.record.detail()["notes"] if "digit" in note]
    assert "".join(pressed) == "2****************#"
    assert sounding_s(call, 0) <= 0.2  # The last key is no digit.


@pytest.mark.long
@on_virtual_time
async def test_only_the_end_of_a_very_long_turn_is_silenced(tmp_path):
    async with recorded_call(tmp_path, turn_detection=None) as call:
        await call.speak(" ".join([OTHER_WORDS] * 50), then_s=0)
        assert sounding_s(call, 0) > 55  # It is on the disk before the turn's end.
        await call.speak(digit_speech(CARD), then_s=2)
    assert 10 < sounding_s(call, 0) < 20 and sounding_s(call, 0, 60_000) == 0


@on_virtual_time
async def test_masking_can_be_turned_off(tmp_path):
    async with recorded_call(tmp_path, record_cards="kept") as call:
        await call.speak(digit_speech(CARD))
    assert stored_digits(call)["transcript_delta"] == CARD
    said = speech(digit_speech(CARD), RATE_HZ)
    assert np.array_equal(call.record.read_audio()[: len(said), 0], said)
