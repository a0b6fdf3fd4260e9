"""The values that are left of a weight after bitsandbytes has quantized it."""

import numpy as np
import torch

from servable_lora.training.forward.job import Quantization

_NESTED_BLOCK_SIZE = 256
_BLOCKS_AT_ONCE = 1024
"""So few stay in the processor's cache."""


def as_quantized(values: torch.Tensor, quantization: Quantization) -> torch.Tensor:
    values = values.to(getattr(torch, quantization.dtype)).float()
    if quantization.kind == "int8":
        return in_8_bits(values)
    return _in_4_bits(values, quantization)


def in_8_bits(values: torch.Tensor) -> torch.Tensor:
    step = values.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (values / step).round() * step


def _in_4_bits(values: torch.Tensor, quantization: Quantization) -> torch.Tensor:
    """bitsandbytes gives the same values, but on a CPU it would take minutes for each pass through a 7B model."""
    from bitsandbytes import functional

    code = functional.get_4bit_type(quantization.kind, device="cpu")  # type: ignore[no-untyped-call]
    levels = np.sort(code.numpy())
    borders = (levels[1:] + levels[:-1]) / 2
    padding = -values.numel() % quantization.block_size
    blocks = torch.nn.functional.pad(values.flatten(), (0, padding)).reshape(-1, quantization.block_size)

    scales = torch.maximum(blocks.amax(1), -blocks.amin(1))
    blocks /= scales.clamp_min(1e-30)[:, None]
    for part in blocks.split(_BLOCKS_AT_ONCE):  # type: ignore[no-untyped-call]
        scaled = part.numpy()
        nearest = np.zeros(scaled.shape, np.uint8)
        for border in borders:
            nearest += (scaled > border).view(np.uint8)
        levels.take(nearest, out=scaled, mode="clip")

    if quantization.is_nested:
        mean = scales.mean()
        packed, state = functional.quantize_blockwise(scales - mean, blocksize=_NESTED_BLOCK_SIZE)
        scales = functional.dequantize_blockwise(packed, state) + mean
    blocks *= scales[:, None]
    return blocks.flatten()[: values.numel()].reshape(values.shape)
