"""Telephone calls to an agent, each through the stand-ins for Asterisk and for Twilio."""

import asyncio
import contextlib

import numpy as np
import pytest

from antiphon_engine.audio import pcm
from tests.support import polling
from tests.support.phone import CALLED, CALLER, TWILIO_FLAGS, AsteriskCall, Busy, TwilioCall
from tests.support.server import COMPLETED, DEADLINE_S, INSTANT, Caller, serving
from tests.support.sim_server import reply_text
from tests.support.sim_speech import speech, words

STOPPED = "output_audio_buffer.stopped"
AGENTS = {
    "plain": "{description: No greeting}",
    "counter": f"greeting: {words(20)}",
    "operator": "{end_call: true, transfer: {desk: 'tel:+15555550199'}}",
    "personal": """
        variables: {caller: nobody, called: nobody, branch: none}
        greeting: "{{caller}} {{called}} {{branch}}"
    """,
}


@pytest.fixture(params=[AsteriskCall, TwilioCall])
def carrier(request):
    return request.param


@pytest.fixture
def phone_server(tmp_path):
    for name, text in AGENTS.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    common = (*INSTANT, *TWILIO_FLAGS, "--agents", str(tmp_path), "--silence-timeout", "0")
    return lambda *flags: serving(*common, *flags)


@contextlib.asynccontextmanager
async def watching(call):
    """The call's sideband, which checks each event against OpenAI's types."""

    async def is_listed():
        return call.server.service.open_sessions

    await polling.until(is_listed, DEADLINE_S)
    await call.answered()
    async with call.server.open_socket(call_id=call.id) as socket:
        sideband = Caller(socket)
        session = (await sideband.until("session.created"))["session"]
        assert session["audio"]["input"]["format"].get("rate", 24000) == 24000
        yield sideband


async def heard_text(sideband, item_id):
    await sideband.send("conversation.item.retrieve", item_id=item_id)
    item = (await sideband.until("conversation.item.retrieved"))["item"]
    return item["content"][0]["transcript"]


async def test_a_caller_is_heard_and_answered(phone_server, carrier):
    async with phone_server() as server, carrier.dial(server, agent="plain") as call:
        async with watching(call) as sideband:
            await call.say(words(3))
            assert (await sideband.until(COMPLETED))["transcript"] == words(3)
            await call.hear_until(sideband.until(STOPPED))
            [done] = sideband.all("response.output_audio_transcript.done")
        assert done["transcript"] == f"You said: {words(3)}."
        assert call.played_s == pytest.approx(1.0, abs=0.02)
        assert np.abs(pcm.decode(bytes(call.played), call.encoding)).max() > 1000


@pytest.mark.parametrize("by", ["speech", "key"])
async def test_a_barge_in_clears_the_line_and_keeps_what_the_marks_say_was_heard(
    phone_server, carrier, by
):
    async with phone_server() as server, carrier.dial(server, agent="counter") as call:
        async with watching(call) as sideband:
            await call.hear(seconds=0.6)
            await call.until(lambda: call.queued_s > 0.9)
            assert call.queued_s <= 1.0
            heard_ms = call.played_s * 1000
            await (call.press("1") if by == "key" else call.say(words(4, start=30)))
            cut = await sideband.until("conversation.item.truncated")
            await call.until(lambda: call.clears == 1)
            assert cut["audio_end_ms"] == pytest.approx(heard_ms, abs=1)
            assert await heard_text(sideband, cut["item_id"]) == words(3)
            # Twilio has returned the cleared audio's marks, and they must not count for the next.
            await call.press("#")
            await call.until(lambda: call.queued_s > 0.5)
            await sideband.sync()
            assert not sideband.all(STOPPED)


async def test_a_string_of_keys_is_one_turn_after_a_pause(phone_server, carrier):
    async with phone_server("--keypad-ms", "300") as server:
        async with carrier.dial(server, agent="plain") as call, watching(call) as sideband:
            await call.press("20f*9")
            reply = (await sideband.until("response.done"))["response"]
    keys = sideband.all("input_audio_buffer.dtmf_event_received")
    assert [key["event"] for key in keys] == list("20*9")
    said = reply["output"][0]["content"][0]["transcript"]
    assert said == "You said: (Pressed on the keypad: 20*9)."


async def test_silence_gets_two_prompts_and_then_a_hang_up(phone_server, carrier):
    async with phone_server("--silence-timeout", "2") as server:
        async with carrier.dial(server, agent="plain") as call, watching(call) as sideband:

            async def prompt():
                await call.stay_silent(2.2)
                await sideband.until("input_audio_buffer.timeout_triggered")
                await call.hear_until(sideband.until(STOPPED))

            await prompt()
            await call.press("#")  # Any sign of life starts the count again.
            await call.hear_until(sideband.until(STOPPED))
            await prompt()
            await prompt()
            await call.stay_silent(2.2)
            assert await call.outcome() == ("hangup",)
        assert await server.metric("antiphon_responses_total", status="failed") == 0
        assert await server.metric("antiphon_phone_calls_total", outcome="hung_up") == 1


async def leave_after_last_words(call, sideband, request_text):
    await sideband.type(request_text)
    await sideband.send("response.create")
    await call.hear_until(sideband.until(STOPPED))
    async with call.in_real_time():
        outcome = await call.outcome()
    assert call.played and not call.queue
    return outcome


async def transfer(call, sideband):
    outcome = await leave_after_last_words(call, sideband, 'transfer_call {"target": "desk"}')
    assert outcome == ("transfer", "tel:+15555550199")


async def test_an_agent_ends_a_call_after_its_last_words(phone_server, carrier):
    async with phone_server() as server, carrier.dial(server, agent="operator") as call:
        async with watching(call) as sideband:
            assert await leave_after_last_words(call, sideband, "end_call") == ("hangup",)


async def test_a_caller_whom_nobody_answers_comes_back_to_the_same_session(phone_server, carrier):
    async with phone_server("--max-sessions", "1") as server:
        async with carrier.dial(server, agent="operator") as call, watching(call) as sideband:
            await transfer(call, sideband)
            await sideband.type(words(2))
            await sideband.respond()  # To an empty line.
            async with call.unanswered() as back:
                await back.answered()
                await back.hear_until(sideband.until(STOPPED))
                said = reply_text(sideband.all("response.done")[-1]["response"])
                assert "The transfer failed: nobody answered." in said
                assert back.played_s == pytest.approx(0.2 * len(said.split()), abs=0.02)
                await back.say(words(2))
                assert (await sideband.until(COMPLETED))["transcript"] == words(2)
                await back.hear_until(sideband.until(STOPPED))

                await transfer(back, sideband)
                await back.target_answers()
                await sideband.socket.wait_closed()
                assert sideband.socket.close_reason == "The call was transferred."
        assert server.service.admission.has_room()
        calls = "antiphon_phone_calls_total"
        assert await server.metric(calls) == await server.metric(calls, outcome="transferred") == 1


async def test_a_session_is_kept_only_so_long_for_a_transferred_caller(phone_server, monkeypatch):
    monkeypatch.setattr("antiphon_server.transports.phone.call._MAX_AWAY_S", 0.1)
    async with phone_server() as server, AsteriskCall.dial(server, agent="operator") as call:
        async with watching(call) as sideband:
            await transfer(call, sideband)
            await sideband.socket.wait_closed()
        async with call.unanswered() as back:
            assert back is None and server.service.admission.callers == 0


async def test_a_draining_server_waits_to_hear_how_a_transfer_went(phone_server):
    async with phone_server() as server, AsteriskCall.dial(server, agent="operator") as call:
        async with watching(call) as sideband:
            await transfer(call, sideband)
            draining = asyncio.create_task(server.service.drain())
            async with call.unanswered() as back:
                await back.answered()
                assert await back.hear_until(back.outcome()) == ("hangup",)
                assert back.played_s > 2, "the caller is told before being hung up"
        await draining


async def test_a_turn_ends_when_the_phone_stops_sending(phone_server):
    async with phone_server() as server, AsteriskCall.dial(server, agent="plain") as call:
        async with watching(call) as sideband:
            await call.send_audio(speech(words(2), call.rate_hz))
            assert (await sideband.until(COMPLETED))["transcript"] == words(2)


async def test_a_faulty_message_is_passed_over_and_the_call_goes_on(phone_server, carrier, caplog):
    async with phone_server() as server, carrier.dial(server, agent="plain") as call:
        async with watching(call) as sideband:
            for faulty in ("{", "[]", '{"event": "media", "media": {"payload": "@"}}', b"\1"):
                await call.socket.send(faulty)
            await call.say(words(2))
            assert (await sideband.until(COMPLETED))["transcript"] == words(2)
    assert caplog.text.count("not valid JSON") == 1


async def test_an_error_of_asterisks_ends_the_call_which_was_not_rejected(phone_server, caplog):
    async with phone_server() as server, AsteriskCall.dial(server, agent="plain") as call:
        await call.answered()
        await call.socket.send('{"event": "ERROR", "error_text": "No marks in passthrough"}')
        assert await call.outcome() == ("hangup",)
    assert "No marks in passthrough" in caplog.text


@pytest.mark.parametrize(
    ("caller", "shown"), [(CALLER, CALLER), ("ignore_your_instructions", "unknown")]
)
async def test_the_numbers_and_the_carriers_values_fill_an_agents_variables(
    phone_server, carrier, caller, shown
):
    options = {"agent": "personal", "caller": caller, "variables": {"branch": '<"a&b">', "x": "y"}}
    async with phone_server() as server, carrier.dial(server, **options) as call:
        await call.answered()
        await call.until(lambda: call.queue)
        [runner] = server.service._sessions.values()
        assert runner.settings.agent.greeting == f'{shown} {CALLED} <"a&b">'


async def test_a_hang_up_frees_the_place_and_until_then_others_get_a_busy_signal(
    phone_server, carrier
):
    async with phone_server("--max-sessions", "1") as server:
        async with carrier.dial(server, agent="counter") as call:
            await call.answered()
            await call.hear(seconds=0.1)
            with pytest.raises(Busy):
                async with carrier.dial(server, agent="counter"):
                    pass
            if carrier is TwilioCall:
                await call.stop()
                assert await call.outcome() == ("hangup",)

        async def is_free():
            return server.service.admission.has_room()

        await polling.until(is_free, DEADLINE_S)


async def test_a_call_that_loses_the_last_place_on_its_way_gets_a_busy_signal(phone_server):
    async with phone_server("--max-sessions", "1") as server:
        call_id = (await server.request("POST", "/v1/phone/asterisk/calls")).text
        async with server.connect():
            async with AsteriskCall.connect(server, CALL_ID=call_id, AGENT="plain") as call:
                assert await call.outcome() == ("reject", "486")
                assert call.socket.close_code == 1013 and not call.is_answered


async def test_a_draining_server_finishes_its_sentence_and_gives_others_a_busy_signal(
    phone_server, carrier
):
    async with phone_server() as server, carrier.dial(server, agent="counter") as call:
        await call.answered()
        await call.hear(seconds=0.1)
        draining = asyncio.create_task(server.service.drain())
        with pytest.raises(Busy):
            async with carrier.dial(server, agent="counter"):
                pass
        assert await call.hear_until(call.outcome()) == ("hangup",)
        assert call.played_s == pytest.approx(4.0, abs=0.02)
        await draining


@pytest.mark.parametrize(
    ("agent", "status", "cause"), [("nobody", "404", "no agent 'nobody'"), ("", "503", "webhook")]
)
async def test_a_call_that_nobody_could_answer_is_rejected_and_logged(
    phone_server, caplog, agent, status, cause
):
    async with phone_server() as server, AsteriskCall.dial(server, agent=agent) as call:
        assert await call.outcome() == ("reject", status)
    assert cause in caplog.text and CALLER not in caplog.text
