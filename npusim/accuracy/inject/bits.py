"""Rounding to number formats, and flipping bits in them. Values are always held as fp32."""

import numpy as np
import torch

from npusim.accuracy.inject import kernels
from npusim.hardware.formats import FORMATS, FormatName, is_microscaled

Scales = float | np.ndarray
TORCH_TYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}


def largest_integer(name: FormatName) -> int:
    return 2 ** (FORMATS[name].bits - 1) - 1


def round_to(values: torch.Tensor, name: FormatName, scale: float = 1.0) -> torch.Tensor:
    """The nearest values that the format holds; fp32 gives the same tensor back.

    `scale` is the worth of an integer format's lowest bit. Integers and fp8 saturate. An MX or
    NVFP4 tensor stays as it is, since its blocks follow the K of the product that takes it.
    """
    if name == "fp32" or is_microscaled(name):
        return values
    if not FORMATS[name].is_float:
        top = float(largest_integer(name))
        return (values / scale).round_().clamp_(-top - 1, top).mul_(scale)
    if name == "fp8":
        top = torch.finfo(torch.float8_e4m3fn).max
        values = values.clamp(-top, top)
    return values.to(TORCH_TYPES[name]).float()


def _in_steps(values: np.ndarray, name: FormatName, scale: Scales) -> np.ndarray:
    """As the format stores them, with an integer counted in its lowest bit."""
    if FORMATS[name].is_float:
        return round_to(torch.tensor(values, dtype=torch.float32), name).double().numpy()
    top = largest_integer(name)
    return np.clip(np.rint(np.float32(values) / np.float32(scale)).astype(float), -top - 1, top)


def stored_words(values: np.ndarray, name: FormatName, scale: Scales = 1.0) -> np.ndarray:
    """Each value's bits."""
    return kernels.encoded(_in_steps(values, name, scale), *FORMATS[name])


def flip_bits(
    values: np.ndarray, masks: np.ndarray, name: FormatName, scale: Scales = 1.0
) -> np.ndarray:
    """Each value as the format stores it, with the bits of its mask flipped."""
    stored, masks = _in_steps(values, name, scale), np.array(masks, np.int64)
    flipped = kernels.damaged(stored, np.zeros_like(masks), masks, *FORMATS[name])
    return (flipped if FORMATS[name].is_float else flipped * scale).astype(np.float32)
