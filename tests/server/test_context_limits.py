"""A caller never meets the listening limit, and meets the replying limit only as documented."""

import pytest

from antiphon_engine.audio.pcm import join
from antiphon_server.session.limits import MAX_IDLE_AUDIO_S
from antiphon_server.setup.flags import parse_config
from tests.support.backends import Backend, Reply
from tests.support.server import COMPLETED, DELTA, FAILED
from tests.support.sim_server import RATE_HZ, reply_text, simulating
from tests.support.sim_speech import silence, speech, words

VAD_ONLY = {"type": "server_vad", "create_response": False}
LIMIT = 40


def spoken(text, then_s=0):
    return join([speech(text, RATE_HZ), silence(then_s, RATE_HZ)])


async def hear(caller, audio, turn_detection):
    """The transcript of the one turn in `audio`."""
    if turn_detection is None:
        return await caller.transcribe(audio)
    await caller.say(audio)
    return (await caller.until(COMPLETED, FAILED))["transcript"]


@pytest.mark.parametrize("turn_detection", [None, VAD_ONLY], ids=["manual", "vad"])
@pytest.mark.long
async def test_two_minutes_of_silence_then_of_speech_outlast_the_context(turn_detection):
    async with (
        simulating("--max-model-len", "512") as server,
        server.connect(turn_detection=turn_detection) as caller,
    ):
        late = join([silence(120, RATE_HZ), spoken(words(5), then_s=1)])
        assert await hear(caller, late, turn_detection) == words(5)
        rollovers = await server.metric("antiphon_rollovers_total")

        caller.events.clear()
        assert await hear(caller, spoken(words(300), then_s=1), turn_detection) == words(300)
        assert "".join(event["delta"] for event in caller.all(DELTA)) == words(300)
        assert len(caller.all("input_audio_buffer.committed")) == 1
        assert await server.metric("antiphon_rollovers_total") >= rollovers + 3
        await caller.sync()


@pytest.mark.long
async def test_five_minutes_of_silence_cost_no_model_work_and_no_buffer():
    async with simulating() as server, server.connect(turn_detection=VAD_ONLY) as caller:
        assert await hear(caller, spoken(words(4), then_s=1), VAD_ONLY) == words(4)
        await caller.sync()
        recogniser = server.service.engine._recogniser
        [runner] = server.service._sessions.values()
        steps, events = recogniser.steps, len(caller.events)

        await caller.say(silence(300, RATE_HZ), chunk_bytes=48_000)
        await caller.sync()
        assert recogniser.steps == steps
        assert len(caller.events) == events + 1
        assert runner._session.pending_bytes < (MAX_IDLE_AUDIO_S + 1) * 32_000

        assert await hear(caller, spoken(words(4, 9), then_s=1), VAD_ONLY) == words(4, 9)


async def test_blanks_over_speech_are_replayed_once_and_counted():
    async with (
        simulating(fault="blanks", fault_count=1) as server,
        server.connect(turn_detection=None) as caller,
    ):
        assert await caller.transcribe(spoken(words(30))) == words(30)
        assert await server.metric("antiphon_blank_restarts_total") == 1


async def test_lasting_blanks_fail_a_turn_of_speech_but_not_one_of_silence():
    async with simulating(fault="blanks") as server, server.connect(turn_detection=None) as caller:
        assert await caller.transcribe(silence(30, RATE_HZ)) == ""
        assert await server.metric("antiphon_blank_restarts_total") == 0

        await caller.say(spoken(words(30)))
        await caller.send("input_audio_buffer.commit")
        assert (await caller.until(COMPLETED, FAILED))["error"]["code"] == "transcription_blank"
        assert await server.metric("antiphon_blank_restarts_total") == 1
        await caller.sync()


@pytest.mark.parametrize("value", ["0", "-5", "63"])
def test_a_context_too_small_for_the_prompt_and_flush_is_a_usage_error(value, capsys):
    with pytest.raises(SystemExit):
        parse_config(["--engine", "sim", "--max-model-len", value])
    assert "64" in capsys.readouterr().err


@pytest.mark.parametrize("remote", [False, True], ids=["sim", "llm_url"])
async def test_prompts_around_the_limit(remote):
    with Backend(max_model_len=LIMIT) as backend:
        backend.default_reply = Reply("You said: many more words than there is room for.")
        flags = ("--llm-url", backend.url) if remote else ("--llm-max-model-len", str(LIMIT))
        async with simulating(*flags) as server, server.connect() as caller:
            await caller.update(instructions="")
            for prompt_tokens, said in [(LIMIT - 2, "You said:"), (LIMIT - 1, "You")]:
                await caller.type(words(prompt_tokens))
                response = await caller.respond(max_output_tokens=500)
                assert response["status"] == "incomplete"
                assert response["max_output_tokens"] == 500
                assert reply_text(response) == said
                assert len(caller.reply_audio(response["id"])) == 9600 * len(said.split())
                usage = response["usage"]
                assert (usage["input_tokens"], usage["total_tokens"]) == (prompt_tokens, LIMIT)

            for prompt_tokens in (LIMIT, LIMIT + 1):
                await caller.type(words(prompt_tokens))
                response = await caller.respond()
                assert (response["status"], response["output"]) == ("failed", [])
                assert response["status_details"]["error"]["code"] == "context_length_exceeded"

            await caller.type("Still there?")
            assert (await caller.respond())["status"] == "completed"


async def test_max_output_tokens_ends_a_reply_as_incomplete():
    async with simulating() as server, server.connect() as caller:
        await caller.type("one two three")
        response = await caller.respond(max_output_tokens=3)
    assert response["status_details"]["reason"] == "max_output_tokens"
    assert (reply_text(response), response["usage"]["output_tokens"]) == ("You said: one", 3)


async def test_the_oldest_items_go_first_unless_truncation_is_disabled():
    async with simulating("--llm-max-model-len", "200") as server, server.connect() as caller:
        await caller.update(instructions="Keep this. sim:history", truncation="disabled")
        for number in range(30):
            await caller.type(f"item{number} {words(9)}")
        response = await caller.respond()
        assert response["status_details"]["error"]["code"] == "context_length_exceeded"

        await caller.update(truncation="auto")
        instructions, oldest, following, *_ = reply_text(await caller.respond()).split(" | ")
    assert instructions == "instructions: Keep this. sim:history"
    number = int(oldest.split()[1].removeprefix("item"))
    assert 10 < number < 25
    assert following.startswith(f"user: item{number + 1} ")


async def test_models_lists_the_limits_that_are_enforced():
    async with simulating("--max-model-len", "300", "--llm-max-model-len", "77") as server:
        listed = (await server.request("GET", "/v1/models")).json()["data"]
    limits = {model["role"]: model.get("max_model_len") for model in listed}
    assert limits == {"listening": 300, "language": 77, "voice": None}
    assert all(model["simulated"] for model in listed)


async def test_a_server_that_only_transcribes_lists_one_model_and_says_how_to_get_replies():
    async with (
        simulating("--transcribe-only") as server,
        server.connect(turn_detection=None) as caller,
    ):
        listed = (await server.request("GET", "/v1/models")).json()["data"]
        assert [model["role"] for model in listed] == ["listening"]
        assert await caller.transcribe(spoken(words(3))) == words(3)
        assert "--transcribe-only" in str((await caller.respond())["status_details"])
