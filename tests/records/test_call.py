"""What the record of a call holds."""

import asyncio
import base64
import json

import numpy as np
import pytest
import soundfile

from antiphon_engine.audio import pcm
from antiphon_server.records.model_input import read_model_input
from antiphon_server.records.scenario.moments import moments_of
from antiphon_server.session.commands import AttachPlayer, Played
from tests.support.records import RATE_HZ, is_silent, recorded_call
from tests.support.server import COMPLETED
from tests.support.sim_speech import silence, speech, words
from tests.support.virtual_time import come_back, on_virtual_time

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}


def side(record, channel, from_ms=0, to_ms=None):
    return record.read_audio(from_ms, to_ms)[:, channel]


@on_virtual_time
async def test_both_sides_are_on_one_clock_sample_for_sample(tmp_path):
    async with recorded_call(tmp_path) as call:
        await call.pause(0.5)
        await call.speak(words(3), then_s=3)
        done = await call.caller.until("response.done")
    asked, answer = call.record.detail()["messages"]
    assert (asked["role"], asked["text"].strip()) == ("user", words(3))
    assert (asked["start_ms"], asked["speech_end_ms"]) == pytest.approx((200, 1700), abs=120)
    assert answer["start_ms"] == pytest.approx(asked["speech_end_ms"] + 500, abs=150)

    frames, rate_hz = soundfile.read(call.record.folder / "audio.wav", dtype="int16")
    assert rate_hz == RATE_HZ
    assert np.array_equal(frames[:, 0], np.concatenate(call.sent))
    reply = np.frombuffer(call.caller.reply_audio(done["response"]["id"]), np.int16)
    assert np.array_equal(side(call.record, 1, answer["start_ms"], answer["end_ms"]), reply)
    assert is_silent(side(call.record, 1, 0, answer["start_ms"]))
    assert "".join(word["text"] for word in answer["words"]) == answer["text"]


@on_virtual_time
async def test_an_interrupted_reply_is_kept_as_far_as_it_was_played(tmp_path):
    async with recorded_call(tmp_path) as call:
        await call.caller.update(instructions="sim:words=40")
        await call.speak(words(2), then_s=2)
        await call.speak(words(6, start=20), then_s=2)
    detail = call.record.detail()
    _, cut, barging, second = detail["messages"]
    (overlap,) = detail["overlaps"]
    assert overlap["interrupted"] and overlap["reason"]
    assert (overlap["item_id"], overlap["response_id"]) == (barging["id"], cut["response_id"])
    assert cut["end_ms"] == pytest.approx(overlap["decided_ms"], abs=5)
    heard = [word["heard"] for word in cut["words"]]
    assert len(heard) == 40 and heard == sorted(heard, reverse=True)
    assert sum(heard) == pytest.approx((cut["end_ms"] - cut["start_ms"]) / 200, abs=1)
    assert not is_silent(side(call.record, 1, cut["end_ms"] - 200, cut["end_ms"]))
    assert is_silent(side(call.record, 1, cut["end_ms"] + 1, second["start_ms"]))
    assert second["start_ms"] == pytest.approx(barging["committed_ms"], abs=50)
    assert detail["interruption_count"] == 1


@pytest.mark.parametrize("played_ms", [300, 2500])
@on_virtual_time
async def test_the_clients_report_replaces_the_estimate_of_a_cut(tmp_path, played_ms):
    async with recorded_call(tmp_path, turn_detection=None) as call:
        await call.caller.type("sim:words=20")
        item = (await call.caller.respond())["output"][0]
        await asyncio.sleep(1)
        await call.caller.send("output_audio_buffer.clear")
        await call.caller.until("output_audio_buffer.cleared")
        call.write()
        fields = {"item_id": item["id"], "content_index": 0, "audio_end_ms": played_ms}
        await call.caller.send("conversation.item.truncate", **fields)
    reply = call.record.detail()["messages"][1]
    assert reply["end_ms"] - reply["start_ms"] == played_ms
    assert np.flatnonzero(side(call.record, 1))[-1] / 24 == pytest.approx(reply["end_ms"], abs=30)


@on_virtual_time
async def test_a_sound_that_did_not_interrupt_has_its_reason(tmp_path):
    async with recorded_call(tmp_path) as call:
        await call.caller.update(
            instructions="sim:words=40",
            audio={
                "input": {"turn_detection": {"type": "server_vad", "interrupt_response": False}}
            },
        )
        await call.speak(words(2), then_s=2)
        await call.speak(words(4), then_s=1)
    overlap = call.record.detail()["overlaps"][0]
    assert not overlap["interrupted"]
    assert "`interrupt_response` is off" in overlap["reason"]


@on_virtual_time
async def test_a_turns_wait_is_broken_down(tmp_path):
    sim = {"token_ms": 300, "voice_pace": 0.5, "drafts": False, "step_ms": 10}
    async with recorded_call(tmp_path, sim=sim) as call:
        await call.caller.update(instructions="sim:words=1")
        await call.speak(words(3), then_s=3)
    detail = call.record.detail()
    (wait,), (asked, answer) = detail["waits"], detail["messages"]
    assert wait["silence_ms"] == pytest.approx(550, abs=60)
    assert wait["transcript_ms"] == pytest.approx(180, abs=40)  # 17 steps after a commit
    assert wait["model_ms"] == pytest.approx(300, abs=5)
    assert wait["voice_ms"] == pytest.approx(100, abs=5)
    assert wait["total_ms"] == pytest.approx(answer["start_ms"] - asked["speech_end_ms"], abs=2)
    assert detail["slowest_wait_ms"] == wait["total_ms"]


@on_virtual_time
async def test_tools_and_what_the_model_was_given(tmp_path):
    async with recorded_call(tmp_path, turn_detection=None) as call:
        caller = call.caller
        await caller.update(instructions="Be brief.", tools=[WEATHER])
        await caller.type("weather please")
        called = (await caller.respond())["output"][0]
        await asyncio.sleep(2)
        result = {"type": "function_call_output", "call_id": called["call_id"], "output": "Rain."}
        await caller.send("conversation.item.create", item=result)
        answer = await caller.respond()
    (tool,) = call.record.detail()["tools"]
    assert (tool["name"], tool["arguments"]) == ("weather", called["arguments"])
    assert (tool["output"], tool["end_ms"] - tool["start_ms"]) == ("Rain.", 2000)
    given = read_model_input(call.record.events(), answer["id"])
    assert [(message["role"], message["content"]) for message in given["messages"]] == [
        ("system", "Be brief."),
        ("user", "weather please"),
        ("assistant", ""),
        ("tool", "Rain."),
    ]
    assert [tool["name"] for tool in given["tools"]] == ["weather"]


@on_virtual_time
async def test_history_that_did_not_fit_is_not_in_the_models_input(tmp_path):
    async with recorded_call(tmp_path, turn_detection=None, llm_max_model_len=60) as call:
        await call.caller.update(output_modalities=["text"], instructions="sim:words=1")
        for turn in range(8):
            await call.caller.type(words(10, start=turn))
            last = await call.caller.respond()
    given = [m["content"] for m in read_model_input(call.record.events(), last["id"])["messages"]]
    assert words(10, start=7) in given and words(10, start=0) not in given


@on_virtual_time
async def test_a_long_calls_history_is_stored_once(tmp_path):
    async with recorded_call(tmp_path, turn_detection=None) as call:
        await call.caller.update(output_modalities=["text"], instructions="sim:words=1 UNIQUE")
        for turn in range(20):
            await call.caller.type(f"turn {words(1, turn)}")
            await call.caller.respond()
    lines = call.record.folder.joinpath("events.jsonl").read_text()
    assert lines.count("UNIQUE") == 2  # The settings, and the model's first input.


@on_virtual_time
async def test_pauses_between_pushes_to_talk_are_kept_and_fast_audio_is_not_squeezed(tmp_path):
    said = speech(words(5), RATE_HZ)
    async with recorded_call(tmp_path, turn_detection=None) as call:
        await call.caller.transcribe(said)
        await asyncio.sleep(7)
        await call.caller.transcribe(said)
    first, second = call.record.detail()["messages"]
    assert second["start_ms"] - first["end_ms"] == pytest.approx(7000, abs=700)
    for turn in (first, second):
        assert turn["committed_by"] == "client"
        assert np.array_equal(side(call.record, 0, turn["start_ms"], turn["end_ms"]), said)


@pytest.mark.parametrize(
    ("stalls_at_s", "pace", "options"),
    [(0.5, 3, {}), (2.1, 1.2, {}), (2.1, 100, {"turn_detection": None})],
)
@on_virtual_time
async def test_audio_that_was_held_up_has_no_gap(tmp_path, stalls_at_s, pace, options):
    """The record is written just as the audio comes again, as when a whole machine wakes."""
    said = np.concatenate([silence(1, RATE_HZ), speech(words(14), RATE_HZ)])
    before, *chunks = np.split(said, range(round(stalls_at_s * RATE_HZ), len(said), 2400))
    async with recorded_call(tmp_path, **options) as call:
        await call.send(before)
        await asyncio.sleep(3)
        for index, chunk in enumerate(chunks):
            await call.caller.say(chunk, chunk_bytes=4800)
            await asyncio.sleep(0.1 / (pace if index < 44 else 1))
            if index % 10 == 0:
                call.write()
    assert np.array_equal(side(call.record, 0)[: len(said)], said)


@pytest.mark.parametrize("options", [{}, {"turn_detection": None}])
@on_virtual_time
async def test_speech_after_a_muted_microphone_is_where_it_was_said(tmp_path, options):
    async with recorded_call(tmp_path, **options) as call:
        await call.speak(words(2), then_s=2)
        await asyncio.sleep(20)
        await call.speak(words(2))
    start_ms = len(np.concatenate(call.sent[:28])) // 24 + 20_000
    said = speech(words(2), RATE_HZ)
    assert np.array_equal(side(call.record, 0, start_ms)[: len(said)], said)
    if not options:
        assert call.record.detail()["messages"][2]["start_ms"] == start_ms


@pytest.mark.parametrize("catches_up", [True, False])
@on_virtual_time
async def test_a_stall_is_a_gap_only_if_the_audio_never_catches_up(tmp_path, catches_up):
    async with recorded_call(tmp_path) as call:
        for _ in range(3):
            await call.pause(3)
            await asyncio.sleep(0.9)
            for _ in range(9 * catches_up):
                await call.caller.say(silence(0.1, RATE_HZ))
                await call.pause(0.2)
        await call.pause(3)
        await call.speak(words(2))
    (started,) = (event for event in call.record.events() if event["type"] == "speech_started")
    assert started["at_ms"] == pytest.approx(started["wall_ms"], abs=5)
    assert started["start_ms"] == pytest.approx(started["at_ms"] - 400, abs=150)


@on_virtual_time
async def test_a_reply_in_the_same_millisecond_follows_its_cause_in_a_scenario(tmp_path):
    async with recorded_call(tmp_path, turn_detection=None) as call:
        await call.caller.transcribe(speech(words(2), RATE_HZ))
        await call.caller.respond()
    detail = call.record.detail()
    assert detail["messages"][0]["end_ms"] == detail["messages"][1]["start_ms"]
    assert [moment.kind for moment in moments_of(call.record, detail)] == [
        *("speech_began", "speech_ended", "turn_committed"),
        *("reply_requested", "reply_began", "reply_ended"),
    ]


@on_virtual_time
async def test_telephone_audio_and_audio_items_are_kept_as_they_came(tmp_path):
    ulaw = pcm.encode(speech(words(3), 8000), "audio/pcmu")
    async with recorded_call(tmp_path, turn_detection=None) as call:
        await call.caller.update(audio={"input": {"format": {"type": "audio/pcmu"}}})
        part = {"type": "input_audio", "audio": base64.b64encode(ulaw).decode()}
        item = {"type": "message", "role": "user", "content": [part]}
        await call.caller.send("conversation.item.create", item=item)
        await call.caller.until(COMPLETED)
        await call.caller.respond()
    detail = call.record.detail()
    asked, answer = detail["messages"]
    assert (detail["sample_rate_hz"], asked["text"].strip()) == (8000, words(3))
    kept = side(call.record, 0, asked["start_ms"], asked["end_ms"])
    assert np.array_equal(kept, pcm.decode(ulaw, "audio/pcmu"))
    assert len(side(call.record, 1, answer["start_ms"])) == 8 * (5 * 200)


@on_virtual_time
async def test_with_a_player_only_what_it_reported_was_played(tmp_path):
    async with recorded_call(tmp_path, turn_detection=None) as call:
        runner = call.service.find_session(call.id)
        await runner.submit(AttachPlayer())
        await call.caller.type("sim:words=20")
        response = await call.caller.respond()
        await asyncio.sleep(1)
        for played_ms in range(20, 1001, 20):
            await asyncio.sleep(0.02)
            runner.report(Played(response["id"], played_ms))
    reply = call.record.detail()["messages"][1]
    assert (reply["start_ms"], reply["end_ms"]) == pytest.approx((1000, 2000), abs=2)
    assert sum(word["heard"] for word in reply["words"]) == pytest.approx(5, abs=1)
    sent = np.frombuffer(call.caller.reply_audio(response["id"]), np.int16)
    assert np.array_equal(side(call.record, 1, reply["start_ms"]), sent[:RATE_HZ])


@on_virtual_time
async def test_errors_resumes_and_the_ending(tmp_path):
    async with recorded_call(tmp_path, turn_detection=None, extensions=True) as call:
        await call.caller.send("no.such.event")
        await call.caller.until("error")
        await call.caller.type("sim:fail")
        await call.caller.send("response.create")
        await call.caller.until("response.done", "error")
        call.caller.leave(on_purpose=False)
        await asyncio.sleep(1)
        back = come_back(call.service, call.caller)
        await back.until("session.resumed")
        back.leave(on_purpose=True)
    detail = call.record.detail()
    assert detail["error_count"] == len(detail["errors"]) == 2
    assert [note["type"] for note in detail["notes"]] == ["connection_lost", "connection_resumed"]
    assert (detail["status"], detail["ended"]["cause"]) == ("complete", "caller_left")
    stored = json.loads(call.record.folder.joinpath("summary.json").read_text())
    assert stored.pop("words") and stored.items() <= detail.items()
    assert call.caller.events[0]["resume_token"] not in call.stored_text()


@on_virtual_time
async def test_a_duplex_model_is_recorded(tmp_path):
    async with recorded_call(tmp_path, sim={"duplex": True}) as call:
        await call.speak(words(3), then_s=5)
    detail = call.record.detail()
    assert [message["role"] for message in detail["messages"]] == ["user", "assistant"]
    assert len(detail["waits"]) == 1 and not is_silent(side(call.record, 1))


@on_virtual_time
async def test_a_session_that_opts_out_leaves_nothing(tmp_path):
    async with recorded_call(tmp_path) as call:
        await call.speak(words(3))
        assert call.write().folder.exists()
        assert (await call.caller.update(record=False))["record"] is False
        await call.speak(words(3))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
