"""Our quick quantization, held against that of bitsandbytes."""

import pytest
import torch
from bitsandbytes import functional

from servable_lora.training.forward.job import Quantization
from servable_lora.training.forward.quantized_values import as_quantized


@pytest.mark.parametrize("shape", [(512, 256), (10, 20)])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_the_values_are_those_of_bitsandbytes(kind, is_nested, shape):
    torch.manual_seed(0)
    stored = torch.randn(shape)
    stored[:4] = 0
    before = stored.clone()
    packed, state = functional.quantize_4bit(
        stored.half().float(), blocksize=64, compress_statistics=is_nested, quant_type=kind
    )
    theirs = functional.dequantize_4bit(packed, state)

    ours = as_quantized(stored, Quantization(kind, 64, is_nested, "float16"))
    on_a_border = ~torch.isclose(ours, theirs, atol=1e-3, rtol=1e-3)
    assert on_a_border.float().mean() < 1e-3
    as_quantized(stored, Quantization(kind, 64))
    assert torch.equal(stored, before)
