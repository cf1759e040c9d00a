"""Which passes the decoder runs, and that none of them changes a token."""

import itertools
import random
from collections import defaultdict

import pytest

from antiphon_engine.audio.framing import TOKEN_SAMPLES
from antiphon_engine.host.messages import HostKind
from antiphon_engine.voxtral.decode.scheduler import CHEAP_ROWS, CROWD_STREAMS, TICK_S
from antiphon_engine.voxtral.messages import SAMPLE_COUNT, STEP_SEPARATOR, VoxtralKind
from tests.support.toy_voxtral import FRAMING, PAD, ToyVoxtral, single_steps

FIRST_STEP = bytes(2 * FRAMING.samples_heard(1))
TOKEN = bytes(2 * TOKEN_SAMPLES)


def texts_in(news):
    texts = defaultdict(bytes)
    for kind, stream_id, payload in news:
        if kind == VoxtralKind.STEPS:
            texts[stream_id] += payload.replace(STEP_SEPARATOR, b"")
    return texts


def rows_by_stream(spans):
    return {span.stream.stream_id: span.rows for span in spans}


@pytest.mark.parametrize("blocks", [9999, 24])
@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_audio_pauses_and_passes_gives_the_tokens_of_single_steps(seed, blocks):
    """Stream 0 fills its context. Audio also comes while the flush that it undoes is under way."""
    rng, toy = random.Random(seed), ToyVoxtral(blocks=blocks, max_model_len=160)
    decoder, free_blocks, most = toy.decoder, toy.pool.free_blocks, FRAMING.max_segment_samples(160)
    said = [rng.randbytes(2 * n) for n in (most, *(rng.randrange(1, most) for _ in range(4)))]
    sent, news, unfinished = [0] * len(said), [], set(range(len(said)))
    decoder.apply(VoxtralKind.BACKGROUND, 1)
    while unfinished:
        n = rng.choice(sorted(unfinished))
        chunk = said[n][sent[n] : sent[n] + 2 * rng.choice([1, 1280, 3000, 30_000])]
        sent[n] += len(chunk)
        decoder.apply(VoxtralKind.AUDIO if chunk else VoxtralKind.END, n, chunk)
        if not chunk:
            unfinished.remove(n)
        else:
            for kind in rng.choices([VoxtralKind.PAUSE, VoxtralKind.EXPECT_PAUSE], k=2):
                if rng.random() < 0.4:
                    decoder.apply(kind, n, SAMPLE_COUNT.pack(0))
        for _ in range(rng.randrange(9)):
            toy.now_s += 0.01
            decoder.step(toy.now_s)
            news += decoder.report(toy.now_s)
    news += toy.finish()

    assert texts_in(news) == dict(enumerate(map(single_steps, said)))
    drafts = [(n, payload) for kind, n, payload in news if kind == VoxtralKind.DRAFT]
    for n, payload in drafts[:: 1 + len(drafts) // 4]:
        (samples,) = SAMPLE_COUNT.unpack_from(payload)
        assert payload[SAMPLE_COUNT.size :] == single_steps(said[n][: 2 * samples])
    assert drafts and bool(decoder.counts["preemptions"]) == (blocks == 24)
    for n in range(len(said)):
        decoder.apply(HostKind.CLOSE, n)
    assert toy.pool.free_blocks == free_blocks


@pytest.mark.parametrize(("words", "passes"), [(0, 1), (4, 5), (17, 17)])
def test_a_flush_is_encoded_once_and_takes_a_pass_more_than_it_has_words(words, passes):
    toy = ToyVoxtral([PAD] + [7] * words + [PAD] * (17 - words))
    toy.decoder.apply(VoxtralKind.AUDIO, 0, FIRST_STEP)
    toy.run()
    toy.passes.clear()
    toy.decoder.apply(VoxtralKind.END, 0)
    assert texts_in(toy.run())[0] == b" w7" * words
    assert [bool(each.encode) for each in toy.passes] == [True] + [False] * (passes - 1)


def test_guesses_in_a_crowd_of_flushes_add_only_cheap_rows_and_are_shared_evenly():
    toy = ToyVoxtral([7] * 18, slots=32)
    for n in range(32):
        toy.decoder.apply(VoxtralKind.AUDIO, n, FIRST_STEP)
    toy.finish()
    toy.passes.clear()
    for n in range(32):
        toy.decoder.apply(VoxtralKind.END, n)
    toy.run()
    assert len(toy.passes) == 17
    assert {span.rows for span in toy.passes[0].decode} == {1 + CHEAP_ROWS // 32}


def crowd(streams):
    toy = ToyVoxtral([PAD] * 99, slots=streams + 1)
    for n in range(streams):
        toy.decoder.apply(VoxtralKind.AUDIO, n, FIRST_STEP)
    toy.finish()
    toy.passes.clear()
    return toy


def test_a_lone_callers_audio_never_waits():
    toy = crowd(1)
    toy.decoder.apply(VoxtralKind.AUDIO, 0, TOKEN)
    assert toy.run() == [(VoxtralKind.STEPS, 0, b"")]


def test_a_crowd_shares_a_pass_for_each_tick():
    toy = crowd(20)
    for n in itertools.chain(range(20), range(20)):
        toy.now_s += TICK_S / 19.9
        toy.decoder.apply(VoxtralKind.AUDIO, n, TOKEN)
        toy.run()
    assert [len(each.decode) for each in toy.passes] == [20, 20]


@pytest.mark.parametrize("message", [(VoxtralKind.END, 1), (VoxtralKind.AUDIO, 1, TOKEN * 10)])
def test_a_flush_or_a_backlog_does_not_wait_for_the_tick_and_others_come_along(message):
    toy = crowd(20)
    toy.decoder.apply(VoxtralKind.AUDIO, 0, TOKEN)
    assert toy.run() == []
    toy.decoder.apply(*message)
    assert texts_in(toy.run()).keys() == {0, 1}


def test_between_ticks_a_flushs_later_passes_leave_out_the_encoder():
    toy = ToyVoxtral([PAD, 7, 7] + [PAD] * 96, slots=21)
    for n in range(20):
        toy.decoder.apply(VoxtralKind.AUDIO, n, FIRST_STEP)
    toy.finish()
    toy.passes.clear()
    toy.decoder.apply(VoxtralKind.END, 1)
    toy.run_pass()
    toy.decoder.apply(VoxtralKind.AUDIO, 0, TOKEN)
    assert 0 not in texts_in(toy.run())
    assert texts_in(toy.finish()) == {0: b" w7"}
    assert [list(rows_by_stream(each.encode)) for each in toy.passes] == [[1], [], [], [0]]


def test_in_a_large_crowd_a_stream_is_encoded_two_tokens_at_a_time():
    toy = crowd(CROWD_STREAMS)
    toy.decoder.apply(VoxtralKind.AUDIO, -1, bytes(2))
    for _ in range(4):
        toy.decoder.apply(VoxtralKind.AUDIO, 0, TOKEN)
        toy.finish()
    assert [rows_by_stream(each.encode) for each in toy.passes] == [{0: 2}, {0: 2}]


LAST_WORDS = [PAD] * 4 + [5, 6, PAD, 7, 8]


def expecting_a_pause(streams):
    toy = ToyVoxtral(LAST_WORDS + [PAD] * 90)
    for n in range(streams):
        toy.decoder.apply(VoxtralKind.AUDIO, n, FIRST_STEP)
    toy.finish()
    toy.passes.clear()
    toy.decoder.apply(VoxtralKind.EXPECT_PAUSE, 0)
    return toy


@pytest.mark.parametrize(("trial_passes", "passes_left"), [(0, 5), (2, 3), (4, 1), (5, 1)])
@pytest.mark.parametrize("last_is_under_way", [False, True])
def test_a_flush_goes_on_from_where_its_trial_came_to(trial_passes, passes_left, last_is_under_way):
    toy = expecting_a_pause(2)
    for _ in range(2 * trial_passes - last_is_under_way):
        toy.decoder.step(toy.now_s)
    toy.decoder.apply(VoxtralKind.AUDIO, 0, TOKEN * 2)
    toy.decoder.apply(VoxtralKind.PAUSE, 0, SAMPLE_COUNT.pack(0))
    drafts = [payload for kind, _, payload in toy.finish() if kind == VoxtralKind.DRAFT]
    assert [draft[SAMPLE_COUNT.size :] for draft in drafts] == [b" w5 w6 w7 w8"]
    assert len(toy.passes) == trial_passes + passes_left


def test_a_trial_gives_no_text_and_a_lone_caller_has_none():
    for streams, passes in ((1, 0), (2, 5)):
        toy = expecting_a_pause(streams)
        assert toy.finish() == []
        assert len(toy.passes) == passes


def test_a_trial_is_given_up_when_its_caller_goes_on():
    toy = expecting_a_pause(2)
    toy.run_pass()
    toy.decoder.apply(VoxtralKind.AUDIO, 0, TOKEN * 4)
    assert texts_in(toy.finish()) == {0: b" w5"}
    assert [rows_by_stream(each.decode) for each in toy.passes[1:]] == [{0: 4}]


def test_a_whole_crowd_may_start_one_trial_and_end_the_next_during_a_single_pass():
    streams = 600
    toy = ToyVoxtral([7] * 99, slots=streams)
    for kind, payload in ((VoxtralKind.AUDIO, bytes(2)), (VoxtralKind.EXPECT_PAUSE, b"")):
        for n in range(streams):
            toy.decoder.apply(kind, n, payload)
    toy.decoder.step(toy.now_s)
    for n, kind in itertools.product(range(streams), (VoxtralKind.EXPECT_PAUSE, VoxtralKind.END)):
        toy.decoder.apply(kind, n)
    toy.run_pass()
    assert [(s.stream.is_trial, s.stream.audio.flushing) for s in toy.passes[-1].decode] == [
        (False, True)
    ] * streams


def test_a_file_waits_for_a_crowds_tick_and_gets_only_cheap_rows():
    toy = crowd(CHEAP_ROWS)
    toy.decoder.apply(VoxtralKind.BACKGROUND, -1)
    toy.decoder.apply(VoxtralKind.AUDIO, -1, TOKEN * 50)
    toy.decoder.apply(VoxtralKind.END, -1)
    for n in range(CHEAP_ROWS):
        toy.decoder.apply(VoxtralKind.AUDIO, n, TOKEN)
    assert toy.run() == []
    toy.finish()
    assert [rows_by_stream(each.encode)[-1] for each in toy.passes[:2]] == [1, 19]


@pytest.mark.parametrize(
    ("first_kind", "told"), [(VoxtralKind.AUDIO, [0, 1]), (VoxtralKind.BACKGROUND, [1])]
)
def test_a_wait_for_the_cache_is_told_once_a_second_and_a_files_not_to_callers(first_kind, told):
    toy = ToyVoxtral(blocks=12)
    toy.decoder.apply(VoxtralKind.AUDIO, 0, TOKEN * 40)
    toy.decoder.apply(first_kind, 1)
    toy.decoder.apply(VoxtralKind.AUDIO, 1, TOKEN * 40)
    assert [n for kind, n, _ in toy.finish() if kind == VoxtralKind.CACHE_FULL] == told
    assert toy.decoder.counts["preemptions"] == 0


@pytest.mark.parametrize("first_kind", [VoxtralKind.BACKGROUND, VoxtralKind.AUDIO])
def test_a_full_cache_serves_a_flush_first_and_a_caller_before_a_file(first_kind):
    toy = ToyVoxtral(blocks=12)
    toy.decoder.apply(first_kind, 0)
    toy.decoder.apply(VoxtralKind.AUDIO, 0, TOKEN * 40)
    toy.finish()
    toy.decoder.apply(VoxtralKind.AUDIO, 1, TOKEN * 40)
    assert (1 in texts_in(toy.finish())) == (first_kind == VoxtralKind.BACKGROUND)
    toy.decoder.apply(VoxtralKind.END, 1)
    assert 1 in texts_in(toy.finish())
    assert toy.decoder.counts["preemptions"] == 1
