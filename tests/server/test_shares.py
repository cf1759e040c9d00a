"""One team's work, whether heavy, slow or abandoned, costs another team nothing."""

import asyncio
import contextlib

import numpy as np
import pytest

from antiphon_engine.sim.voice import SimVoice
from antiphon_server.runtime.admission import upload_queue
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.runtime.admission.speech_allowance import MAX_REQUESTS_PER_KEY, SpeechAllowance
from antiphon_server.session.limits import MIB
from antiphon_server.setup.keys import ApiKey
from antiphon_server.transports.speech.transport import SpeechRequest, speak
from antiphon_server.transports.uploads import decoding
from tests.server.test_access import bearer
from tests.server.test_speech_route import FIVE_WORDS, LONG, say
from tests.server.test_upload_queue import waits  # noqa: F401
from tests.server.test_workers import fronting
from tests.support.backends import Backend
from tests.support.keys import SALES, SUPPORT, toml
from tests.support.polling import until
from tests.support.server import DEADLINE_S, serving
from tests.support.sim_speech import speech
from tests.support.spies import record_turns
from tests.support.uploads import FIRST, TWO_TURNS, sim, upload
from tests.support.virtual_time import connect, in_memory, now_s, on_virtual_time

NAMES = "default", "other"


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys.toml").write_text(toml(support=(SUPPORT, None), sales=(SALES, None)))
    return "--keys-file", str(tmp_path / "keys.toml")


@contextlib.asynccontextmanager
async def two_teams():
    """A service, and a function that reads a text aloud with a key and gives the time taken."""
    async with in_memory() as service:
        service.replace_keys({name: ApiKey(name, name, None, n) for n, name in enumerate(NAMES)})
        allowance = SpeechAllowance(service.admission)

        async def read_aloud(key_name, text=FIVE_WORDS):
            began_s = now_s()
            async with contextlib.aclosing(
                speak(service, allowance, SpeechRequest(input=text), key_name)
            ) as chunks:
                assert [chunk async for chunk in chunks]
            return now_s() - began_s

        yield service, read_aloud


@on_virtual_time
async def test_abandoned_speech_requests_delay_neither_another_team_nor_their_own():
    async with two_teams() as (service, read_aloud):
        await connect(service)
        for _ in range(50):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(read_aloud("other", LONG), 0.1)
        assert await read_aloud("default") == 0
        assert await read_aloud("other") <= 1.5


@on_virtual_time
async def test_a_team_with_all_of_its_speech_requests_leaves_another_team_its_own():
    async with two_teams() as (service, read_aloud):
        await connect(service)
        held = [asyncio.create_task(read_aloud("other", LONG)) for _ in range(MAX_REQUESTS_PER_KEY)]
        await asyncio.sleep(20)
        with pytest.raises(Unavailable, match="no room"):
            await read_aloud("other")
        assert await read_aloud("default") == 0
        for request in held:
            assert request.cancel()
        await asyncio.wait(held)


@on_virtual_time
async def test_a_voice_that_serves_in_order_holds_only_four_of_a_teams_clauses(monkeypatch):
    one_at_a_time, sim_speak = asyncio.Lock(), SimVoice.speak

    async def speak_in_order(*arguments):
        async with one_at_a_time:
            await asyncio.sleep(0.1)
        async for samples in sim_speak(*arguments):
            yield samples

    monkeypatch.setattr(SimVoice, "speak", speak_in_order)
    async with two_teams() as (_, read_aloud):
        text = FIVE_WORDS + " " + FIVE_WORDS
        held = asyncio.gather(*(read_aloud("other", text) for _ in range(MAX_REQUESTS_PER_KEY)))
        await asyncio.sleep(0.01)
        assert await read_aloud("default") < 0.1 * (4 + 1)
        assert max(await held) > 0.1 * MAX_REQUESTS_PER_KEY


@on_virtual_time
async def test_slow_replies_in_a_crowd_keep_no_one_out():
    async with in_memory() as service:
        callers = [await connect(service) for _ in range(64)]
        for caller in callers[:20]:
            await caller.respond(max_output_tokens=1)
        for caller in callers[:8]:
            await caller.update(instructions="sim:token_ms=1000")
        await asyncio.gather(*(caller.respond(max_output_tokens=1) for caller in callers))
        assert now_s() >= 1
        assert (await (await connect(service)).respond())["status"] == "completed"


@pytest.mark.long
async def test_with_workers_a_teams_speech_requests_are_still_its_own(keys):
    async with (
        fronting(*keys) as (server, _),
        server.connect(headers=bearer(SUPPORT)),
    ):
        assert server.service.admission.callers == 1 > server.service.open_sessions
        held = [
            asyncio.create_task(say(server, LONG, SALES)) for _ in range(MAX_REQUESTS_PER_KEY + 1)
        ]
        [refused], _ = await asyncio.wait(held, return_when=asyncio.FIRST_COMPLETED)
        assert refused.exception().status_code == 503
        assert (await say(server, key=SUPPORT)).content
        for request in held:
            request.cancel()
        await asyncio.wait(held)


async def test_teams_take_turns_with_their_uploads(keys, waits):  # noqa: F811
    async with serving(*sim(), *keys, "--max-sessions", "1") as server:
        turns = record_turns(server.service.engine)
        async with asyncio.TaskGroup() as tasks, server.connect(headers=bearer(SALES)):
            for key, name in [(SALES, "sales")] * 4 + [(SUPPORT, "support")] * 2:
                tasks.create_task(upload(server, speech(FIRST), headers=bearer(key), prompt=name))
                await waits.get()
    assert all(
        {turn.prompt for turn in pair} == {"sales", "support"} for pair in (turns[:2], turns[2:4])
    )


async def test_a_teams_files_are_checked_a_few_at_a_time_and_hold_up_no_other(keys, monkeypatch):
    stuck, may_go_on, survey = asyncio.Queue(), asyncio.Event(), decoding.survey

    async def slow_survey(*arguments, **options):
        if stuck.qsize() < upload_queue.CHECKS_PER_KEY:
            stuck.put_nowait(None)
            await may_go_on.wait()
        return await survey(*arguments, **options)

    monkeypatch.setattr(decoding, "survey", slow_survey)
    async with serving(*sim(), *keys) as server, asyncio.TaskGroup() as tasks:
        sent = [tasks.create_task(upload(server, headers=bearer(SALES))) for _ in range(6)]
        await until(
            lambda: asyncio.sleep(0, stuck.qsize() == upload_queue.CHECKS_PER_KEY), DEADLINE_S
        )
        assert (await upload(server, np.tile(TWO_TURNS, 3), headers=bearer(SUPPORT))).is_success
        assert not any(task.done() for task in sent)
        may_go_on.set()
    assert all(task.result().is_success for task in sent)


@on_virtual_time
async def test_a_team_that_fills_the_upload_queue_leaves_another_team_its_part():
    def fill(key_name, size_bytes):
        """How many files of that size the key gets in."""
        count = 0
        with contextlib.suppress(Unavailable):
            while True:
                queue.charge(tickets.enter_context(queue.ticket(key_name)), size_bytes)
                count += 1
        return count

    async with two_teams() as (service, _):
        for size_bytes, most in [(1, upload_queue.MAX_UPLOADS), (64 * MIB, 16)]:
            queue = upload_queue.UploadQueue(service.admission)
            with contextlib.ExitStack() as tickets:
                assert fill("other", size_bytes) == most
                assert fill("default", size_bytes) == most / 2


@pytest.mark.long
async def test_a_back_end_is_told_which_requests_can_wait():
    with Backend() as backend:
        async with serving("--llm-url", backend.url, "--tts-url", backend.url) as server:
            backend.request_headers.clear()
            async with server.connect() as caller:
                await caller.respond()
            live = len(backend.request_headers)
            await say(server)
    ranks = [headers.get("x-vllm-priority") for _, headers in backend.request_headers]
    assert live >= 2 and ranks == [None] * live + ["1"]
