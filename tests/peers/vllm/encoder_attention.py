"""Prints how far the encoder's kernel is from plain attention, for each case on standard input.

It runs in vLLM's environment: on a GPU, or with TRITON_INTERPRET=1 on a CPU.
"""

import json
import sys
from types import SimpleNamespace

import torch

from antiphon_engine.voxtral.decode.attention import attend

HEADS, WIDTH = 2, 64
UNTOUCHED = 7.0


def error(streams, window, page_frames):
    """A stream with no queries is a CUDA graph's spare one. All that no query may see is NaN."""
    lengths, counts = zip(*streams, strict=True)
    starts = torch.tensor([0, *counts]).cumsum(0)
    table = torch.randperm(len(lengths) * 32).view(-1, 32).int() + 1
    cache = torch.full((table.numel() + 1, page_frames, HEADS, 2 * WIDTH), torch.nan)
    query = torch.randn(sum(counts) + 4, 3, HEADS, WIDTH)[:, 0]
    expected = torch.full(query.shape, UNTOUCHED)
    for stream, (length, count) in enumerate(each for each in streams if each[1]):
        table[stream, : max(0, length - count + 1 - window) // page_frames] = 0
        frames, written = torch.arange(length), torch.randn(length, HEADS, 2 * WIDTH)
        cache[table[stream, frames // page_frames], frames % page_frames] = written
        age = frames[-count:, None] - frames
        rows = slice(starts[stream], starts[stream + 1])
        expected[rows] = torch.nn.functional.scaled_dot_product_attention(
            query[rows].transpose(0, 1),
            *written.transpose(0, 1).split(WIDTH, dim=2),
            attn_mask=(age >= 0) & (age < window),
        ).transpose(0, 1)
    cache[0] = torch.nan
    batch = SimpleNamespace(
        query_start_loc=starts.int(),
        # Too low for a long span, so that one program takes several parts of it.
        max_query_len=32,
        seq_lens=torch.tensor(lengths).int(),
        block_table=table,
    )
    output = torch.full(query.shape, UNTOUCHED)
    attend(query, cache.transpose(1, 2), output, batch, WIDTH**-0.5, window)
    return (output - expected).abs().nan_to_num(1e9).max().item()


torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
print(json.dumps([error(*case) for case in json.load(sys.stdin)]))
