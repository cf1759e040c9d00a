"""A caller hears the spoken form, and reads the written one."""

import json

import numpy as np
import pytest

from antiphon_engine.audio.pcm import join
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.onnx_kit import store
from antiphon_engine.piper.voice import DEFAULT_MODEL, PiperVoice
from antiphon_server.setup.checks import examine
from antiphon_server.setup.config import Config
from tests.support.backends import Backend, Reply
from tests.support.engine_caller import started
from tests.support.server import INSTANT, serving

WRITTEN = "Call (415) 555-2671 or see [us](https://example.com/a/very/long/path) today 😀"


@pytest.mark.parametrize(
    ("flags", "given"),
    [
        ((), "Call four one five, five five five, two six seven one or see us today"),
        (("--tts-text", "written"), WRITTEN),
    ],
)
async def test_a_remote_voice_gets_the_spoken_form_and_the_caller_the_written(flags, given):
    with Backend() as backend:
        backend.replies.append(Reply(f"<think>No refund.</think> {WRITTEN}"))
        urls = ("--llm-url", backend.url, "--tts-url", backend.url)
        async with serving(*INSTANT, *urls, *flags) as server, server.connect() as caller:
            await caller.type("Hello")
            [item] = (await caller.respond())["output"]
    assert [request["input"] for request in backend.speech_requests] == [given]
    assert item["content"][0]["transcript"] == WRITTEN


@pytest.mark.parametrize(
    ("heard_words", "kept"),
    [(3, "Call"), (7, "Call (415)"), (13.2, "Call (415) 555-2671 or see")],
)
async def test_the_history_is_cut_at_the_written_word_that_was_heard(heard_words, kept):
    with Backend() as backend:
        backend.replies.append(Reply(WRITTEN))
        urls = ("--llm-url", backend.url, "--tts-url", backend.url)
        async with serving(*INSTANT, *urls) as server, server.connect() as caller:
            await caller.type("Hello")
            [item] = (await caller.respond())["output"]
            await caller.send(
                "conversation.item.truncate",
                item_id=item["id"],
                content_index=0,
                audio_end_ms=round(heard_words * 1000 * backend.default_speech.seconds_per_word),
            )
            await caller.type("Go on")
            await caller.respond()
    assert backend.chat_requests[-1]["messages"][-2] == {"role": "assistant", "content": kept}


async def test_reasoning_that_the_chat_template_opened_is_not_spoken():
    with Backend() as backend:
        backend.trial_reply = Reply("They want one word.\n</think>\n\nOK")
        backend.replies.append(Reply("Do not mention the refund. No.\n</think>\n\nHello."))
        urls = ("--llm-url", backend.url, "--tts-url", backend.url)
        async with serving(*INSTANT, *urls) as server, server.connect() as caller:
            [item] = (await caller.respond())["output"]
    assert [request["input"] for request in backend.speech_requests] == ["Hello."]
    assert item["content"][0]["transcript"] == "Hello."


async def test_a_pronunciation_file_reaches_the_voice_and_doctor_checks_it(tmp_path):
    (path := tmp_path / "words.toml").write_text('version = 1\n[words]\nNguyen = "Win"')
    with Backend() as backend:
        backend.replies.append(Reply("Ask Nguyen."))
        flags = ("--llm-url", backend.url, "--tts-url", backend.url, "--pronunciations", str(path))
        async with serving(*INSTANT, *flags) as server, server.connect() as caller:
            [item] = (await caller.respond())["output"]
    assert [request["input"] for request in backend.speech_requests] == ["Ask Win."]
    assert item["content"][0]["transcript"] == "Ask Nguyen."
    path.write_text("version = 1\n[words]\nNguyen = 1")
    findings = examine(Config(engine="sim", pronunciations=str(path)))
    finding = next(finding for finding in findings if finding.subject == "pronunciations")
    assert finding.verdict == "FAULT" and "line 3" in finding.text


async def test_an_agents_pronunciations_go_before_the_servers_and_are_its_own(tmp_path):
    (path := tmp_path / "words.toml").write_text(
        'version = 1\n[words]\nNguyen = "Win"\nZoe = "Zoh"'
    )
    (tmp_path / "clinic.yaml").write_text("pronunciations: {nguyen: new yen, Li: Lee}")
    with Backend() as backend:
        backend.default_reply = lambda _: Reply("Ask Zoe Li Nguyen.")
        flags = ("--llm-url", backend.url, "--tts-url", backend.url, "--pronunciations", str(path))
        async with serving(*INSTANT, *flags, "--agents", str(tmp_path)) as server:
            for model in ("clinic", "gpt-realtime"):
                async with server.connect(model=model) as caller:
                    await caller.respond()
    said = [request["input"] for request in backend.speech_requests]
    assert said == ["Ask Zoh Lee New yen.", "Ask Zoh Li Win."]


@pytest.fixture
def slow_german(tmp_path):
    """The default model, said to be German at half its rate, so it speaks an octave lower."""
    remote = f"en/en_US/ljspeech/medium/{DEFAULT_MODEL}.onnx"
    settings = json.loads(store.hub_file("rhasspy/piper-voices", f"{remote}.json").read_text())
    settings["audio"]["sample_rate"] //= 2
    settings |= {"language": {"code": "de_DE"}, "espeak": {"voice": "de"}}
    (tmp_path / "low.onnx").symlink_to(store.hub_file("rhasspy/piper-voices", remote))
    (tmp_path / "low.onnx.json").write_text(json.dumps(settings))
    return tmp_path


@pytest.mark.long
async def test_piper_voices_of_two_rates_are_picked_by_name_and_never_fetched(
    slow_german, monkeypatch
):
    async def high_share(name):
        samples = join([chunk async for chunk in piper.speak("Six sisters.", name, 1.0)])
        power = np.abs(np.fft.rfft(samples)) ** 2
        return power[len(power) * 6 // 10 :].sum() / power.sum()

    async with started(PiperVoice(f"{slow_german}, {DEFAULT_MODEL}", DEFAULT_MODEL)) as piper:
        monkeypatch.setattr(store, "hub_file", None)
        assert piper.rate_hz == 22_050
        assert await high_share("low") < 1e-5
        assert await high_share(DEFAULT_MODEL) > 1e-3
        assert await high_share("en_US-john-medium") > 1e-3


@pytest.mark.long
async def test_the_models_route_lists_the_voices_with_the_default_first(slow_german):
    voices = ("--tts-model", f"{DEFAULT_MODEL},{slow_german / 'low.onnx'}", "--tts-voice", "low")
    with Backend() as backend:
        async with serving("--engine", "local", "--llm-url", backend.url, *voices) as server:
            models = (await server.request("GET", "/v1/models")).json()["data"]
    assert models[-1]["voices"] == [
        {"name": "low", "language": "de-DE"},
        {"name": DEFAULT_MODEL, "language": "en-US"},
    ]


@pytest.mark.long
async def test_a_default_voice_that_is_not_listed_stops_the_start(slow_german):
    with pytest.raises(StartupError, match="Choose one of low"):
        async with started(PiperVoice(str(slow_german), "marin")):
            pass
