"""The host's bookkeeping, over a model that emits scripted tokens."""

import itertools
import math

import numpy as np
import pytest

from antiphon_engine.audio.framing import TOKEN_SAMPLES, VOXTRAL_DEFAULT_FRAMING
from antiphon_engine.audio.pcm import NO_SAMPLES
from antiphon_engine.contract.parts import Progress
from antiphon_engine.voxtral.built_in import _HostedSegment
from antiphon_engine.voxtral.decode.decoder import CROWD_HOLD_S, Vocabulary
from antiphon_engine.voxtral.decode.scheduler import CROWD_STREAMS
from antiphon_engine.voxtral.messages import STEP_SEPARATOR, VoxtralKind
from tests.support.toy_voxtral import PROMPT, ToyVoxtral

CONTROL, EURO_START, EURO_END, LETTER, END_TOKEN = range(5)
PIECES = [b"", "€".encode()[:1], "€".encode()[1:], b"a", b""]


def scripted(tokens, **more):
    return ToyVoxtral(tokens, Vocabulary(PROMPT, PIECES, END_TOKEN, CONTROL), **more)


def audio_for(steps):
    return bytes(2 * VOXTRAL_DEFAULT_FRAMING.samples_heard(steps))


def letters(count):
    return [(VoxtralKind.STEPS, 7, STEP_SEPARATOR.join([b"a"] * count))]


async def outputs_of(tokens, steps_a_report):
    toy, segment = scripted(tokens), _HostedSegment(VOXTRAL_DEFAULT_FRAMING, 1024)
    segment.send = lambda kind, payload: toy.decoder.apply(kind, 7, payload)
    segment.feed(np.zeros(VOXTRAL_DEFAULT_FRAMING.samples_heard(0), np.int16))
    outputs = []
    while segment.steps < len(tokens):
        segment.feed(np.zeros(steps_a_report * TOKEN_SAMPLES, np.int16))
        for kind, _, payload in toy.run():
            segment.take(kind, payload)
        outputs.append(await anext(segment))
        while outputs[-1].decoded_samples < segment.fed_samples:
            outputs.append(await anext(segment))
    return outputs


@pytest.mark.parametrize(
    ("tokens", "texts"),
    [
        ([EURO_START, CONTROL, EURO_END, LETTER], ["", "", "€", "a"]),
        ([EURO_END, LETTER, EURO_START, LETTER], ["", "a", "", "a"]),
    ],
)
async def test_text_has_whole_characters_and_no_control_token(tokens, texts):
    assert [output.text for output in await outputs_of(tokens, 1)] == texts


async def test_words_that_arrive_together_keep_their_own_ends():
    tokens = [CONTROL, CONTROL, LETTER, LETTER, CONTROL, LETTER, CONTROL]
    assert await outputs_of(tokens, len(tokens)) == [
        Progress("aa", VOXTRAL_DEFAULT_FRAMING.samples_heard(4), 2 * TOKEN_SAMPLES),
        Progress("a", VOXTRAL_DEFAULT_FRAMING.samples_heard(6), 5 * TOKEN_SAMPLES),
        Progress("", VOXTRAL_DEFAULT_FRAMING.samples_heard(7)),
    ]


def test_end_tokens_count_in_mid_stream_and_not_in_the_flush():
    toy = scripted([END_TOKEN, LETTER, END_TOKEN] + [END_TOKEN] * 17)
    toy.decoder.apply(VoxtralKind.AUDIO, 7, audio_for(3))
    toy.decoder.apply(VoxtralKind.END, 7)
    ((_, _, payload),) = toy.run()
    assert payload.replace(STEP_SEPARATOR, b"") == b"a"
    assert toy.decoder.counts == {"end_tokens": 2}


def crowded():
    toy = scripted([CONTROL] + [LETTER] * 30, slots=2 + CROWD_STREAMS)
    for other in range(100, 100 + CROWD_STREAMS):
        toy.decoder.apply(VoxtralKind.AUDIO, other, bytes(2))
    return toy


def test_in_a_crowd_partial_text_waits_briefly_and_a_final_does_not():
    toy = crowded()
    toy.decoder.apply(VoxtralKind.AUDIO, 7, audio_for(2))
    assert toy.run() == []
    toy.now_s = CROWD_HOLD_S
    assert toy.run() == [(VoxtralKind.STEPS, 7, STEP_SEPARATOR + b"a")]
    toy.decoder.apply(VoxtralKind.END, 7)
    assert toy.run() == letters(17)


def test_a_crowds_partial_text_leaves_together():
    toy = crowded()
    for stream_id, toy.now_s in ((7, 0), (8, CROWD_HOLD_S / 2)):
        toy.decoder.apply(VoxtralKind.AUDIO, stream_id, audio_for(2))
        assert toy.run() == []
    toy.now_s = CROWD_HOLD_S
    assert sorted(stream_id for _, stream_id, _ in toy.run()) == [7, 8]
    assert toy.decoder.wait_s(toy.now_s) == math.inf


@pytest.mark.parametrize("first_samples", [40, 10_000])
def test_both_processes_count_the_same_flush_after_any_pauses(first_samples):
    moves = [("feed", 0), ("feed", 700), *(("pause", n * TOKEN_SAMPLES) for n in (0, 1, 9))]
    for script in itertools.product(moves, repeat=3):
        toy = scripted([CONTROL] * 99)
        segment = _HostedSegment(VOXTRAL_DEFAULT_FRAMING, 1024)

        def send(kind, payload, toy=toy, segment=segment):
            toy.decoder.apply(kind, 7, payload)
            for answer, _, content in toy.run():
                segment.take(answer, content)

        segment.send, first_silence = send, None
        for move, samples in (("feed", first_samples), *script):
            if move == "pause":
                segment.pause(samples)
                first_silence = samples if first_silence is None else first_silence
            elif samples:
                segment.feed(np.zeros(samples, np.int16))
                first_silence = None
            else:
                segment.feed(NO_SAMPLES)
        segment.end()
        spared_steps = min((first_silence or 0) // TOKEN_SAMPLES, 2)
        assert segment.flushed, script
        assert (
            segment.steps == VOXTRAL_DEFAULT_FRAMING.total_steps(segment.fed_samples) - spared_steps
        ), script
