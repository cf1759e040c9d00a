"""A chat model the size of Qwen3-4B with no weights, for vLLM's `--load-format dummy`.

Random weights choose tokens at random. Each token is therefore spelt as a word of ordinary replies,
with its punctuation, so that a voice gets clauses of an ordinary length.
"""

import json
from itertools import cycle

QWEN3_4B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "vocab_size": 151_936,
    "num_hidden_layers": 36,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "hidden_act": "silu",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rope_theta": 5_000_000,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    # As in its publisher's FP8 checkpoint, which compose runs.
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
# 4.8 times the weights, as an H200 has 4.8 times an RTX 4090's bandwidth and arithmetic.
DESKTOP = QWEN3_4B | {"intermediate_size": 64_384}
TINY = QWEN3_4B | {"vocab_size": 16_384, "num_hidden_layers": 1, "hidden_size": 64}
del TINY["quantization_config"]
_REPLIES = """
Good morning, and thank you for calling us today. I have found your booking, and the table is
ready for seven. Would you like to sit by the window or in the garden? If your plans change, just
let us know before noon. There is a car park behind the building, which is free in the evening.
We will send you a message with all of the details. Can I help you with anything else?
"""
_UNKNOWN, _END = "<unknown>", "<end>"
# The callers' instructions differ by a number below this. Any other word of a prompt is unknown.
_NUMBERS = 2000
_TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}assistant"


def write(folder, config):
    spellings = [_UNKNOWN, _END, *map(str, range(_NUMBERS))]
    # No two may be alike, so each word has a suffix, which decoding turns into a space.
    numbered = zip(range(len(spellings), config["vocab_size"]), cycle(_REPLIES.split()))
    spellings += [f"{word}#{number}" for number, word in numbered]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    replace = [
        {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
        for pattern, content in ((r"^\d+$", "and "), (r"#\d+", " "))
    ]
    files = {
        "config.json": config | {"eos_token_id": spellings.index(_END)},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": spellings.index(_END), "content": _END, "special": True, **plain}
            ],
            "pre_tokenizer": {"type": "Whitespace"},
            "decoder": {"type": "Sequence", "decoders": [*replace, {"type": "Fuse"}]},
            "model": {
                "type": "WordLevel",
                "unk_token": _UNKNOWN,
                "vocab": {spelling: number for number, spelling in enumerate(spellings)},
            },
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": _END,
            "chat_template": _TEMPLATE,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
