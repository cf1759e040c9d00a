"""`layers.apply_norm` in three Triton kernels. A clause has 70 norms, of 20 kernels each without.

No kernel is specialised on a length, so each is compiled once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from antiphon_engine.kokoro.network.layers import EPSILON, LEAK, Norm, Span

_PARTS = 128
_TILE_ROWS = 32
_TILE_CHANNELS = 128
_FEW_CHANNELS = 16


@triton.jit
def _sum_parts(  # type: ignore[no-untyped-def]
    x, count, sums, width, PARTS: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr
):
    """Sums the distances from the first row, and their squares: a large mean costs no precision."""
    part, real_rows = tl.program_id(0), tl.load(count)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    exists = channels < width
    first = tl.load(x + channels, exists, 0.0).to(tl.float32)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    squares = tl.zeros((ROWS, CHANNELS), tl.float32)
    start = part * ROWS
    while start < real_rows:
        rows = start + tl.arange(0, ROWS)
        real = (rows < real_rows)[:, None] & exists[None, :]
        tile = tl.load(x + rows[:, None] * width + channels[None, :], real, 0.0).to(tl.float32)
        tile = tl.where(real, tile - first[None, :], 0.0)
        total += tile
        squares += tile * tile
        start += PARTS * ROWS
    tl.store(sums + part * width + channels, tl.sum(total, 0), exists)
    tl.store(sums + (PARTS + part) * width + channels, tl.sum(squares, 0), exists)


@triton.jit
def _fit_line(  # type: ignore[no-untyped-def]
    x,
    count,
    sums,
    matrix,
    bias,
    style,
    line,
    width,
    EPSILON: tl.constexpr,
    PARTS: tl.constexpr,
    STYLE: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Each channel's slope and offset, which norm it and style it at once."""
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    real_rows = tl.load(count).to(tl.float32)
    parts = sums + tl.arange(0, PARTS)[:, None] * width + channels[None, :]
    distance = tl.sum(tl.load(parts), 0) / real_rows
    variance = tl.sum(tl.load(parts + PARTS * width), 0) / real_rows - distance * distance
    traits = tl.load(style + tl.arange(0, STYLE))[None, :]
    rows = matrix + channels[:, None] * STYLE + tl.arange(0, STYLE)[None, :]
    gain = tl.sum(tl.load(rows) * traits, 1) + tl.load(bias + channels)
    shift = tl.sum(tl.load(rows + width * STYLE) * traits, 1) + tl.load(bias + width + channels)
    slope = (1 + gain) / tl.sqrt(tl.maximum(variance, 0.0) + EPSILON)
    mean = tl.load(x + channels).to(tl.float32) + distance
    tl.store(line + channels, slope)
    tl.store(line + width + channels, shift - mean * slope)


@triton.jit(do_not_specialize=["all_rows"])
def _activate(  # type: ignore[no-untyped-def]
    x,
    count,
    line,
    snake,
    out,
    all_rows,
    width,
    IS_SNAKE: tl.constexpr,
    LEAK: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    exists = channels < width
    places = rows[:, None] * width + channels[None, :]
    real = (rows < tl.load(count))[:, None] & exists[None, :]
    y = tl.load(x + places, real, 0.0).to(tl.float32)
    y = y * tl.load(line + channels, exists, 0.0)[None, :]
    y += tl.load(line + width + channels, exists, 0.0)[None, :]
    if IS_SNAKE:
        frequency = tl.load(snake + channels, exists, 1.0)[None, :]
        wave = tl.sin(y * frequency)
        y += wave * wave * (1 / frequency)
    else:
        y = tl.where(y > 0, y, y * LEAK)
    y = tl.where(real, y, 0.0).to(out.dtype.element_ty)
    tl.store(out + places, y, (rows < all_rows)[:, None] & exists[None, :])


def apply_norm(norm: Norm, x: Tensor, style: Tensor, span: Span) -> Tensor:
    x = x.contiguous()
    rows, width = x.shape
    sums = x.new_empty((2, _PARTS, width), dtype=torch.float32)
    line = x.new_empty((2, width), dtype=torch.float32)
    out = torch.empty_like(x)
    columns = triton.cdiv(width, _TILE_CHANNELS)
    _sum_parts[_PARTS, columns](x, span.count, sums, width, _PARTS, _TILE_ROWS, _TILE_CHANNELS)
    _fit_line[(width // _FEW_CHANNELS,)](
        *(x, span.count, sums, norm.matrix, norm.bias, style, line, width),
        *(EPSILON, _PARTS, len(style), _FEW_CHANNELS),
    )
    is_snake = norm.snake is not None
    _activate[triton.cdiv(rows, _TILE_ROWS // 2), columns](
        *(x, span.count, line, norm.snake if is_snake else line, out, rows, width),
        *(is_snake, LEAK, _TILE_ROWS // 2, _TILE_CHANNELS),
    )
    return out
