"""Converts a Llama-architecture chat model to an 8-bit network."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.onnx_kit.graph import Graph, writing
from antiphon_engine.onnx_kit.store import Source
from antiphon_engine.onnx_kit.tokenizer import Tokenizer
from antiphon_engine.onnx_kit.weights import Weights

NETWORK = "network.onnx"
SETTINGS = "chat.json"


def convert_llama(source: Source, folder: Path) -> None:
    config = source.json("config.json")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {"rope_type": "default"}
    if config.get("model_type") != "llama" or rope.get("rope_type") != "default":
        raise StartupError(
            f"{source.name} is not a plain Llama-architecture model, such as SmolLM2. "
            "Serve it with vLLM, llama.cpp or Ollama, and pass --llm-url."
        )
    heads = config["num_attention_heads"]
    config["rope_theta"] = rope.get("rope_theta") or config.get("rope_theta", 10_000)
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // heads
    config["num_key_value_heads"] = config.get("num_key_value_heads") or heads
    shutil.copyfile(source.file("tokenizer.json"), folder / "tokenizer.json")
    (folder / SETTINGS).write_text(json.dumps(_settings(source, config, Tokenizer(folder))))
    with writing(folder / NETWORK) as graph:
        _write_network(graph, Weights(source.weight_files()), config)


def _settings(source: Source, config: Any, tokenizer: Tokenizer) -> dict[str, Any]:
    template = source.json("tokenizer_config.json").get("chat_template")
    if not isinstance(template, str):
        template = source.file("chat_template.jinja").read_text("utf-8")
    end = config["eos_token_id"]
    end_ids = end if isinstance(end, list) else [end]
    bos_token, eos_token = tokenizer.names([config["bos_token_id"], end_ids[0]])
    return {
        "template": template,
        "bos_token": bos_token,
        "eos_token": eos_token,
        "end_ids": end_ids,
        "max_positions": config["max_position_embeddings"],
        "layers": config["num_hidden_layers"],
        "kv_heads": config["num_key_value_heads"],
        "head_width": config["head_dim"],
    }


def _write_network(g: Graph, weights: Weights, config: Any) -> None:
    """Reads `ids`, which end at position `last`, and gives the `logits` of the token to follow.

    `past.N` and `present.N` are the keys and values. They are bound to the same memory.
    """

    def norm(rows: str, name: str) -> str:
        scale, epsilon = weights[f"{name}.weight"], float(config["rms_norm_eps"])
        return g.op("SimplifiedLayerNormalization", rows, scale, epsilon=epsilon)

    def linear(rows: str, *layers: str) -> str:
        return g.linear(rows, *weights.linear(*layers))

    width = config["head_dim"]
    speeds = float(config["rope_theta"]) ** (-np.arange(0, width, 2) / width)
    angles = np.outer(np.arange(config["max_position_embeddings"]), speeds)
    rotation = [g.op("Identity", turn(angles).astype(np.float32)) for turn in (np.cos, np.sin)]
    last = g.input("last", "int32")
    length = g.op("Add", last, np.ones(1, np.int32))
    x = g.embedding(g.input("ids", "int64"), weights["model.embed_tokens.weight"])
    for number in range(config["num_hidden_layers"]):
        name, slots = f"model.layers.{number}", (2 * number, 2 * number + 1)
        projections = (f"{name}.self_attn.{part}_proj" for part in "qkv")
        packed = linear(norm(x, f"{name}.input_layernorm"), *projections)
        attended, *present = g.node(
            "com.microsoft:GroupQueryAttention",
            [packed, "", "", *(g.input(f"past.{n}") for n in slots), last, length, *rotation],
            [f"attended.{number}", *(f"present.{n}" for n in slots)],
            num_heads=config["num_attention_heads"],
            kv_num_heads=config["num_key_value_heads"],
            do_rotary=1,
        )
        for output in present:
            g.output(output)
        x = g.op("Add", x, linear(attended, f"{name}.self_attn.o_proj"))
        normed = norm(x, f"{name}.post_attention_layernorm")
        gate, up = g.split(linear(normed, f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"), 2)
        hidden = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)
        x = g.op("Add", x, linear(hidden, f"{name}.mlp.down_proj"))
    head = "lm_head" if "lm_head.weight" in weights else "model.embed_tokens"
    g.output("logits", linear(norm(g.op("Gather", x, -1, axis=1), "model.norm"), head))
