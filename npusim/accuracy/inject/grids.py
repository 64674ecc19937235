"""Floats, rounded as a quantized model rounds them: with a scale and a zero point."""

from typing import Any

import torch
from torch import Tensor


def on_grid(values: Tensor, scale: Any, zero: Any, low: int = 0, high: int = 255) -> Tensor:
    return (values / scale).round().clamp(low - zero, high - zero) * scale


def on_own_grid(values: Tensor, reduce_range: bool = False) -> Tensor:
    """Dynamic quantization, of each request by itself."""
    rows, high = values.flatten(1), 127 if reduce_range else 255
    least, most = rows.amin(1, keepdim=True).clamp(max=0), rows.amax(1, keepdim=True).clamp(min=0)
    scale = ((most - least) / high).clamp(min=torch.finfo().eps)
    return on_grid(rows, scale, (-least / scale).round(), 0, high).view(values.shape)
