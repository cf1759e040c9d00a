"""Probes of the places where the decode path drives vLLM's engine, model and attention."""

import dataclasses
import inspect
from unittest import mock

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.mistral import MistralDecoderLayer, MistralModel
from vllm.model_executor.models.whisper_causal import WhisperCausalEncoder
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine.core import EngineCore

from antiphon_engine.voxtral.decode import batch
from antiphon_engine.voxtral.decode.blocks import BlockPool, CacheGroup
from antiphon_engine.voxtral.decode.boot import FIXED_ARGS
from antiphon_engine.voxtral.decode.probes import expect


def attention_takes_our_batches() -> None:
    layers = mock.Mock(layer_names=["layer"])
    (table,) = BlockPool([CacheGroup(16, 64)], 8, 1, 64).tables
    layout = batch.BatchLayout(mock.Mock(), [batch.LayerGroup([layers], 16, table)], 4)
    empty = torch.zeros(sum(layout.sizes(4, 1)), dtype=torch.int32)
    checked = mock.create_autospec(set_forward_context, return_value=mock.MagicMock())
    with mock.patch.object(batch, "set_forward_context", checked), layout.unpacked(empty, 4, 1):
        (common,) = layers.build_metadata.call_args.args
    expect(common.num_actual_tokens == 4, "its metadata does not keep a batch's size")


def model_runs_in_two_stages() -> None:
    inspect.signature(WhisperCausalEncoder.forward).bind(None, None, None)
    inspect.signature(MistralModel.forward).bind(None, None, None, None, inputs_embeds=None)
    normed = torch.tensor([3.0])
    for scale, expected in ((lambda delay: delay, 6), (None, 3)):
        layer = mock.Mock(ada_rms_norm_t_cond=scale, mlp=lambda hidden: hidden)
        layer.post_attention_layernorm.return_value = normed, None
        output, _ = MistralDecoderLayer.forward(layer, None, None, None, torch.ones(1))
        expect(output.item() == expected, "the delay does not just scale a norm's output")


def engine_takes_our_arguments() -> None:
    missing = FIXED_ARGS.keys() - {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    expect(not missing, f"it has no arguments {sorted(missing)}")
    inspect.signature(EngineCore).bind(None, None, log_stats=False)
    inspect.signature(kv_cache_utils._pool_bytes_per_block).bind(None, None)
