"""The tensors here have the names, types and shapes that each quantizer writes for a 96 by 256 weight."""

import pytest

from servable_lora.artifacts.base_layers import Experts, find_layers
from servable_lora.formats.headers import read_header
from servable_lora.formats.scanning import Tensor
from tests.support import zoo

FOUR_BITS = {"config_groups": {"group_0": {"weights": {"num_bits": 4}}}}
GROUPS = {"scales": ("F16", 2, 96), "qzeros": ("I32", 2, 12)}


@pytest.mark.parametrize(
    ("parts", "config", "size"),
    [
        pytest.param({"qweight": ("I32", 32, 96), "g_idx": ("I32", 256), **GROUPS}, {}, (96, 256), id="gptq"),
        pytest.param({"qweight": ("I32", 24, 96), **GROUPS, "qzeros": ("I32", 2, 9)}, {}, (96, 256), id="gptq 3-bit"),
        pytest.param({"qweight": ("I32", 256, 12), **GROUPS}, {}, (96, 256), id="awq"),
        pytest.param({"weight": ("F8_E4M3", 96, 256), "weight_scale_inv": ("F32", 1, 2)}, {}, (96, 256), id="fp8"),
        pytest.param({"weight_packed": ("I32", 96, 32)}, FOUR_BITS, (96, 256), id="compressed-tensors"),
        pytest.param({"weight_packed": ("U8", 96, 128)}, {}, (96, 256), id="nvfp4"),
        pytest.param({"weight": ("U8", 96, 128), "weight_scale_2": ("F32",)}, {}, (96, 256), id="modelopt"),
        pytest.param({"weight": ("I8", 96, 256), "SCB": ("F32", 96)}, {}, (96, 256), id="bitsandbytes 8-bit"),
        pytest.param({"weight": ("U8", 12288, 1), "weight.absmax": ("F32", 384)}, {}, 96 * 256, id="bitsandbytes"),
        pytest.param({"weight": ("U32", 96, 32), "scales": ("F16", 96, 4)}, {}, None, id="unknown packing"),
        pytest.param({"weight_packed": ("I32", 96, 32)}, {"config_groups": 3}, None, id="odd config"),
    ],
)
def test_a_quantized_weight(parts, config, size):
    tensors = {f"mlp.up_proj.{leaf}": Tensor(dtype, tuple(shape)) for leaf, (dtype, *shape) in parts.items()}
    assert find_layers(tensors, config) == ({"mlp.up_proj": size}, {})


@pytest.mark.parametrize(
    ("name", "layer", "inner"), [("qwen3_moe", "mlp", 48), ("mixtral", "block_sparse_moe", 48), ("gpt_oss", "mlp", 96)]
)
def test_experts_as_transformers_saves_them(tmp_path, name, layer, inner):
    _, experts = find_layers(read_header(zoo.save(name, tmp_path) / "model.safetensors"), {})
    assert experts == {f"model.layers.{n}.{layer}.experts": Experts(4, (64, inner)) for n in (0, 1)}


def test_mxfp4_experts():
    shapes = {"gate_up_proj_blocks": (8, 192, 2, 16), "down_proj_blocks": (8, 64, 3, 16)}
    tensors = {f"mlp.experts.{name}": Tensor("U8", shape) for name, shape in shapes.items()}
    assert find_layers(tensors, {})[1] == {"mlp.experts": Experts(8, (64, 96))}
