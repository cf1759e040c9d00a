"""The host's bookkeeping, over an engine that emits scripted tokens."""

from types import SimpleNamespace

import pytest

from antiphon_engine.audio.framing import PROMPT_TOKENS, TOKEN_SAMPLES
from antiphon_engine.voxtral.decode.decoder import CROWD_HOLD_S, CROWD_STREAMS, Decoder
from antiphon_engine.voxtral.link import Command, encode_command, take_commands

CONTROL, EURO_START, EURO_END, LETTER = range(4)
PIECES = [b"", "€".encode()[:1], "€".encode()[1:], b"a"]


class ScriptedEngine:
    batch_queue = None
    preemptions = 0

    def __init__(self, tokens):
        self.scheduler = self
        self.all_token_ids = [CONTROL] * PROMPT_TOKENS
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
        return {0: SimpleNamespace(outputs=[SimpleNamespace(request_id="7")])}, True


@pytest.mark.parametrize(
    ("tokens", "texts"),
    [
        ([EURO_START, CONTROL, EURO_END, LETTER], ["", "", "€", "a"]),
        ([EURO_END, LETTER, EURO_START, LETTER], ["", "a", "", "a"]),
    ],
)
def test_text_has_whole_characters_and_no_control_token(tokens, texts):
    decoder = Decoder(ScriptedEngine(tokens), [], PIECES)
    decoder.apply(Command.AUDIO, 7, bytes(2 * (6 * TOKEN_SAMPLES + 40)))
    for step, text in enumerate(texts, 1):
        decoder.apply(Command.AUDIO, 7, bytes(2 * TOKEN_SAMPLES))
        decoder.step()
        assert decoder.report(0) == {"progress": [(7, step, text)]}


def test_in_a_crowd_partial_text_waits_briefly_and_a_final_does_not():
    decoder = Decoder(ScriptedEngine([LETTER] * 20), [], PIECES)
    for other in range(100, 100 + CROWD_STREAMS):
        decoder.apply(Command.AUDIO, other, bytes(2))
    decoder.apply(Command.AUDIO, 7, bytes(2 * (9 * TOKEN_SAMPLES + 40)))
    for _ in range(3):
        decoder.step()
        assert decoder.report(0) == {}
    assert decoder.report(CROWD_HOLD_S) == {"progress": [(7, 3, "aaa")]}
    decoder.apply(Command.END, 7)
    for _ in range(17):
        decoder.step()
    assert decoder.report(CROWD_HOLD_S) == {"progress": [(7, 20, "a" * 17)]}


@pytest.mark.parametrize("read_bytes", [1, 5, 13, 1000])
def test_commands_survive_any_cut_of_the_pipe(read_bytes):
    sent = [(Command.AUDIO, 1 << 40, b"\1\2" * 9), (Command.END, 3, b""), (Command.AUDIO, 4, b"xy")]
    pipe = b"".join(encode_command(*command) for command in sent)
    received, taken = bytearray(), []
    for start in range(0, len(pipe), read_bytes):
        received += pipe[start : start + read_bytes]
        taken += take_commands(received)
    assert (taken, received) == (sent, b"")
