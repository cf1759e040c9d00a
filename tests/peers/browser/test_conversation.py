"""Talking to the page: captions, playback, barge-in and resume."""

import asyncio
import base64

import numpy as np
import pytest

from antiphon_engine.sim import words as sim_words
from tests.peers.browser.driver import RATE_HZ, visiting
from tests.peers.browser.proxy import proxying
from tests.support.backends import Backend, Reply, Speech
from tests.support.server import DELTA, serving
from tests.support.sim_speech import words

pytestmark = pytest.mark.asyncio(loop_scope="module")

APPEND = "input_audio_buffer.append"


def ms(samples):
    return len(samples) * 1000 // RATE_HZ


def without_gaps(samples):
    return samples[samples != 0]


def assert_same_sound(played, sent):
    sent = np.trim_zeros(sent)
    assert len(played) == len(sent)
    wrong = np.flatnonzero(np.abs(played.astype(int) - sent) > 1)
    assert not len(wrong), f"{len(wrong)} samples differ, from {wrong[0]}: {played[wrong[:8]]}"


async def test_a_turn_is_captioned_answered_aloud_and_acknowledged(browser):
    async with serving() as server, visiting(browser, server.url, record=True) as visitor:
        await visitor.start()
        await visitor.say(words(4))
        assert await visitor.caption("user") == words(4)
        assert await visitor.caption("assistant") == f"You said: {words(4)}."
        await visitor.until("response.done")
        reply = visitor.reply_audio()
        await visitor.until("playback.acknowledged", lambda e: e["committed_ms"] == ms(reply))
        assert_same_sound(without_gaps(await visitor.loudspeaker()), without_gaps(reply))
        acks = [event["played_ms"] for event in visitor.all("playback.ack")]
        assert acks == sorted(acks)
        # Both count from the end of speech, so they include the silence that ended the turn.
        assert 0.5 <= await visitor.delay_s("user") < await visitor.delay_s("assistant")
        await visitor.stop()
        assert await visitor.page.locator("s").count() == 0
        assert not visitor.all("error")


async def test_a_voice_that_stalls_after_its_first_chunk_leaves_no_gap(browser):
    with Backend() as backend:
        backend.default_reply = Reply("One two three four.")
        backend.default_speech = Speech(seconds_per_word=0.08, chunk_s=0.08, stall_after=1)
        async with (
            serving("--llm-url", backend.url, "--tts-url", backend.url) as server,
            visiting(browser, server.url, record=True) as visitor,
        ):
            await visitor.start()
            await visitor.say(words(2))
            # The stall is timed on the page's audio clock, where a busy machine cannot hide it.
            await visitor.until("response.output_audio.delta")
            await visitor.loudspeaker(wait_s=0.2)
            assert ms(visitor.reply_audio()) <= 80
            backend.release()
            await visitor.until("playback.acknowledged", lambda e: e["played_ms"] == 320)
            assert_same_sound(await visitor.loudspeaker(), visitor.reply_audio())


async def test_a_reply_starts_before_it_is_complete_and_survives_running_dry(browser):
    with Backend() as backend:
        backend.default_reply = Reply("One two three four.")
        backend.default_speech = Speech(chunk_s=0.1, stall_after=6)
        async with (
            serving("--llm-url", backend.url, "--tts-url", backend.url) as server,
            visiting(browser, server.url, record=True) as visitor,
        ):
            await visitor.start()
            await visitor.say(words(2))
            assert (await visitor.until("playback.ack"))["played_ms"] <= 600
            await visitor.loudspeaker()
            backend.release()
            await visitor.until("playback.acknowledged", lambda e: e["played_ms"] == 1000)
            played = await visitor.loudspeaker()
            assert ms(played) > 1100
            assert_same_sound(without_gaps(played), without_gaps(visitor.reply_audio()))


async def test_a_backchannel_lowers_the_volume_and_the_reply_goes_on(browser, monkeypatch):
    monkeypatch.setattr(sim_words, "VOCABULARY", (*sim_words.VOCABULARY[:-1], "okay"))
    with Backend() as backend:
        backend.default_reply = Reply(words(60))
        async with (
            serving("--llm-url", backend.url) as server,
            visiting(browser, server.url, record=True) as visitor,
        ):
            await visitor.start()
            await visitor.say(words(2))
            await visitor.until("playback.ack")
            await visitor.say(words(1, start=-1))
            await visitor.until("input_audio_buffer.overlap_dismissed")
            played = np.trim_zeros(await visitor.loudspeaker(wait_s=1), "f")
            word_samples = RATE_HZ // 5
            blocks = played[: len(played) // word_samples * word_samples].reshape(-1, word_samples)
            volumes = np.abs(blocks).max(axis=1) / np.abs(played).max()
            assert (volumes.min(), volumes[-1]) == pytest.approx((0.3, 1), abs=0.05)
            assert len(visitor.all("input_audio_buffer.speech_started")) == 1


async def test_barge_in_stops_the_sound_and_strikes_the_unheard_words(browser):
    story = " ".join(f"{words(8, start)}." for start in range(0, 120, 8))
    with Backend() as backend:
        # Later turns get no reply, so the recording holds only the story.
        backend.default_reply = lambda chat: Reply(
            story if chat["messages"][-1]["content"] == words(2) else ""
        )
        async with (
            serving("--llm-url", backend.url) as server,
            visiting(browser, server.url, record=True) as visitor,
        ):
            await visitor.start()
            await visitor.say(words(2))
            await visitor.until("response.done")
            await visitor.until("playback.ack", lambda e: e["played_ms"] >= 600)
            await visitor.say(words(2, start=20))
            cut_ms = (await visitor.until("conversation.item.truncated"))["audio_end_ms"]
            sounded_ms = np.count_nonzero(await visitor.loudspeaker(wait_s=1)) * 1000 / RATE_HZ
            # What was still on its way to the loudspeaker does not count as played.
            assert -30 < sounded_ms - cut_ms < 300

            unheard = await visitor.page.locator("s").text_content()
            assert await visitor.caption("assistant") == story
            heard = story.removesuffix(unheard).strip()
            assert abs(len(heard.split()) - cut_ms / 200) <= 2
            assert f"Assistant: {heard} [not heard: {unheard}]\n" in await visitor.transcript()

            await visitor.say(words(1, start=40))
            await backend.until(
                lambda: words(1, 40) in str(backend.chat_requests[-1]["messages"][-1])
            )
            history = backend.chat_requests[-1]["messages"]
            assert [m["content"] for m in history if m["role"] == "assistant"] == [heard]


async def test_nothing_is_acknowledged_while_the_audio_clock_stands_still(browser):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.page.evaluate(
            """() => {
                const start = AudioBufferSourceNode.prototype.start;
                AudioBufferSourceNode.prototype.start = function (when) {
                    if (when) this.context.suspend();
                    start.call(this, when);
                };
                AudioContext.prototype.resume = () => {};
            }"""
        )
        await visitor.start()
        await visitor.say(words(2))
        await visitor.until("response.done")
        await visitor.say(np.zeros(RATE_HZ, np.int16))
        await visitor.page.keyboard.press("Escape")
        assert (await visitor.until("conversation.item.truncated"))["audio_end_ms"] < 200
        assert await visitor.page.locator("s").text_content() == f"You said: {words(2)}."


async def test_markup_in_a_reply_is_shown_as_text(browser):
    markup = '<img src=x onerror="document.title=1"> <b>bold</b> &amp; <script>1</script> end.'
    with Backend() as backend:
        backend.default_reply = Reply(f"{markup} {words(60)}")
        async with (
            serving("--llm-url", backend.url) as server,
            visiting(browser, server.url, bypass_csp=True) as visitor,
        ):
            await visitor.start()
            await visitor.say(words(2))
            assert (await visitor.caption("assistant")).startswith(markup)
            await visitor.stop()
            assert (await visitor.caption("assistant")).startswith(markup)
            inside = visitor.captions("assistant").locator("p *")
            assert await inside.evaluate_all("nodes => nodes.map((n) => n.localName)") == ["s"]
            assert await visitor.page.title() == "Antiphon"


async def test_a_dropped_socket_resumes_with_nothing_lost_or_doubled(browser):
    async with (
        serving("--api-key", "secret", "--sim-options", '{"voice_pace": 0.5}') as server,
        proxying(server) as proxy,
        visiting(browser, proxy.url) as visitor,
    ):
        await visitor.page.get_by_label("API key").fill("secret")
        await visitor.button("Use key").click()
        await visitor.start()
        speaking = asyncio.create_task(visitor.say(words(12)))
        await visitor.until(DELTA)
        proxy.go_silent()
        sent_before = len(visitor.all(APPEND))
        await visitor.until(APPEND, lambda _: len(visitor.all(APPEND)) > sent_before + 25)
        proxy.cut()
        await speaking
        await visitor.until("response.output_audio.delta")
        proxy.cut()
        await visitor.until("session.resumed", lambda _: len(visitor.all("session.resumed")) == 2)
        await visitor.until("playback.acknowledged", lambda e: e["played_ms"] == 14 * 200)
        await visitor.stop()
        assert (
            await visitor.transcript() == f"You: {words(12)}\nAssistant: You said: {words(12)}.\n"
        )
        assert ms(visitor.reply_audio()) == 14 * 200
        assert len(visitor.all("session.created")) == 1
        assert not visitor.all("error")


async def test_a_socket_that_goes_silent_is_replaced(browser):
    async with (
        serving(ping_s=600) as server,
        proxying(server) as proxy,
        visiting(browser, proxy.url) as visitor,
    ):
        await visitor.start()
        proxy.go_silent()
        await visitor.say(words(3))
        await visitor.page.evaluate(
            "() => { const now = performance.now.bind(performance);"
            " performance.now = () => now() + 20_000; }"
        )
        assert await visitor.caption("user") == words(3)
        assert visitor.all("session.resumed")


@pytest.mark.parametrize("device_rate_hz", [16_000, 44_100, 48_000])
async def test_any_device_rate_reaches_the_server_at_the_same_pitch(browser, device_rate_hz):
    async with serving() as server, visiting(browser, server.url) as visitor:
        await visitor.page.evaluate(
            """(sampleRate) => {
                window.AudioContext = class extends AudioContext {
                    constructor(options) { super({ sampleRate, ...options }); }
                };
            }""",
            device_rate_hz,
        )
        await visitor.start()
        times = np.arange(RATE_HZ // 2) / RATE_HZ
        await visitor.say((8000 * np.sin(2 * np.pi * 1000 * times)).astype(np.int16))
        await visitor.stop()
        audio = b"".join(base64.b64decode(event["audio"]) for event in visitor.all(APPEND))
        tone = np.trim_zeros(np.frombuffer(audio, np.int16))[: RATE_HZ // 4]
        amplitudes = np.abs(np.fft.rfft(tone)) * 2 / len(tone)
        assert amplitudes[1000 // 4] == pytest.approx(8000, rel=0.05)
