"""Runs passes on the model and the KV cache that vLLM has loaded.

vLLM's own loop runs the encoder and the decoder together, and keeps to CUDA graphs only for one
token a stream. Here they are two stages, each with graphs for any mix of spans. So audio is
encoded once, however many passes its tokens take.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from antiphon_engine.audio.framing import Framing
from antiphon_engine.host.cuda_graphs import Graphs
from antiphon_engine.voxtral.decode.batch import BatchLayout, LayerGroup, Rows
from antiphon_engine.voxtral.decode.blocks import BlockPool
from antiphon_engine.voxtral.decode.scheduler import Pass, longest_span
from antiphon_engine.voxtral.decode.stem import Stem
from antiphon_engine.voxtral.decode.stream import Span
from antiphon_engine.voxtral.decode.stream_audio import WINDOW_SAMPLES


def graph_sizes(max_rows: int) -> list[int]:
    """Padding is nearly free up to 64 rows, where a pass only waits for the weights. Past that,
    four sizes for each doubling keep it under a fifth of a batch."""
    sizes = {1, 2, 4, 8, 16, 24, 32, 48, max_rows}
    for power in range(6, max_rows.bit_length()):
        sizes.update(range(1 << power, 2 << power, 1 << (power - 2)))
    return sorted(size for size in sizes if size <= max_rows)


class _Stage:
    """The encoder or the decoder. Once captured, it pads each batch to the next graph's size."""

    def __init__(
        self, layout: BatchLayout, forward: Callable[..., tuple[Tensor, ...]], max_streams: int
    ) -> None:
        self._layout = layout
        self._forward = forward
        self._max_streams = max_streams
        self._sizes: Sequence[int] = ()

    def capture(
        self, sizes: Sequence[int], more: list[Tensor], stream: Any, pool: tuple[int, int]
    ) -> None:
        """`more` has examples of what `forward` takes after its rows."""
        length = sum(self._layout.sizes(sizes[-1], self._max_streams))
        empty = torch.zeros(length, dtype=torch.int32, device="cuda")
        self._graphs = Graphs(self._run_padded, sizes, [empty, *more], stream, pool)
        self._sizes = sizes

    def __call__(
        self, spans: Sequence[Span], tokens: Sequence[int], device: torch.device, *more: Tensor
    ) -> tuple[Tensor, ...]:
        rows = sum(span.rows for span in spans)
        if not self._sizes:
            inputs = self._layout.pack(spans, tokens, rows, len(spans)), *more
            return self._run(rows, len(spans), *(each.to(device) for each in inputs))
        rows = self._sizes[bisect_left(self._sizes, rows)]
        inputs = self._layout.pack(spans, tokens, rows, min(rows, self._max_streams)), *more
        return self._graphs(rows, *(each.pin_memory() for each in inputs))

    def _run_padded(self, rows: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._run(rows, min(rows, self._max_streams), *inputs)

    def _run(self, rows: int, streams: int, packed: Tensor, *more: Tensor) -> tuple[Tensor, ...]:
        with self._layout.unpacked(packed, rows, streams) as batch:
            return self._forward(batch, *(each[:rows] for each in more))


class ModelRunner:
    """A `PassRunner`. `loaded` is vLLM's model runner, which is not used again."""

    @torch.inference_mode()
    def __init__(self, loaded: Any, pool: BlockPool, framing: Framing, pad: int) -> None:
        self._model = model = loaded.get_model()
        self._device: torch.device = loaded.device
        self._pad = pad
        self._encoder = model.whisper_encoder.whisper_encoder
        self._stem = Stem(model.whisper_encoder)
        self._blocks = _all_layers(loaded.kv_caches[0], loaded.kv_cache_config.num_blocks)
        slots, span_tokens = len(pool.tables[0]), longest_span(framing)
        width = loaded.model_config.get_hidden_size()
        # Each slot has a ring of the positions that are encoded and not yet decoded.
        self._encoded = self._encoder.conv1.weight.new_zeros(1 + slots * span_tokens, width)
        of_encoder, of_decoder = _layer_groups(loaded, self._encoder, pool)
        layout = partial(BatchLayout, loaded.vllm_config, span_tokens=span_tokens)
        self._encode = _Stage(layout(of_encoder), self._encoder_forward, slots)
        self._decode = _Stage(layout(of_decoder), self._decoder_forward, slots)
        self._done = torch.cuda.Event() if self._device.type == "cuda" else None
        _fold_delay(model, framing.delay_tokens)
        if self._done:
            # A CPU has another attention back end, and may have no Triton.
            from antiphon_engine.voxtral.decode.attention import replace_attention

            for layer in self._encoder.layers:
                replace_attention(layer.self_attn.attn)

    @torch.inference_mode()
    def capture(self, max_rows: int) -> None:
        sizes, stream = graph_sizes(max_rows), torch.cuda.Stream()
        pool = torch.cuda.graph_pool_handle()
        samples = torch.zeros(max_rows, WINDOW_SAMPLES, dtype=torch.int16, device=self._device)
        self._decode.capture(sizes, [], stream, pool)
        self._encode.capture(sizes, [samples], stream, pool)
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def start(self, planned: Pass) -> None:
        for source, target in planned.copies:
            self._blocks[target] = self._blocks[source]
        if planned.encode:
            pcm = bytearray().join(
                stream.audio.window(position)
                for stream, start, rows in planned.encode
                for position in range(start, start + rows)
            )
            samples = torch.frombuffer(pcm, dtype=torch.int16).view(-1, WINDOW_SAMPLES)
            self._encode(planned.encode, (), self._device, samples)
        inputs = [token for s, _, rows in planned.decode for token in s.inputs(rows, self._pad)]
        (outputs,) = self._decode(planned.decode, inputs, self._device)
        self._outputs = outputs.to("cpu", non_blocking=True)
        if self._done:
            self._done.record()

    def outputs(self) -> list[int] | None:
        if self._done and not self._done.query():
            return None
        tokens: list[int] = self._outputs.tolist()
        return tokens

    def _encoder_forward(self, batch: Rows, samples: Tensor) -> tuple[Tensor, ...]:
        frames = self._stem(samples, batch.positions)
        rows, frames_per_row, _ = frames.shape
        offsets = torch.arange(frames_per_row, device=self._device)
        positions = (batch.positions[:, None] * frames_per_row + offsets).flatten()
        hidden = self._encoder(frames.flatten(0, 1), positions)
        embeds = self._model.audio_language_adapter(hidden.reshape(rows, -1))
        self._encoded.index_copy_(0, batch.store_rows, embeds)
        return ()

    def _decoder_forward(self, batch: Rows) -> tuple[Tensor, ...]:
        language = self._model.language_model
        embeds = self._encoded.index_select(0, batch.store_rows)
        embeds += language.embed_input_ids(batch.tokens)
        hidden = language.model(batch.tokens, batch.positions, None, inputs_embeds=embeds)
        return (self._model.compute_logits(hidden).argmax(-1),)


def _layer_groups(
    loaded: Any, encoder: Any, pool: BlockPool
) -> tuple[list[LayerGroup], list[LayerGroup]]:
    """The encoder's, and the decoder's."""
    encoder_names = {layer.self_attn.attn.layer_name for layer in encoder.layers}
    of_encoder: list[LayerGroup] = []
    of_decoder: list[LayerGroup] = []
    groups = loaded.kv_cache_config.kv_cache_groups
    for group, attention, table in zip(groups, loaded.attn_groups, pool.tables, strict=True):
        for stage, is_encoder in ((of_encoder, True), (of_decoder, False)):
            if ours := [a for a in attention if (a.layer_names[0] in encoder_names) == is_encoder]:
                stage.append(LayerGroup(ours, group.kv_cache_spec.block_size, table))
    return of_encoder, of_decoder


def _all_layers(cache: Tensor, blocks: int) -> Tensor:
    """The one allocation behind every layer's cache, as [block, layer, words]."""
    words = cache.new_empty(0, dtype=torch.int64).set_(cache.untyped_storage())
    page_bytes = cache.stride(0) * cache.element_size() * (len(cache) // blocks)
    return words.view(-1, blocks, page_bytes // words.element_size()).transpose(0, 1)


def _fold_delay(model: Any, delay_tokens: int) -> None:
    """Each decoder layer scales a norm's output by a function of the delay, which never changes.
    Putting that in the norm's weight saves five kernels a layer in every pass."""
    weight = model.whisper_encoder.whisper_encoder.conv1.weight
    delay = model.time_embedding(weight.new_full((1,), delay_tokens))
    for layer in model.language_model.model.layers:
        if layer.ada_rms_norm_t_cond is not None:
            scale = 1 + layer.ada_rms_norm_t_cond(delay).flatten().float()
            layer.post_attention_layernorm.weight.mul_(scale)
            layer.ada_rms_norm_t_cond = None
