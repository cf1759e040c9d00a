import numpy as np

from antiphon_engine.whisper.decoding import Beam, search

LETTERS = ".abcd"
END = 0


class ScriptedDecoder:
    """`odds` gives the chance of each letter after a text. Any other text ends."""

    def __init__(self, odds):
        self._odds, self._texts = odds, [""]

    def logits(self):
        rows = [self._odds.get(text, {".": 1}) for text in self._texts]
        return np.log([[row.get(letter, 1e-9) for letter in LETTERS] for row in rows])

    def extend(self, parents, ids):
        self._texts = [self._texts[p] + LETTERS[n] for p, n in zip(parents, ids, strict=True)]
        return self.logits()


def found(odds, cap=20):
    decoder = ScriptedDecoder(odds)
    best = search(decoder, Beam((), 0), decoder.logits(), np.zeros(len(LETTERS)), END, 2, cap)
    return "".join(LETTERS[token] for token in best.tokens)


def test_the_likeliest_text_need_not_begin_with_the_likeliest_token():
    odds = {"": {"a": 0.6, "b": 0.4}, "a": {"b": 0.4, "c": 0.3, "d": 0.3}, "b": {"c": 1}}
    assert found(odds) == "bc"


def test_worse_texts_that_end_sooner_do_not_end_the_search():
    odds = {"": {"a": 0.8, "b": 0.2}, "b": {".": 0.6, "c": 0.4}}
    assert found(odds | {"a": {"b": 1}, "ab": {"c": 1}, "abc": {"d": 1}}) == "abcd"


def test_a_text_that_never_ends_is_cut_at_the_cap():
    assert found({"a" * length: {"a": 1} for length in range(9)}, cap=5) == "aaaaa"
