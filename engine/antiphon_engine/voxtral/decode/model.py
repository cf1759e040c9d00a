"""Where the audio enters the model on vLLM's V2 runner, which GPUs use."""

from typing import Any

import torch
from vllm.model_executor.models.voxtral_realtime import VoxtralRealtimeGeneration
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from antiphon_engine.audio.framing import VOXTRAL_DEFAULT_FRAMING
from antiphon_engine.voxtral.decode.stem import Stem
from antiphon_engine.voxtral.decode.stream_audio import StreamAudio

AUDIO_ARG = "antiphon_audio"
DELAY_ARG = "antiphon_delay_tokens"
_SILENCE = StreamAudio(VOXTRAL_DEFAULT_FRAMING)


def audio_of(sampling_params: Any) -> StreamAudio:
    """A request carries its audio by reference, as scheduler and worker share a process.
    vLLM's own warm-up requests carry none."""
    audio: StreamAudio = (sampling_params.extra_args or {}).get(AUDIO_ARG, _SILENCE)
    return audio


class StreamingState(DefaultModelState):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model.fold_delay(self.vllm_config)
        self._stem = Stem(self.model.whisper_encoder)
        self._audio: dict[str, StreamAudio] = {}
        if self.device.type == "cuda":
            # A CPU has another attention back end, and may have no Triton.
            from antiphon_engine.voxtral.decode.attention import use_for_single_tokens

            for layer in self.model.whisper_encoder.whisper_encoder.layers:
                use_for_single_tokens(layer.self_attn.attn)

    @torch.inference_mode()
    def load_kernels(self) -> None:
        """The logits are computed outside the CUDA graphs, where cuBLAS picks a kernel for each
        batch size. Loading one stalls every stream, so none is left for the first crowd."""
        if graph_rows := self.vllm_config.compilation_config.cudagraph_capture_sizes:
            self._stem.capture(graph_rows)
        width = self.model_config.get_hidden_size()
        hidden = torch.zeros(self.max_num_reqs, width, dtype=self.dtype, device=self.device)
        for rows in range(self.max_num_reqs, 0, -1):
            self._stem.embed([(_SILENCE, 1, rows)])
            # Reading a value waits for the GPU, so that pinned buffers do not pile up.
            self.model.compute_logits(hidden[:rows])[0, 0].item()

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        self._audio[new_req_data.req_id] = audio_of(new_req_data.sampling_params)

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self._audio.pop(req_id, None)

    def prepare_inputs_embeds(
        self, scheduled_encoder_inputs: Any, input_batch: Any, req_states: Any
    ) -> torch.Tensor:
        spans = zip(
            [self._audio[req_id] for req_id in input_batch.req_ids],
            input_batch.num_computed_tokens_np.tolist(),
            input_batch.num_scheduled_tokens.tolist(),
            strict=True,
        )
        # CUDA graphs read this buffer by its address.
        embeds = self.encoder_runner.inputs_embeds
        embeds[: input_batch.num_tokens] = self._stem.embed(spans)
        return embeds[: input_batch.num_tokens_after_padding]


class StreamingVoxtral(VoxtralRealtimeGeneration):
    @staticmethod
    def get_model_state_cls() -> type[StreamingState]:
        return StreamingState

    @torch.no_grad()
    def fold_delay(self, vllm_config: Any) -> None:
        """Each decoder layer scales by a function of the delay, which never changes. Working it
        out once saves three kernels a layer in every step."""
        weight = self.whisper_encoder.whisper_encoder.conv1.weight
        delay = self.time_embedding(weight.new_full((1,), vllm_config.additional_config[DELAY_ARG]))
        for layer in self.language_model.model.layers:
            if layer.ada_rms_norm_t_cond is not None:
                layer.ada_rms_norm_t_cond = _Constant(layer.ada_rms_norm_t_cond(delay))


class _Constant(torch.nn.Module):
    def __init__(self, value: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("value", value, persistent=False)

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        return self.value
