"""Where the audio enters the model on vLLM's V1 runner, which the CPU build uses.

Importing vLLM's CPU worker disables parts of torch.cuda, so only vLLM imports this, by name.
"""

from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUModelRunner, CPUWorker

from antiphon_engine.voxtral.decode.model import audio_of
from antiphon_engine.voxtral.decode.stem import Stem


class StreamingRunner(CPUModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self.model.fold_delay(self.vllm_config)
        self._stem = Stem(self.model.whisper_encoder)

    def _gather_mm_embeddings(
        self, scheduler_output: Any, shift_computed_tokens: int = 0
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        counts = scheduler_output.num_scheduled_tokens
        embeds = self._stem.embed(
            (audio_of(request.sampling_params), request.num_computed_tokens, counts[request.req_id])
            for request in map(self.requests.get, self.input_batch.req_ids)
        )
        return [embeds], torch.ones(len(embeds), dtype=torch.bool)


class StreamingCpuWorker(CPUWorker):
    def init_device(self) -> None:
        super().init_device()
        if not self.use_v2_model_runner:
            self.model_runner = StreamingRunner(self.vllm_config, self.device)
