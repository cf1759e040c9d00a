"""Converts Whisper to two 8-bit networks: the encoder, and one step of the decoder."""

import json
import shutil
from pathlib import Path
from typing import Any

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.onnx_kit.graph import Graph, writing
from antiphon_engine.onnx_kit.store import Source
from antiphon_engine.onnx_kit.weights import Weights

ENCODER, DECODER, SETTINGS = "encoder.onnx", "decoder.onnx", "whisper.json"


def convert_whisper(source: Source, folder: Path) -> None:
    config = source.json("config.json")
    if config.get("model_type") != "whisper":
        raise StartupError(
            f"{source.name} is not a Whisper model in the Transformers format. "
            "Give --model one such as openai/whisper-small."
        )
    settings = _settings(config, source.json("generation_config.json"))
    weights = Weights(source.weight_files())
    (folder / SETTINGS).write_text(json.dumps(settings))
    shutil.copyfile(source.file("tokenizer.json"), folder / "tokenizer.json")
    with writing(folder / ENCODER) as graph:
        _Writer(graph, weights, config).encoder()
    with writing(folder / DECODER) as graph:
        _Writer(graph, weights, config).decoder()


def _settings(config: Any, generation: Any) -> dict[str, Any]:
    layers, heads = config["decoder_layers"], config["decoder_attention_heads"]
    # Where the publisher names no heads that follow the audio, Whisper's own code uses these.
    upper_half = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
    # A distilled model may still name those of its larger teacher.
    named = generation.get("alignment_heads") or []
    are_own = named and all(layer < layers and head < heads for layer, head in named)
    languages = generation.get("lang_to_id", {})
    return {
        "bands": config["num_mel_bins"],
        "layers": layers,
        "vocabulary_size": config["vocab_size"],
        "language_ids": {token.strip("<|>"): number for token, number in languages.items()},
        "suppressed_ids": generation.get("suppress_tokens") or [],
        "blank_ids": generation.get("begin_suppress_tokens") or [],
        "alignment_heads": named if are_own else upper_half,
    }


class _Writer:
    def __init__(self, graph: Graph, weights: Weights, config: Any) -> None:
        self._g, self._weights, self._config = graph, weights, config
        self._heads = config["decoder_attention_heads"]
        self._scale = (config["d_model"] // self._heads) ** -0.5

    def encoder(self) -> None:
        """From `features`, the keys and values that each layer of the decoder reads: `audio.N`.

        Keys are shaped (1, heads, steps, head width). Values have the last two swapped.
        """
        g, weights, x = self._g, self._weights, self._g.input("features")
        for stride in (1, 2):
            kernel, bias = weights.linear(f"model.encoder.conv{stride}")
            assert bias is not None
            x = g.op("Gelu", g.op("Conv", x, kernel, bias, pads=[1, 1], strides=[stride]))
        steps = g.op("Shape", x, start=2)
        positions = g.op("Slice", weights["model.encoder.embed_positions.weight"], [0], steps)
        x = g.op("Add", g.op("Transpose", x, perm=[0, 2, 1]), positions)
        for number in range(self._config["encoder_layers"]):
            name = f"model.encoder.layers.{number}"
            attended = g.op(
                "com.microsoft:MultiHeadAttention",
                *self._projected(x, name),
                num_heads=self._config["encoder_attention_heads"],
            )
            x = self._fed_forward(self._added(x, attended, f"{name}.self_attn.out_proj"), name)
        x = self._norm(x, "model.encoder.layer_norm")
        for number in range(self._config["decoder_layers"]):
            layers = (f"model.decoder.layers.{number}.encoder_attn.{p}_proj" for p in "kv")
            keys, values = g.split(g.linear(x, *weights.linear(*layers)), 2)
            g.output(f"audio.{2 * number}", self._by_head(keys))
            g.output(f"audio.{2 * number + 1}", self._turned(self._by_head(values)))

    def decoder(self) -> None:
        """Reads `ids` at `positions`, and gives `logits` for the `asked` ones among them.

        All beams share one row of keys and values, so that they read the audio's only once. It is
        the `kept` entries of `past.N` and then the new ones. `mask` hides other beams' entries.
        """
        g, weights = self._g, self._weights
        table = weights["model.decoder.embed_tokens.weight"]
        positions = g.input("positions", "int64")
        positions = g.op("Gather", weights["model.decoder.embed_positions.weight"], positions)
        x = g.op("Add", g.embedding(g.input("ids", "int64"), table), positions)
        kept, mask = g.input("kept", "int64"), g.input("mask")
        for number in range(self._config["decoder_layers"]):
            name, slots = f"model.decoder.layers.{number}", (2 * number, 2 * number + 1)
            queries, *news = self._projected(x, name)
            present = [f"present.{slot}" for slot in slots]
            for slot, new, whole in zip(slots, news, present, strict=True):
                past = g.op("Gather", g.input(f"past.{slot}"), kept, axis=2)
                g.output(*g.node("Concat", [past, self._by_head(new)], [whole], axis=2))
            attended = self._attend_text(queries, present, mask)
            x = self._added(x, attended, f"{name}.self_attn.out_proj")
            normed = self._norm(x, f"{name}.encoder_attn_layer_norm")
            queries = g.linear(normed, *weights.linear(f"{name}.encoder_attn.q_proj"))
            attended, shares = self._attend_audio(queries, *(g.input(f"audio.{n}") for n in slots))
            g.output(f"attention.{number}", shares)
            x = self._fed_forward(self._added(x, attended, f"{name}.encoder_attn.out_proj"), name)
        x = g.op("Gather", x, g.input("asked", "int64"), axis=1)
        g.output("logits", g.linear(self._norm(x, "model.decoder.layer_norm"), table))

    def _attend_text(self, queries: str, present: list[str], mask: str) -> str:
        g, queries, (keys, values) = self._g, self._by_head(queries), present
        scores = g.op("com.microsoft:FusedMatMul", queries, keys, alpha=self._scale, transB=1)
        attended = g.op("MatMul", g.op("Softmax", g.op("Add", scores, mask)), values)
        return g.op("Reshape", g.op("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, -1])

    def _attend_audio(self, queries: str, keys: str, turned_values: str) -> tuple[str, str]:
        """Also gives each step's share. onnxruntime copies the right side of a product, which for
        the audio costs more than the product itself. So the audio stands on the left."""
        g, queries = self._g, self._by_head(queries)
        scores = g.op("com.microsoft:FusedMatMul", keys, queries, alpha=self._scale, transB=1)
        shares = g.op("Softmax", self._turned(scores))
        attended = g.op("com.microsoft:FusedMatMul", turned_values, shares, transB=1)
        return g.op("Reshape", g.op("Transpose", attended, perm=[0, 3, 1, 2]), [0, 0, -1]), shares

    def _turned(self, by_head: str) -> str:
        return self._g.op("Transpose", by_head, perm=[0, 1, 3, 2])

    def _by_head(self, rows: str) -> str:
        split = self._g.op("Reshape", rows, [0, 0, self._heads, -1])
        return self._g.op("Transpose", split, perm=[0, 2, 1, 3])

    def _projected(self, x: str, layer: str) -> list[str]:
        """Queries, keys and values."""
        joined = self._weights.linear(*(f"{layer}.self_attn.{part}_proj" for part in "qkv"))
        normed = self._norm(x, f"{layer}.self_attn_layer_norm")
        return self._g.split(self._g.linear(normed, *joined), 3)

    def _fed_forward(self, x: str, layer: str) -> str:
        normed = self._norm(x, f"{layer}.final_layer_norm")
        hidden = self._g.linear(normed, *self._weights.linear(f"{layer}.fc1"))
        return self._added(x, self._g.op("Gelu", hidden), f"{layer}.fc2")

    def _added(self, x: str, rows: str, layer: str) -> str:
        return self._g.op("Add", x, self._g.linear(rows, *self._weights.linear(layer)))

    def _norm(self, x: str, layer: str) -> str:
        scale, bias = (self._weights[f"{layer}.{part}"] for part in ("weight", "bias"))
        return self._g.op("LayerNormalization", x, scale, bias)
