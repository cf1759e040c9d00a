"""The MiniCPM-o engine's own rules. It meets vLLM-Omni in tests/peers/omni."""

import base64
import socket

import numpy as np
import pytest

from antiphon_engine.audio.pcm import NO_SAMPLES
from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.errors import BackendError, StartupError
from antiphon_engine.minicpm import MiniCpmEngine, media
from antiphon_engine.minicpm.context import ContextWindow
from antiphon_engine.minicpm.unit_scheduler import LISTENS_AS_ANSWER, LULL_S, UNIT_S, UnitScheduler
from antiphon_engine.minicpm.units import SILENCE, UNIT_SAMPLES, TurnUnits, Unit
from antiphon_engine.minicpm.upstream import Address, Upstream
from antiphon_engine.sim import build_simulator
from tests.support.engine_caller import started
from tests.support.images import picture


def add_turn(scheduler, seconds, commit=True):
    turn = TurnUnits()
    scheduler.add(turn)
    turn.push(np.ones(round(seconds * UNIT_SAMPLES), np.int16))
    if commit:
        turn.commit()
    return turn


def listen_to_all(scheduler, asked):
    units = []
    while unit := scheduler.next_unit(0, asked=asked):
        assert scheduler.next_unit(0, asked=asked) is None, "one unit at a time"
        units.append(unit)
        scheduler.listened()
    return units


@pytest.mark.parametrize("chunk", [1, 3200, 16_001, 50_000])
@pytest.mark.parametrize("length", [0, 1, 16_000, 35_000])
def test_a_turn_is_cut_into_whole_units_and_padded_once(length, chunk):
    samples = (1 + np.arange(length) % 999).astype(np.int16)
    turn = TurnUnits()
    for start in range(0, length, chunk):
        turn.push(samples[start : start + chunk])
    turn.commit()
    assert [len(unit.samples) for unit in turn.waiting] == [16_000] * -(-length // 16_000)
    sent = np.concatenate([NO_SAMPLES, *(unit.samples for unit in turn.waiting)])
    assert np.array_equal(sent[:length], samples) and not sent[length:].any()


def test_silence_is_supplied_only_while_a_reply_is_asked_for():
    scheduler = UnitScheduler()
    add_turn(scheduler, 1.4)
    assert len(listen_to_all(scheduler, asked=False)) == 2
    assert not scheduler.settled
    assert listen_to_all(scheduler, asked=True) == [SILENCE] * LISTENS_AS_ANSWER
    assert scheduler.settled


def test_silence_enters_an_open_turn_only_after_a_lull():
    scheduler = UnitScheduler()
    add_turn(scheduler, 1)
    add_turn(scheduler, 1.5, commit=False)
    assert len(listen_to_all(scheduler, asked=True)) == 2
    assert scheduler.next_unit(LULL_S, asked=True) is SILENCE


def test_a_unit_that_a_speaking_model_leaves_unanswered_holds_the_next_for_one_second():
    scheduler = UnitScheduler()
    add_turn(scheduler, 2)
    scheduler.began_reply(0)
    assert scheduler.next_unit(0, asked=False)
    assert scheduler.next_unit(UNIT_S / 2, asked=False) is None
    assert scheduler.next_unit(UNIT_S, asked=False)


@pytest.mark.parametrize(("then", "muted"), [(None, True), ("asks", False), ("speaks", False)])
def test_a_reply_cancelled_before_it_begins_is_muted_unless_the_caller_goes_on(then, muted):
    scheduler = UnitScheduler()
    add_turn(scheduler, 2)
    scheduler.withdraw_request()
    if then == "asks":
        scheduler.renew_request()
    if then == "speaks":
        add_turn(scheduler, 1)
    listen_to_all(scheduler, asked=False)
    scheduler.began_reply(0)
    assert scheduler.muted == muted


def test_each_second_of_a_reply_is_counted_once_whoever_supplied_its_unit():
    ours, theirs = ContextWindow(4096, "", 0), ContextWindow(4096, "", 0)
    for window in (ours, theirs):
        window.add_unit(SILENCE)
        window.begin_reply()
        window.add_speech("One", 1)
    ours.add_unit(SILENCE)
    for window in (ours, theirs):
        window.add_speech("two", 1)
    assert ours.tokens == theirs.tokens == ContextWindow(4096, "", 0).tokens + 2 * (13 + 3)


def test_images_fill_the_context():
    window = ContextWindow(1024, "", 0)
    for _ in range(11):
        window.add_unit(Unit(SILENCE.samples, ("frame",)))
    assert window.slides == 0
    window.add_unit(Unit(SILENCE.samples, ("frame",)))
    assert (window.slides, window.tokens) == (1, window.low_tokens)


@pytest.mark.parametrize("uri", ["voice.wav", "data:audio/wav,RIFF", "data:audio/wav;base64,A"])
def test_only_audio_that_is_in_the_uri_is_a_voice(uri):
    with pytest.raises(BackendError, match="ref_audio cannot be used"):
        media.read_voice(uri)


def test_images_that_upstream_would_choke_on_are_found():
    good = (picture(9), picture(9, "mjpeg"))
    assert media.image_fault(good) is None
    cut_short = [base64.b64encode(base64.b64decode(image)[:60]).decode() for image in good]
    for bad in [*cut_short, "", "not base64", picture(0, side=4001)]:
        assert "not a readable" in media.image_fault((bad,))


@pytest.mark.parametrize(
    ("url", "root"),
    [
        ("ws://omni:8099", "://omni:8099"),
        ("http://omni:8099/v1/", "://omni:8099"),
        ("ws://omni:8099/v1/duplex", "://omni:8099"),
        ("wss://omni/gpu0/v1/realtime?duplex=1", "s://omni/gpu0"),
    ],
)
def test_any_usual_form_of_the_url_names_the_same_server(url, root):
    address = Address.parse(url)
    assert address.http_url == f"http{root}"
    assert address.socket_url == f"ws{root}/v1/realtime?duplex=1&autostart=0"


@pytest.mark.parametrize("url", ["omni:8099", "ws://", "ws://omni:port"])
def test_a_bad_url_names_its_flag(url):
    with pytest.raises(StartupError, match="--omni-url"):
        Address.parse(url)


async def test_a_server_that_is_down_is_named_at_the_start_and_to_a_caller():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{not_listening.getsockname()[1]}"
        transcriber = build_simulator(None, None, {}, VoiceDetector())
        engine = MiniCpmEngine(f"ws://name:secret@{host}", None, None, None, transcriber)
        with pytest.raises(StartupError, match=f"vLLM-Omni at {host} did not list"):
            async with started(engine):
                pass
        upstream = Upstream(Address.parse(f"ws://{host}"))
        with pytest.raises(BackendError, match="vLLM-Omni cannot be reached"):
            await upstream.open("m", "", media.default_voice(), ContextWindow(1024, "", 0))
        await upstream.aclose()
