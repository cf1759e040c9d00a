"""A transport that the runtime has never heard of, which plays replies itself."""

import asyncio

import pytest

from antiphon_server.session import commands, events
from antiphon_server.session.errors import Refused
from antiphon_server.session.items import ContentPart, MessageItem
from antiphon_server.session.response import ResponseOptions
from antiphon_server.session.settings import SessionSettings
from tests.support.sim_speech import speech, words
from tests.support.virtual_time import in_memory, now_s, on_virtual_time

BYTES_PER_S = 48_000


class Speaker:
    """Lets a reply run no more than a second ahead of its playing."""

    quiet_since_s = None

    def __init__(self, runner):
        self.events, self.joined, self.leave = asyncio.Queue(), asyncio.Event(), asyncio.Event()
        self._silent_at_s = 0
        runner.attach(self)

    async def run(self):
        self.joined.set()
        await self.leave.wait()

    def on_event(self, event):
        self.events.put_nowait(event)
        if isinstance(event, events.AudioDelta):
            self._silent_at_s = max(self._silent_at_s, now_s()) + len(event.audio) / BYTES_PER_S
        elif isinstance(event, events.SessionEnded):
            self.leave.set()

    async def wait_for_room(self, *, for_reply):
        if for_reply:
            await asyncio.sleep(self._silent_at_s - 1 - now_s())

    async def until(self, kind):
        async with asyncio.timeout(60):
            while not isinstance(event := await self.events.get(), kind):
                pass
        return event


async def call(service):
    runner = service.open_session(SessionSettings())
    speaker = Speaker(runner)
    await speaker.joined.wait()
    return runner, speaker


@on_virtual_time
async def test_it_paces_a_reply_and_the_history_ends_at_the_last_mark_that_came_back():
    async with in_memory() as service:
        runner, speaker = await call(service)
        await runner.submit(commands.AttachPlayer())
        asked = MessageItem("item_1", "user", [ContentPart("input_text", "sim:words=30")])
        await runner.submit(commands.CreateItem(asked))
        await runner.submit(commands.CreateResponse(ResponseOptions(runner.settings)))
        response = (await speaker.until(events.ResponseDone)).response
        assert now_s() == pytest.approx(30 * 0.2 - 1, abs=0.1)

        runner.report(commands.Played(response.id, 4000))
        await runner.submit(commands.AppendAudio(speech(words(3), 24_000).tobytes()))
        heard = await speaker.until(events.ReplyHeard)
        assert (heard.heard_ms, len(heard.text.split())) == (4000, pytest.approx(20, abs=1))
        assert (await speaker.until(events.OutputCleared)).response_id == response.id


@on_virtual_time
async def test_a_second_transport_shares_the_session_and_may_leave_it():
    async with in_memory() as service:
        runner, speaker = await call(service)
        sideband = Speaker(service.find_session(runner.id))
        await sideband.joined.wait()

        def update(**fields):
            return commands.UpdateSettings(lambda old: old.model_copy(update=fields))

        await asyncio.gather(
            runner.submit(commands.AppendAudio(speech(words(9), 24_000).tobytes())),
            runner.submit(update(instructions="Be brief.")),
            runner.submit(update(max_output_tokens=7)),
            runner.submit(commands.CommitAudio()),
        )
        assert (runner.settings.instructions, runner.settings.max_output_tokens) == ("Be brief.", 7)
        for transport in (speaker, sideband):
            assert (await transport.until(events.TranscriptCompleted)).text == words(9)
        with pytest.raises(Refused, match="no item"):
            await runner.submit(commands.DeleteItem("item_absent"))

        sideband.leave.set()
        await service.drain()
        assert (await speaker.until(events.SessionEnded)).cause == "shutdown"
        assert speaker.events.empty() and sideband.events.empty()


@on_virtual_time
async def test_a_sidebands_cancel_does_not_queue_behind_audio_that_waits_for_the_engine():
    async with in_memory({"fault": "stall", "deadline_s": 5000}) as service:
        runner, speaker = await call(service)
        audio = commands.AppendAudio(speech(words(1000), 24_000).tobytes())
        feeding = asyncio.ensure_future(runner.submit(audio))
        await asyncio.sleep(5)
        await runner.submit(commands.CreateResponse(ResponseOptions(runner.settings)))
        await runner.submit(commands.CancelResponse())
        assert (await speaker.until(events.ResponseDone)).response.status == "cancelled"
        assert now_s() == pytest.approx(5) and not feeding.done()
        runner.end(events.SessionEnded("caller_left"))
        await feeding


@on_virtual_time
async def test_ending_a_session_frees_a_command_that_waits_for_the_engine():
    async with in_memory({"fault": "stall", "deadline_s": 5000}) as service:
        runner, _ = await call(service)
        audio = commands.AppendAudio(speech(words(1000), 24_000).tobytes())
        feeding = asyncio.ensure_future(runner.submit(audio))
        await asyncio.sleep(5)
        assert not feeding.done()
        runner.end(events.SessionEnded("caller_left"))
        await asyncio.wait_for(feeding, 1)
        await service.drain()
        assert (now_s(), service.engine.stats().open_requests) == (pytest.approx(5), 0)
