"""The encoder's attention as a Triton kernel.

In a crowd, most of the GPU's time goes to reading the encoder's KV. vLLM's general kernel looks
up a page for each key and a stream for each program. Here a program is one head of one stream,
and it reads a page at a time.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

_TILE_FRAMES = 64
_WARPS = 2
_STAGES = 2
# The fewest rows that a matrix product takes.
_ROWS = 16
# So few streams leave the GPU room to work on the parts of a long span side by side.
_FEW_STREAMS = 64


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    queries,
    cache,
    outputs,
    query_starts,
    lengths,
    pages,
    scale,
    QUERY_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    FRAME_STRIDE: tl.constexpr,
    PAGE_FRAMES: tl.constexpr,
    WINDOW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
):
    head, stream = tl.program_id(0), tl.program_id(1)
    first_query = tl.load(query_starts + stream)
    count = tl.load(query_starts + stream + 1) - first_query
    length = tl.load(lengths + stream)
    # A CUDA graph's spare streams have no queries.
    for first_row in range(tl.program_id(2) * ROWS, count, tl.num_programs(2) * ROWS):
        rows, columns = first_row + tl.arange(0, ROWS), tl.arange(0, WIDTH)
        is_real = (rows < count)[:, None]
        at = head * WIDTH + columns[None, :]
        query = tl.load(queries + (first_query + rows[:, None]) * QUERY_STRIDE + at, is_real, 0.0)
        positions = length - count + rows
        oldest = tl.maximum(length - count + first_row + 1 - WINDOW, 0)
        end = tl.minimum(length - count + first_row + ROWS, length)
        # Finite, because a row may see no key in a tile.
        peak = tl.full((ROWS,), -1e30, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        mixed = tl.zeros((ROWS, WIDTH), tl.float32)
        for start in range(oldest // TILE * TILE, end, TILE):
            page = tl.load(pages + stream * TABLE_STRIDE + start // PAGE_FRAMES).to(tl.int64)
            frames = start + tl.arange(0, TILE)
            slots = start % PAGE_FRAMES + tl.arange(0, TILE)
            tile = cache + page * PAGE_STRIDE + head * HEAD_STRIDE
            tile += slots[:, None] * FRAME_STRIDE + columns[None, :]
            # The rest of a page is another request's, and may hold anything.
            is_written = (frames < length)[:, None]
            keys, values = tl.load(tile, is_written, 0.0), tl.load(tile + WIDTH, is_written, 0.0)
            age = positions[:, None] - frames[None, :]
            scores = tl.dot(query, tl.trans(keys)) * scale
            scores = tl.where((age >= 0) & (age < WINDOW), scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * fading + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None])
            peak = new_peak
        result = (mixed / total[:, None]).to(outputs.dtype.element_ty)
        tl.store(outputs + (first_query + rows[:, None]) * OUTPUT_STRIDE + at, result, is_real)


def attend(
    query: Tensor, cache: Tensor, output: Tensor, batch: Any, scale: float, window_frames: int
) -> None:
    """`cache` is [page, head, frame, key and value], and already holds the queries' own frames."""
    _, heads, page_frames, _ = cache.shape
    streams = len(batch.seq_lens)
    parts = triton.cdiv(batch.max_query_len, _ROWS) if streams <= _FEW_STREAMS else 1
    _attend[heads, streams, parts](
        query,
        cache,
        output,
        batch.query_start_loc,
        batch.seq_lens,
        batch.block_table,
        scale * math.log2(math.e),
        query.stride(0),
        output.stride(0),
        batch.block_table.stride(0),
        *cache.stride()[:3],
        page_frames,
        window_frames,
        query.shape[2],
        _ROWS,
        math.gcd(_TILE_FRAMES, page_frames),
        num_warps=_WARPS,
        num_stages=_STAGES,
    )


def replace_attention(attention: Any) -> None:
    """Leaves alone a layer for which the user has chosen another back end or a quantised cache."""
    impl = attention.impl
    if not isinstance(impl, TritonAttentionImpl) or impl.kv_cache_dtype != "auto":
        return

    def forward(
        layer: Any, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, batch: Any, **to: Any
    ) -> Tensor:
        impl.do_kv_cache_update(layer, key, value, cache, batch.slot_mapping)
        attend(query, cache, to["output"], batch, impl.scale, impl.sliding_window[0] + 1)
        return to["output"]

    impl.forward = forward
