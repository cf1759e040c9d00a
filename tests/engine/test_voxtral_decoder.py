"""The host's bookkeeping, over an engine that emits scripted tokens."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from antiphon_engine.audio.framing import TOKEN_SAMPLES, VOXTRAL_DEFAULT_FRAMING
from antiphon_engine.audio.pcm import NO_SAMPLES
from antiphon_engine.contract.parts import Progress
from antiphon_engine.voxtral.built_in import _HostedSegment
from antiphon_engine.voxtral.decode.decoder import CROWD_HOLD_S, CROWD_STREAMS, Decoder, Vocabulary
from antiphon_engine.voxtral.messages import STEP_SEPARATOR, VoxtralKind

CONTROL, EURO_START, EURO_END, LETTER, END_TOKEN = range(5)
PIECES = [b"", "€".encode()[:1], "€".encode()[1:], b"a", b""]


class ScriptedEngine:
    batch_queue = None
    preemptions = 0
    stepped_id = "7"

    def __init__(self, tokens):
        self.scheduler = self
        self.all_token_ids = [CONTROL] * VOXTRAL_DEFAULT_FRAMING.prompt_tokens
        self._script = iter(tokens)

    def open(self, *_):
        return self

    open_silence = gate = open

    def has_requests(self):
        return False

    def sound_tokens(self, _):
        return len(self.all_token_ids)

    def step_fn(self):
        self.all_token_ids.append(next(self._script))
        return {0: SimpleNamespace(outputs=[SimpleNamespace(request_id=self.stepped_id)])}, True


def scripted(tokens):
    vocabulary = Vocabulary([], PIECES, END_TOKEN)
    return Decoder(ScriptedEngine(tokens), vocabulary, {"slots": 1, "delay_ms": 480})


def letters(count):
    return [(VoxtralKind.STEPS, 7, STEP_SEPARATOR.join([b"a"] * count))]


async def outputs_of(tokens, steps_a_report):
    decoder, segment = scripted(tokens), _HostedSegment(VOXTRAL_DEFAULT_FRAMING, 1024)
    segment.send = lambda kind, payload: decoder.apply(kind, 7, payload)
    segment.feed(np.zeros(VOXTRAL_DEFAULT_FRAMING.samples_heard(0), np.int16))
    outputs = []
    while segment.steps < len(tokens):
        segment.feed(np.zeros(steps_a_report * TOKEN_SAMPLES, np.int16))
        for _ in range(steps_a_report):
            decoder.step()
        ((kind, _, payload),) = decoder.report(0)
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
    decoder = scripted([END_TOKEN, LETTER, END_TOKEN] + [END_TOKEN] * 17)
    decoder.apply(VoxtralKind.AUDIO, 7, bytes(2 * VOXTRAL_DEFAULT_FRAMING.samples_heard(3)))
    decoder.apply(VoxtralKind.END, 7)
    for _ in range(20):
        decoder.step()
    ((_, _, payload),) = decoder.report(0)
    assert payload.replace(STEP_SEPARATOR, b"") == b"a"
    assert decoder.counts == {"end_tokens": 2}


def test_in_a_crowd_partial_text_waits_briefly_and_a_final_does_not():
    decoder = scripted([LETTER] * 20)
    for other in range(100, 100 + CROWD_STREAMS):
        decoder.apply(VoxtralKind.AUDIO, other, bytes(2))
    decoder.apply(VoxtralKind.AUDIO, 7, bytes(2 * VOXTRAL_DEFAULT_FRAMING.samples_heard(3)))
    for _ in range(3):
        decoder.step()
        assert decoder.report(0) == []
    assert decoder.report(CROWD_HOLD_S) == letters(3)
    decoder.apply(VoxtralKind.END, 7)
    for _ in range(17):
        decoder.step()
    assert decoder.report(CROWD_HOLD_S) == letters(17)


def test_a_crowds_partial_text_leaves_together():
    decoder = scripted([LETTER] * 2)
    for stream_id in range(7, 8 + CROWD_STREAMS):
        decoder.apply(
            VoxtralKind.AUDIO, stream_id, bytes(2 * VOXTRAL_DEFAULT_FRAMING.samples_heard(1))
        )
    for decoder.engine.stepped_id, now_s in (("7", 0), ("8", CROWD_HOLD_S / 2)):
        decoder.step()
        assert decoder.report(now_s) == []
    assert sorted(stream_id for _, stream_id, _ in decoder.report(CROWD_HOLD_S)) == [7, 8]
    assert not decoder.holds_output


class PromptEngine(ScriptedEngine):
    """Computes at once all that the audio allows, and takes back what it is told to."""

    max_model_len = 1024

    def open(self, _, __, audio):
        self._audio = audio
        return self

    def rewind(self, _, position):
        del self.all_token_ids[max(position + 1, VOXTRAL_DEFAULT_FRAMING.prompt_tokens) :]

    def step_fn(self):
        self.all_token_ids += [LETTER] * (self._audio.ready_tokens + 1 - len(self.all_token_ids))
        return {0: SimpleNamespace(outputs=[SimpleNamespace(request_id="7")])}, True


@pytest.mark.parametrize("first_samples", [40, 20_000])
def test_both_processes_count_the_same_flush_after_any_pauses(first_samples):
    moves = [("feed", 0), ("feed", 700), *(("pause", n * TOKEN_SAMPLES) for n in (0, 1, 9))]
    for script in itertools.product(moves, repeat=3):
        vocabulary = Vocabulary([], PIECES, END_TOKEN)
        decoder = Decoder(PromptEngine([]), vocabulary, {"slots": 1, "delay_ms": 480})
        segment = _HostedSegment(VOXTRAL_DEFAULT_FRAMING, 1024)

        def send(kind, payload, decoder=decoder, segment=segment):
            decoder.apply(kind, 7, payload)
            decoder.step()
            for answer, _, content in decoder.report(0):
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
