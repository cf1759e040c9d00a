"""vLLM's scheduler, taught to wait for audio, to skip the leading silence and to take back a
flush that turned out to be early."""

import math
import sys
from typing import Any

from vllm import SamplingParams
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import Request, RequestStatus

from antiphon_engine.audio.framing import Framing
from antiphon_engine.voxtral.decode.model import AUDIO_ARG, audio_of
from antiphon_engine.voxtral.decode.stream_audio import SILENT_TOKENS, StreamAudio

_SILENCE_ID = "silence"
# Blocks that lie within these are never written again, not even by a rewind. All requests read
# the same ones, which then stay in the GPU's cache. The silence's other blocks are copied.
_SHARED_TOKENS = SILENT_TOKENS - 1


class AudioScheduler(AsyncScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._runnable: set[Request] = set()
        self._rewinds: dict[Request, int] = {}
        self._starting: list[Request] = []
        self.preemptions = 0
        self._managers = self.kv_cache_manager.coordinator.single_type_managers
        self._block_tokens = math.gcd(*(manager.block_size for manager in self._managers))
        self._allocate_blocks = self.kv_cache_manager.allocate_slots
        self.kv_cache_manager.allocate_slots = self._allocate

    @property
    def kv_usage(self) -> float:
        return float(self.kv_cache_manager.usage)

    def open_silence(self, prompt: list[int], framing: Framing) -> None:
        """Compute the leading silence once. It then waits for ever, first in line and so never
        preempted, and every later request starts from its KV."""
        self._prompt_tokens = framing.prompt_tokens
        for manager in self._managers:
            # A rewind goes back over the flush and one token more.
            manager.extra_retained_tokens = framing.flush_tokens + 1
        self.open(_SILENCE_ID, prompt, StreamAudio(framing))

    def open(self, request_id: str, prompt: list[int], audio: StreamAudio) -> Request:
        params = SamplingParams(
            temperature=0,
            max_tokens=self.max_model_len - self._prompt_tokens,
            ignore_eos=True,
            detokenize=False,
            extra_args={AUDIO_ARG: audio},
        )
        request = Request(request_id, list(prompt), params, None)
        self.add_request(request)
        return request

    def close(self, request: Request) -> None:
        self._runnable.discard(request)
        self._rewinds.pop(request, None)
        self.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def gate(self, request: Request) -> None:
        """Let the request run if it has audio to work on. One that has none costs no time."""
        if request.num_computed_tokens < audio_of(request.sampling_params).ready_tokens:
            request.next_decode_eligible_step = 0
            self._runnable.add(request)
        else:
            request.next_decode_eligible_step = sys.maxsize
            self._runnable.discard(request)

    def rewind(self, request: Request, position: int) -> None:
        """Forget all that was computed from `position` on, once steps in flight have landed."""
        self._rewinds.setdefault(request, position)

    def sound_tokens(self, request: Request) -> int:
        """How many of the request's tokens no pending rewind will take back."""
        tokens: int = request.num_tokens
        return min(tokens, self._rewinds[request] + 1) if request in self._rewinds else tokens

    def has_requests(self) -> bool:
        queued = self.waiting or self.kv_holding_waiting
        return bool(self._runnable or self._rewinds or self.finished_req_ids or queued)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        for request in [r for r in self._rewinds if not r.num_in_flight_tokens]:
            self._truncate(request, self._rewinds.pop(request))
        output = super().schedule(*args, **kwargs)
        self.preemptions += len(output.preempted_req_ids)
        for request_id in output.num_scheduled_tokens:
            self.gate(self.requests[request_id])
        if self._starting:
            started = [r for r in self._starting if r.request_id in output.num_scheduled_tokens]
            self._starting.clear()
            output.kv_cache_block_copies = [
                copy for request in started for copy in self._copies_of_silence(request)
            ]
        return output

    def _allocate(self, request: Request, num_new_tokens: int, **more: Any) -> Any:
        """Most tokens fit in the blocks that their request has. vLLM takes as long to find that
        out as it does for the rest of its scheduling."""
        is_decoding = num_new_tokens == 1 and request.status == RequestStatus.RUNNING
        if is_decoding and request.num_computed_tokens % self._block_tokens:
            return self.kv_cache_manager.empty_kv_cache_blocks
        return self._allocate_blocks(request, num_new_tokens, **more)

    def _get_local_prefix_cache_hit(self, request: Request) -> tuple[Any, int, int, bool]:
        # vLLM's prefix cache cannot share the silence: it is shorter than one decoder block.
        no_blocks = self.kv_cache_manager.empty_kv_cache_blocks
        if request.request_id == _SILENCE_ID:
            return no_blocks, 0, 0, False
        self._starting.append(request)
        for manager in self._managers:
            # A request that finds no room comes here again.
            if not (blocks := manager.req_to_blocks[request.request_id]):
                blocks += manager.req_to_blocks[_SILENCE_ID][: _SHARED_TOKENS // manager.block_size]
                manager.block_pool.touch(blocks)
        return no_blocks, SILENT_TOKENS, 0, False

    def _reserve_prefill_lookahead(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        """vLLM's last word on how many tokens a request gets in this step."""
        if request in self._rewinds:
            return 0
        # Full CUDA graphs need one token a request, so the rest of a prompt goes one at a time.
        if num_new_tokens <= self._prompt_tokens - SILENT_TOKENS:
            num_new_tokens = min(num_new_tokens, 1)
        ready = audio_of(request.sampling_params).ready_tokens
        return max(0, min(num_new_tokens, ready - num_computed_tokens))

    def _copies_of_silence(self, request: Request) -> list[KVCacheBlockCopy]:
        sources = self.kv_cache_manager.get_block_ids(_SILENCE_ID)
        targets = self.kv_cache_manager.get_block_ids(request.request_id)
        return [
            KVCacheBlockCopy(source, target)
            for group_sources, group_targets in zip(sources, targets, strict=True)
            for source, target in zip(group_sources, group_targets, strict=False)
            if source != target
        ]

    def _truncate(self, request: Request, position: int) -> None:
        """Requeue the request with its sound tokens as its prompt, as vLLM does for each frame
        of a stock stream. It keeps its KV blocks."""
        kept = request.all_token_ids[: max(position + 1, self._prompt_tokens)]
        if request.num_computed_tokens > position or request.num_tokens > len(kept):
            request.prompt_token_ids = kept
            request.num_prompt_tokens = len(kept)
            request.max_tokens = self.max_model_len - len(kept)
            del request._all_token_ids[len(kept) :]
            request._output_token_ids.clear()
            # One position early, because a queued request with nothing to do blocks the queue.
            request.num_computed_tokens = min(request.num_computed_tokens, position - 1)
            was_running = request.status == RequestStatus.RUNNING
            request.status = RequestStatus.WAITING
            if was_running:
                self.running.remove(request)
                self._enqueue_waiting_request(request)
        self.gate(request)
