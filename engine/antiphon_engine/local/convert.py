"""Converts publishers' safetensors to CTranslate2's int8 format. Its own converter needs torch."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2 import specs
from numpy.typing import NDArray

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.local.store import Source

CHAT_SETTINGS = "chat.json"
_STORED_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class _Weights:
    """Reads tensors as float32. The safetensors package cannot give bfloat16 without torch."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._tensors: dict[str, NDArray[Any]] = {}
        for path in paths:
            content = np.asarray(np.memmap(path, mode="r"))
            data_start = 8 + int.from_bytes(content[:8].tobytes(), "little")
            index = json.loads(content[8:data_start].tobytes())
            index.pop("__metadata__", None)
            for name, entry in index.items():
                start, end = (data_start + offset for offset in entry["data_offsets"])
                if end > len(content):
                    raise ValueError(f"{path} is cut short")
                stored = content[start:end].view(_STORED_TYPES[entry["dtype"]])
                self._tensors[name] = stored.reshape(entry["shape"])

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        stored = self._tensors[name]
        if stored.dtype == np.uint16:
            # A bfloat16 is the upper half of a float32.
            stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        # Always a copy, because CTranslate2 quantises in place.
        return stored.astype(np.float32)

    def fill_linear(self, spec: Any, *layers: str) -> None:
        """Several layers that share an input become one."""
        matrices = [self[f"{layer}.weight"] for layer in layers]
        spec.weight = np.concatenate(matrices)
        if any(f"{layer}.bias" in self for layer in layers):
            spec.bias = np.concatenate(
                [
                    self[f"{layer}.bias"] if f"{layer}.bias" in self else np.zeros(len(rows), "f4")
                    for layer, rows in zip(layers, matrices, strict=True)
                ]
            )

    def fill_norm(self, spec: Any, layer: str) -> None:
        spec.gamma = self[f"{layer}.weight"]
        if f"{layer}.bias" in self:
            spec.beta = self[f"{layer}.bias"]

    def fill_self_attention(self, spec: Any, layer: str, output: str) -> None:
        self.fill_linear(spec.linear[0], *(f"{layer}.{part}_proj" for part in "qkv"))
        self.fill_linear(spec.linear[1], f"{layer}.{output}")


def _read_json(source: Source, name: str) -> Any:
    return json.loads(source.file(name).read_bytes())


def _vocabulary(source: Source, size: int) -> list[str]:
    tokenizer = _read_json(source, "tokenizer.json")
    tokens = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    tokens.update((added["id"], added["content"]) for added in tokenizer["added_tokens"])
    return [tokens.get(number, f"<|unused{number}|>") for number in range(size)]


def _save(spec: Any, vocabulary: list[str], source: Source, folder: Path) -> None:
    spec.register_vocabulary(vocabulary)
    spec.validate()
    spec.optimize(quantization="int8")
    spec.save(str(folder))
    shutil.copyfile(source.file("tokenizer.json"), folder / "tokenizer.json")


def convert_whisper(source: Source, folder: Path) -> None:
    config = _read_json(source, "config.json")
    if config.get("model_type") != "whisper":
        raise StartupError(
            f"{source.name} is not a Whisper model in the Transformers format. "
            "Give --model one such as openai/whisper-small."
        )
    generation = _read_json(source, "generation_config.json")
    weights = _Weights(source.weight_files())
    spec = specs.WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    weights.fill_linear(spec.encoder.conv1, "model.encoder.conv1")
    weights.fill_linear(spec.encoder.conv2, "model.encoder.conv2")
    _fill_whisper_stack(weights, spec.encoder, "model.encoder")
    _fill_whisper_stack(weights, spec.decoder, "model.decoder")
    for number, layer in enumerate(spec.decoder.layer):
        name = f"model.decoder.layers.{number}.encoder_attn"
        query, key_and_value, output = layer.attention.linear
        weights.fill_linear(query, f"{name}.q_proj")
        weights.fill_linear(key_and_value, f"{name}.k_proj", f"{name}.v_proj")
        weights.fill_linear(output, f"{name}.out_proj")
        weights.fill_norm(layer.attention.layer_norm, f"{name}_layer_norm")
    embeddings = weights["model.decoder.embed_tokens.weight"]
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = embeddings
    spec.config.suppress_ids = generation.get("suppress_tokens") or []
    spec.config.suppress_ids_begin = generation.get("begin_suppress_tokens") or []
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
    # Where the publisher names no heads that follow the audio, Whisper's own code uses these.
    layers, heads = config["decoder_layers"], config["decoder_attention_heads"]
    upper_half = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
    spec.config.alignment_heads = generation.get("alignment_heads") or upper_half
    _save(spec, _vocabulary(source, config["vocab_size"]), source, folder)


def _fill_whisper_stack(weights: _Weights, stack: Any, prefix: str) -> None:
    stack.position_encodings.encodings = weights[f"{prefix}.embed_positions.weight"]
    weights.fill_norm(stack.layer_norm, f"{prefix}.layer_norm")
    for number, layer in enumerate(stack.layer):
        name = f"{prefix}.layers.{number}"
        weights.fill_self_attention(layer.self_attention, f"{name}.self_attn", "out_proj")
        weights.fill_norm(layer.self_attention.layer_norm, f"{name}.self_attn_layer_norm")
        weights.fill_linear(layer.ffn.linear_0, f"{name}.fc1")
        weights.fill_linear(layer.ffn.linear_1, f"{name}.fc2")
        weights.fill_norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")


def convert_llama(source: Source, folder: Path) -> None:
    config = _read_json(source, "config.json")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {"rope_type": "default"}
    if config.get("model_type") != "llama" or rope.get("rope_type") != "default":
        raise StartupError(
            f"{source.name} is not a plain Llama-architecture model, such as SmolLM2. "
            "Serve it with vLLM, llama.cpp or Ollama, and pass --llm-url."
        )
    vocabulary = _vocabulary(source, config["vocab_size"])
    settings = _chat_settings(source, config, vocabulary)
    (folder / CHAT_SETTINGS).write_text(json.dumps(settings))
    weights = _Weights(source.weight_files())
    spec = specs.TransformerDecoderModelSpec.from_config(
        config["num_hidden_layers"],
        config["num_attention_heads"],
        num_heads_kv=config.get("num_key_value_heads"),
        activation=specs.Activation.SWISH,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=rope.get("rope_theta") or config.get("rope_theta", 10_000),
    )
    _fill_llama(weights, spec.decoder)
    spec.config.bos_token = vocabulary[config["bos_token_id"]]
    spec.config.eos_token = vocabulary[settings["end_ids"][0]]
    spec.config.unk_token = vocabulary[0]
    spec.config.layer_norm_epsilon = config["rms_norm_eps"]
    _save(spec, vocabulary, source, folder)


def _fill_llama(weights: _Weights, decoder: Any) -> None:
    decoder.scale_embeddings = False
    embeddings = decoder.embeddings.weight = weights["model.embed_tokens.weight"]
    has_head = "lm_head.weight" in weights
    decoder.projection.weight = weights["lm_head.weight"] if has_head else embeddings
    weights.fill_norm(decoder.layer_norm, "model.norm")
    for number, layer in enumerate(decoder.layer):
        name = f"model.layers.{number}"
        weights.fill_self_attention(layer.self_attention, f"{name}.self_attn", "o_proj")
        weights.fill_norm(layer.self_attention.layer_norm, f"{name}.input_layernorm")
        weights.fill_linear(layer.ffn.linear_0, f"{name}.mlp.gate_proj")
        weights.fill_linear(layer.ffn.linear_0_noact, f"{name}.mlp.up_proj")
        weights.fill_linear(layer.ffn.linear_1, f"{name}.mlp.down_proj")
        weights.fill_norm(layer.ffn.layer_norm, f"{name}.post_attention_layernorm")


def _chat_settings(source: Source, config: Any, vocabulary: list[str]) -> dict[str, Any]:
    template = _read_json(source, "tokenizer_config.json").get("chat_template")
    if not isinstance(template, str):
        template = source.file("chat_template.jinja").read_text("utf-8")
    end = config["eos_token_id"]
    end_ids = end if isinstance(end, list) else [end]
    heads = config["num_attention_heads"]
    kv_width = config["hidden_size"] // heads * config.get("num_key_value_heads", heads)
    return {
        "template": template,
        "bos_token": vocabulary[config["bos_token_id"]],
        "eos_token": vocabulary[end_ids[0]],
        "end_ids": end_ids,
        "max_positions": config["max_position_embeddings"],
        "kv_bytes_per_token": 2 * 4 * kv_width * config["num_hidden_layers"],
    }
