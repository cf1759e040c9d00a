"""Probes of the places where the decode path plugs into vLLM's engine."""

import dataclasses
import inspect
import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm import ModelRegistry
from vllm import config as configs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu import model_runner, model_states
from vllm.v1.worker.gpu.input_batch import InputBatch

from antiphon_engine.audio import framing
from antiphon_engine.voxtral.decode.boot import FIXED_ARGS
from antiphon_engine.voxtral.decode.model import StreamingState, StreamingVoxtral
from antiphon_engine.voxtral.decode.probes import expect
from antiphon_engine.voxtral.decode.scheduler import AudioScheduler
from antiphon_engine.voxtral.decode.stream_audio import SILENT_TOKENS, StreamAudio

_BLOCK_TOKENS = 16
_WINDOW_TOKENS = 48


def scheduler_obeys() -> None:
    scheduler, prompt, audio = (
        _scheduler(),
        [0] * framing.VOXTRAL_DEFAULT_FRAMING.prompt_tokens,
        StreamAudio(framing.VOXTRAL_DEFAULT_FRAMING),
    )
    scheduler.open_silence(prompt, framing.VOXTRAL_DEFAULT_FRAMING)
    _drain(scheduler)
    audio.append(bytes(2 * 40 * framing.TOKEN_SAMPLES))
    request = scheduler.open("probe", prompt, audio)
    steps = _drain(scheduler)
    expect(request.num_computed_tokens == audio.ready_tokens, "a stream did not wait for audio")
    shared, copied = scheduler.kv_cache_manager.get_block_ids("silence")[0]
    first, second, *_ = steps[0].scheduled_new_reqs[0].block_ids[0]
    expect(first == shared, "the leading silence's whole block was not shared")
    expect(steps[0].kv_cache_block_copies == [(copied, second)], "its last block was not copied")
    expect(
        [step.total_num_scheduled_tokens for step in steps]
        == [1] * (audio.ready_tokens - SILENT_TOKENS),
        "a stream did not go one token a step from the end of the leading silence",
    )

    heard_tokens = request.num_tokens
    audio.flushing = True
    scheduler.gate(request)
    _drain(scheduler)
    audio.flushing = False
    scheduler.rewind(request, audio.heard_tokens)
    (resent,) = _drain(scheduler)[0].scheduled_new_reqs
    expect(request.num_tokens == heard_tokens, "an early flush was not taken back")
    oldest_block = (resent.num_computed_tokens + 1 - _WINDOW_TOKENS) // _BLOCK_TOKENS
    expect(all(resent.block_ids[0][oldest_block:]), "a flush freed KV that a rewind needs")
    scheduler.close(request)
    held = scheduler.kv_cache_manager.get_blocks("silence").blocks[0]
    expect([block.ref_cnt for block in held] == [1, 1], "a stream did not give the silence back")


def runner_takes_our_audio() -> None:
    chosen = model_states.resolve_model_state_cls(None, object.__new__(StreamingVoxtral))
    expect(chosen is StreamingState, "it ignores get_model_state_cls")
    for name in ("add_request", "remove_request", "prepare_inputs_embeds"):
        ours, theirs = (inspect.signature(getattr(c, name)) for c in StreamingState.__mro__[:2])
        expect(list(ours.parameters) == list(theirs.parameters), f"{name} takes {theirs}")
    needed = {"req_ids", "num_computed_tokens_np", "num_scheduled_tokens"}
    needed |= {"num_tokens", "num_tokens_after_padding"}
    missing = needed - {field.name for field in dataclasses.fields(InputBatch)}
    expect(not missing, f"a batch has no {sorted(missing)}")

    step = mock.MagicMock(kv_cache_block_copies=[(1, 2)])
    stubs = dict.fromkeys(("np", "copy_kv_cache_blocks_inplace"), mock.DEFAULT)
    with mock.patch.multiple(model_runner, **stubs) as called:
        model_runner.GPUModelRunner.update_requests(mock.MagicMock(), step)
    expect(called["copy_kv_cache_blocks_inplace"].called, "it does not copy KV blocks when told to")


def engine_takes_our_arguments() -> None:
    missing = FIXED_ARGS.keys() - {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    expect(not missing, f"it has no arguments {sorted(missing)}")
    inspect.signature(EngineCore).bind(None, None, log_stats=False)
    inspect.signature(kv_cache_utils._pool_bytes_per_block).bind(None, None)
    idle = mock.MagicMock(batch_queue=[], batch_queue_size=2)
    idle.scheduler.has_requests.return_value = False
    for step in (EngineCore.step, EngineCore.step_with_batch_queue):
        outputs, executed = step(idle)
        expect(not outputs and not executed, "an idle step reports work")


def _scheduler() -> AudioScheduler:
    """The real scheduler, over the configuration of a model that is never built."""
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    with tempfile.TemporaryDirectory() as folder:
        shape = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        Path(folder, "config.json").write_text(json.dumps(shape))
        model = configs.ModelConfig(
            folder, skip_tokenizer_init=True, max_model_len=256, enforce_eager=True, dtype="float32"
        )
    config = configs.VllmConfig(
        model_config=model,
        device_config=configs.DeviceConfig("cpu"),
        cache_config=configs.CacheConfig(block_size=_BLOCK_TOKENS, enable_prefix_caching=False),
    )
    register_all_kvcache_specs(config)
    layer = kv.SlidingWindowSpec(
        block_size=_BLOCK_TOKENS,
        num_kv_heads=1,
        head_size=8,
        dtype=torch.float32,
        sliding_window=_WINDOW_TOKENS,
    )
    cache = kv.KVCacheConfig(
        num_blocks=64, kv_cache_tensors=[], kv_cache_groups=[kv.KVCacheGroupSpec(["layer"], layer)]
    )
    config.cache_config.num_gpu_blocks = cache.num_blocks
    return AudioScheduler(config, cache, StructuredOutputManager(config), _BLOCK_TOKENS)


def _drain(scheduler: AudioScheduler) -> list[Any]:
    """Play the model until the scheduler has nothing to do, and give what it scheduled."""
    steps: list[Any] = []
    while scheduler.has_requests():
        expect(len(steps) < scheduler.max_model_len, "the scheduler never comes to rest")
        steps.append(step := scheduler.schedule())
        ids = list(step.num_scheduled_tokens)
        result = ModelRunnerOutput(
            req_ids=ids,
            req_id_to_index={request_id: row for row, request_id in enumerate(ids)},
            sampled_token_ids=[[] if scheduler.requests[i].is_prefill_chunk else [7] for i in ids],
        )
        scheduler.update_from_output(step, result)
    return steps
