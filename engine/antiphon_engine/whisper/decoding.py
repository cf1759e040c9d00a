"""Whisper's decoder over one encoded clip, and the search for its likeliest text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.onnx_kit.network import Network
from antiphon_engine.onnx_kit.threads import CancelToken
from antiphon_engine.onnx_kit.weights import Floats


class Decoder:
    """Runs Whisper's decoder over one clip.

    `begin` starts one beam afresh, and `extend` grows beams from it. Every call blocks.
    """

    def __init__(self, network: Network, audio: list[Floats], cancel: CancelToken) -> None:
        self._network, self._cancel = network, cancel
        self._audio = {f"audio.{slot}": part for slot, part in enumerate(audio)}
        self._past = [audio[0][:, :, :0]] * len(audio)
        self._seen = np.zeros((1, 0), bool)
        """For each beam, which entries of the past are its own."""

    def of_steps(self, first: int, end: int) -> "Decoder":
        """One that hears only that part of the audio. Values have their steps on the last axis."""
        parts = [
            audio[..., first:end] if slot % 2 else audio[:, :, first:end]
            for slot, audio in enumerate(self._audio.values())
        ]
        return Decoder(self._network, list(map(np.ascontiguousarray, parts)), self._cancel)

    def begin(self, ids: Sequence[int], asked: Sequence[int], *outputs: str) -> list[Floats]:
        """The logits that follow each of the `asked` positions, and any other `outputs`."""
        results = self._run(ids, np.tri(len(ids), dtype=bool), np.arange(0), asked, outputs)
        self._seen = np.ones((1, len(ids)), bool)
        return results

    def extend(self, parents: Sequence[int], ids: Sequence[int]) -> Floats:
        """Each new beam is one of the last ones and a token. Gives the logits that follow each."""
        inherited = self._seen[list(parents)]
        kept = np.flatnonzero(inherited.any(axis=0))
        self._seen = np.hstack([inherited[:, kept], np.eye(len(ids), dtype=bool)])
        return self._run(ids, self._seen, kept, range(len(ids)), ())[0]

    def _run(
        self,
        ids: Sequence[int],
        seen: NDArray[np.bool_],
        kept: NDArray[np.intp],
        asked: Sequence[int],
        outputs: Sequence[str],
    ) -> list[Floats]:
        inputs: dict[str, Any] = {
            "ids": np.array([ids], np.int64),
            "positions": seen.sum(axis=1) - 1,
            "mask": np.where(seen, np.float32(0), np.float32(-np.inf)),
            "kept": kept,
            "asked": np.array(asked, np.int64),
        }
        inputs |= self._audio | {f"past.{slot}": part for slot, part in enumerate(self._past)}
        present = [f"present.{slot}" for slot in range(len(self._past))]
        results = self._network.run([*present, "logits", *outputs], inputs, self._cancel)
        self._past = results[: len(present)]
        return [result[0] for result in results[len(present) :]]


@dataclass(frozen=True, slots=True)
class Beam:
    tokens: tuple[int, ...]
    logprob: float

    @property
    def avg_logprob(self) -> float:
        return self.logprob / max(1, len(self.tokens))


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    logprobs: Floats = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return logprobs


def _largest(row: Floats, count: int) -> list[int]:
    """The indexes of the largest values. For so few, this is much faster than a partition."""
    rest, places = row.copy(), []
    for _ in range(count):
        places.append(int(rest.argmax()))
        rest[places[-1]] = -np.inf
    return places


def _best(beams: list[Beam]) -> Beam:
    return max(beams, key=lambda beam: beam.avg_logprob)


def search(
    decoder: Decoder, first: Beam, logits: Floats, bans: Floats, end_id: int, width: int, cap: int
) -> Beam:
    """A beam search. `logits` follow `first`, and `bans` is added to all logits."""
    beams, ended = [first], list[Beam]()
    while True:
        logprobs = log_softmax(logits + bans)
        # One more than the width, since one of them may be the end.
        likeliest = [_largest(row, width + 1) for row in logprobs]
        choices = [
            (beam.logprob + float(logprobs[parent, token]), parent, token)
            for parent, beam in enumerate(beams)
            for token in likeliest[parent]
        ]
        parents, grown = list[int](), list[Beam]()
        for logprob, parent, token in sorted(choices, reverse=True):
            if token == end_id:
                ended.append(Beam(beams[parent].tokens, logprob))
            else:
                parents.append(parent)
                grown.append(Beam((*beams[parent].tokens, token), logprob))
            if len(grown) == width:
                break
        beams = grown
        if len(beams[0].tokens) >= cap:
            return _best(ended + beams)
        # Whisper stops at the count alone, which loses a word when worse texts end a step sooner.
        if len(ended) >= width and _best(ended).logprob >= beams[0].logprob:
            return _best(ended)
        logits = decoder.extend(parents, [beam.tokens[-1] for beam in beams])


def sample(
    decoder: Decoder,
    beam: Beam,
    logits: Floats,
    bans: Floats,
    end_id: int,
    temperature: float,
    cap: int,
) -> Beam:
    """Like `search`, but draws each token at random, as Whisper does at a temperature above 0."""
    random = np.random.default_rng()
    while True:
        [logprobs] = log_softmax(logits + bans)
        token = int((logprobs + temperature * random.gumbel(size=len(logprobs))).argmax())
        tokens = beam.tokens if token == end_id else (*beam.tokens, token)
        beam = Beam(tokens, beam.logprob + float(logprobs[token]))
        if token == end_id or len(tokens) >= cap:
            return beam
        logits = decoder.extend([0], [token])
