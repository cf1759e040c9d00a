"""The largest gap between the Triton kernels and the plain norm. It needs TRITON_INTERPRET=1."""

import torch

from antiphon_engine.kokoro.network import kernels, layers

torch.manual_seed(0)
gaps = []
# The last is long enough for a program to take a second tile.
for rows, real_rows, width, is_snake in ((70, 45, 144, False), (4200, 4150, 16, True)):
    snake = torch.rand(width) + 0.5 if is_snake else None
    norm = layers.Norm(torch.randn(2, width, 128) / 30, torch.randn(2, width), snake)
    x = torch.randn(rows, width) + 20
    x[real_rows:] = torch.nan
    given = norm, x, torch.randn(128), layers.Span(rows, torch.tensor(real_rows).int())
    gaps.append((kernels.apply_norm(*given) - layers.apply_norm(*given)).abs().max())
print(torch.stack(gaps).max().item())
