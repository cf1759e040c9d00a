"""Writes Voxtral checkpoints with no trained weights: `python checkpoint.py SIZE FOLDER`.

Runs in vLLM's environment. Every size has the real model's framing, and none says anything
about accuracy.

`tiny` has random weights in Mistral's file format, scaled so that each token depends on the
audio, on the encoder's whole window and on earlier tokens. With vLLM's dummy weights every
sound gives the same tokens. `full` has the real model's sizes and no weights, for benchmarks.
`desktop` has 4.8 times its weights, so it costs an H200 what `full` costs an RTX 4090.
"""

import base64
import json
import re
import sys
from importlib.resources import files
from pathlib import Path

SPECIALS = 1000
PAD, WORD = 32, 33
MEL = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
SIZES = {
    # (width, layers, heads, head width, feed-forward width)
    # As in the real model, a KV block holds fewer of the encoder's tokens than of the decoder's.
    "tiny": {"encoder": (128, 2, 4, 64, 256), "decoder": (128, 2, 8, 64, 256), "vocab": 2048},
    "full": {
        "encoder": (1280, 32, 32, 64, 5120),
        "decoder": (3072, 26, 32, 128, 9216),
        "vocab": 131072,
    },
}
SIZES["desktop"] = SIZES["full"] | {"decoder": (3072, 26, 32, 128, 78720)}
SHAPE_KEYS = ("dim", "n_layers", "n_heads", "head_dim", "hidden_dim")
CONDITION_DIM = 32


def params(size):
    size = {"kv_heads": 8, "windows": (750, 8192)} | size
    encoder = dict(zip(SHAPE_KEYS, size["encoder"], strict=True))
    encoder |= {"causal": True, "pos_embed": "rope", "sliding_window": size["windows"][0]}
    encoder["vocab_size"] = size["vocab"]
    encoder["audio_encoding_args"] = {**MEL, "sampling_rate": 16000, "global_log_mel_max": 1.5}
    audio = {"encoder_args": encoder, "downsample_args": {"downsample_factor": 4}}
    return {
        **dict(zip(SHAPE_KEYS, size["decoder"], strict=True)),
        "vocab_size": size["vocab"],
        "multimodal": {"whisper_model_args": audio},
        "ada_rms_norm_t_cond": True,
        "ada_rms_norm_t_cond_dim": CONDITION_DIM,
        "max_position_embeddings": 131072,
        "n_kv_heads": size["kv_heads"],
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": size["windows"][1],
        "tied_embeddings": True,
    }


def published_tekken():
    return json.loads(files("mistral_common").joinpath("data/tekken_240911.json").read_bytes())


def tekken(vocab):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    names = [f"<SPECIAL_{rank}>" for rank in range(SPECIALS)]
    for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS:
        names[token["rank"]] = token["token_str"].value
    names[24:26] = "[AUDIO]", "[BEGIN_AUDIO]"
    names[PAD : PAD + 3] = "[STREAMING_PAD]", "[STREAMING_WORD]", "[TRANSCRIBE]"
    sizes = {"default_vocab_size": SPECIALS + len(vocab), "num_vocab_tokens": len(vocab)}
    return {
        "config": {**published_tekken()["config"], **sizes, "version": "v7"},
        "vocab": vocab,
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ],
        "audio": {
            "audio_encoding_config": MEL,
            "frame_rate": 12.5,
            "sampling_rate": 16000,
            "streaming_look_ahead_ms": 2.5,
            "streaming_look_back_ms": 52.5,
            "streaming_n_left_pad_tokens": 32,
            "transcription_delay_ms": 480,
            "transcription_format": "streaming",
        },
    }


def weights(size, vocab):
    import torch

    torch.manual_seed(0)

    def matrix(*shape, gain=1.0):
        values = torch.randn(shape)
        return values * gain / values[0].numel() ** 0.5

    def layers(prefix, shape, biased):
        width, count, heads, head_width, inner = shape
        for index in range(count):
            matrices = {
                "attention.wq": matrix(heads * head_width, width, gain=3),
                "attention.wk": matrix(heads * head_width, width),
                "attention.wv": matrix(heads * head_width, width),
                "attention.wo": matrix(width, heads * head_width, gain=0.5),
                "feed_forward.w1": matrix(inner, width),
                "feed_forward.w2": matrix(width, inner),
                "feed_forward.w3": matrix(inner, width),
                "attention_norm": torch.ones(width),
                "ffn_norm": torch.ones(width),
            }
            if not biased:
                matrices["ada_rms_norm_t_cond.0"] = matrix(CONDITION_DIM, width)
                matrices["ada_rms_norm_t_cond.2"] = matrix(width, CONDITION_DIM)
            for name, values in matrices.items():
                yield f"{prefix}layers.{index}.{name}.weight", values
                if biased and name.endswith(("wq", "wv", "wo", "w2")):
                    yield f"{prefix}layers.{index}.{name}.bias", 0.1 * torch.randn(len(values))
        yield f"{prefix}norm.weight", torch.ones(width)

    ear, width = size["encoder"][0], size["decoder"][0]
    # Only whole words and blanks can win, so equal text means equal tokens.
    audible = [PAD, WORD] + [
        SPECIALS + entry["rank"]
        for entry in vocab
        if re.fullmatch(rb" [a-z]+", base64.b64decode(entry["token_bytes"]))
    ]
    embeddings = torch.zeros(size["vocab"], width)
    embeddings[audible] = matrix(len(audible), width, gain=0.3)
    embeddings[PAD] *= 2
    # Taps that sum to zero answer to change, not to loudness, which keeps the tokens varied.
    first = matrix(ear, MEL["num_mel_bins"], 3, gain=8)
    first -= first.mean(2, keepdim=True)
    adapter = matrix(width, 4, ear)
    adapter -= adapter.mean(1, keepdim=True)
    audio = "mm_streams_embeddings.embedding_module."
    return {
        f"{audio}tok_embeddings.weight": embeddings,
        f"{audio}whisper_encoder.conv_layers.0.conv.weight": first,
        f"{audio}whisper_encoder.conv_layers.0.conv.bias": 0.1 * torch.randn(ear),
        f"{audio}whisper_encoder.conv_layers.1.conv.weight": matrix(ear, ear, 3, gain=2),
        f"{audio}whisper_encoder.conv_layers.1.conv.bias": 0.1 * torch.randn(ear),
        f"{audio}audio_language_projection.0.weight": adapter.flatten(1),
        f"{audio}audio_language_projection.2.weight": matrix(width, width, gain=2),
        **dict(layers(f"{audio}whisper_encoder.transformer.", size["encoder"], biased=True)),
        **dict(layers("", size["decoder"], biased=False)),
    }


def write(folder, size, vocab, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params(size), indent=2) + "\n")
    (folder / "tekken.json").write_text(json.dumps(tekken(vocab)) + "\n")
    if tensors:
        from safetensors.torch import save_file

        save_file(tensors, folder / "consolidated.safetensors")


def main(name, folder):
    size = SIZES[name]
    vocab = published_tekken()["vocab"][: size["vocab"] - SPECIALS]
    write(Path(folder), size, vocab, weights(size, vocab) if name == "tiny" else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
