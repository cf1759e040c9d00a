"""Whisper's published weights in faster-whisper's int8 format. Its own converter needs torch."""

import shutil
from pathlib import Path
from typing import Any

from ctranslate2 import specs

from antiphon_engine.onnx_kit.store import Source
from antiphon_engine.onnx_kit.weights import Weights


def convert_for_faster_whisper(source: Source, folder: Path) -> None:
    config, generation = source.json("config.json"), source.json("generation_config.json")
    weights = Weights(source.weight_files())

    def fill_linear(spec: Any, *layers: str) -> None:
        spec.weight, bias = weights.linear(*layers)
        if bias is not None:
            spec.bias = bias

    def fill_norm(spec: Any, layer: str) -> None:
        spec.gamma, spec.beta = weights[f"{layer}.weight"], weights[f"{layer}.bias"]

    spec = specs.WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    fill_linear(spec.encoder.conv1, "model.encoder.conv1")
    fill_linear(spec.encoder.conv2, "model.encoder.conv2")
    for stack, prefix in (spec.encoder, "model.encoder"), (spec.decoder, "model.decoder"):
        stack.position_encodings.encodings = weights[f"{prefix}.embed_positions.weight"]
        fill_norm(stack.layer_norm, f"{prefix}.layer_norm")
        for number, layer in enumerate(stack.layer):
            name = f"{prefix}.layers.{number}"
            projections, output = layer.self_attention.linear
            fill_linear(projections, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
            fill_linear(output, f"{name}.self_attn.out_proj")
            fill_norm(layer.self_attention.layer_norm, f"{name}.self_attn_layer_norm")
            fill_linear(layer.ffn.linear_0, f"{name}.fc1")
            fill_linear(layer.ffn.linear_1, f"{name}.fc2")
            fill_norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")
    for number, layer in enumerate(spec.decoder.layer):
        name = f"model.decoder.layers.{number}.encoder_attn"
        query, key_and_value, output = layer.attention.linear
        fill_linear(query, f"{name}.q_proj")
        fill_linear(key_and_value, f"{name}.k_proj", f"{name}.v_proj")
        fill_linear(output, f"{name}.out_proj")
        fill_norm(layer.attention.layer_norm, f"{name}_layer_norm")
    embeddings = weights["model.decoder.embed_tokens.weight"]
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = embeddings
    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.lang_ids = sorted(generation["lang_to_id"].values())
    spec.config.alignment_heads = generation["alignment_heads"]
    tokenizer = source.json("tokenizer.json")
    tokens = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    tokens.update((added["id"], added["content"]) for added in tokenizer["added_tokens"])
    size = config["vocab_size"]
    spec.register_vocabulary([tokens.get(n, f"<|unused{n}|>") for n in range(size)])
    spec.validate()
    spec.optimize(quantization="int8")
    spec.save(str(folder))
    shutil.copyfile(source.file("tokenizer.json"), folder / "tokenizer.json")
