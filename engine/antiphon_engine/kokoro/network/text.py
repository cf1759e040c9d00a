"""The first half of Kokoro: what each phoneme is like, and how long it lasts."""

import torch
from torch import Tensor
from torch.nn import functional

from antiphon_engine.kokoro.network.layers import LEAK, Conv, LayerNorm, Linear, Span, TwoWayLstm
from antiphon_engine.kokoro.network.weights import Weights

_ALBERT_PASSES = 12
_ALBERT_HEADS = 12
_ALBERT_EPSILON = 1e-12


class _Albert:
    def __init__(self, weights: Weights) -> None:
        words, places, kinds = (
            weights.named(f"encoder.bert.embeddings.{name}_embeddings.weight")
            for name in ("word", "position", "token_type")
        )
        self._words, self._places = words.to(weights.dtype), (places + kinds[0]).to(weights.dtype)
        root = "/encoder/bert"
        layer = f"{root}/encoder/albert_layer_groups.0/albert_layers.0"
        self._embedding_norm = LayerNorm(weights, f"{root}/embeddings/LayerNorm", _ALBERT_EPSILON)
        self._entry = Linear(weights, f"{root}/encoder/embedding_hidden_mapping_in")
        self._ask = Linear(weights, *(f"{layer}/attention/{n}" for n in ("query", "key", "value")))
        self._mix = Linear(weights, f"{layer}/attention/dense")
        self._mix_norm = LayerNorm(weights, f"{layer}/attention/LayerNorm", _ALBERT_EPSILON)
        self._widen = Linear(weights, f"{layer}/ffn")
        self._narrow = Linear(weights, f"{layer}/ffn_output")
        self._pass_norm = LayerNorm(weights, f"{layer}/full_layer_layer_norm", _ALBERT_EPSILON)
        self._exit = Linear(weights, "/encoder/bert_encoder")

    def __call__(self, ids: Tensor, span: Span) -> Tensor:
        x = self._words.index_select(0, ids) + self._places[: span.rows]
        x = self._entry(self._embedding_norm(x))
        unseen = x.new_zeros(1, span.rows).masked_fill(span.padding.T, -torch.inf)
        for _ in range(_ALBERT_PASSES):
            heads = self._ask(x).view(span.rows, 3, _ALBERT_HEADS, -1)
            query, key, value = heads.permute(1, 2, 0, 3)
            # By hand, because torch's own attention may compile a kernel for each length.
            scores = torch.baddbmm(unseen, query, key.mT, alpha=query.shape[2] ** -0.5)
            found = (scores.softmax(2) @ value).transpose(0, 1).flatten(1)
            x = self._mix_norm(x + self._mix(found))
            wide = functional.gelu(self._widen(x), approximate="tanh")
            x = self._pass_norm(x + self._narrow(wide))
        return self._exit(x)


class TextModel:
    def __init__(self, weights: Weights) -> None:
        self._albert = _Albert(weights)
        root = "/encoder/predictor"
        self._prosody_layers = [
            (
                TwoWayLstm(weights, f"{root}/text_encoder/lstms.{index}"),
                weights.of(f"{root}/text_encoder/lstms.{index + 1}/fc/Gemm"),
            )
            for index in (0, 2, 4)
        ]
        self._timing_lstm = TwoWayLstm(weights, f"{root}/lstm")
        self._timing = Linear(weights, f"{root}/duration_proj/linear_layer")
        root = "/encoder/text_encoder"
        self._phonemes = weights.named("encoder.text_encoder.embedding.weight").to(weights.dtype)
        self._sound_layers = [
            (Conv.load(weights, f"{path}.0"), LayerNorm(weights, f"{path}.1"))
            for path in (f"{root}/cnn.{index}/cnn.{index}" for index in range(3))
        ]
        self._sound_lstm = TwoWayLstm(weights, f"{root}/lstm")

    def __call__(
        self, ids: Tensor, span: Span, style: Tensor, speed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each phoneme's prosody and sound side by side, and the frame at which it ends."""
        prosody = self._prosody(ids, span, style.chunk(2)[1])
        frames = self._timing(self._timing_lstm(prosody, span)).float().sigmoid().sum(1) / speed
        frames = span.masked(frames.round().clamp(min=1)[:, None])[:, 0]
        return torch.cat([prosody, self._sounds(ids, span)], 1), frames.long().cumsum(0)

    def _prosody(self, ids: Tensor, span: Span, style: Tensor) -> Tensor:
        x = self._albert(ids, span)
        styles = style.to(x.dtype).expand(span.rows, -1)
        for lstm, (matrix, bias) in self._prosody_layers:
            gain, shift = torch.addmv(bias, matrix, style).to(x.dtype).chunk(2)
            x = lstm(torch.cat([x, styles], 1), span)
            x = functional.layer_norm(x, x.shape[1:], 1 + gain, shift)
        return torch.cat([x, styles], 1)

    def _sounds(self, ids: Tensor, span: Span) -> Tensor:
        x = self._phonemes.index_select(0, ids)
        for conv, norm in self._sound_layers:
            x = functional.leaky_relu(norm(conv(span.masked(x)) + conv.bias), LEAK)
        return self._sound_lstm(x, span)
