"""Running SGLang's Triton kernels for experts under Triton's interpreter. Nothing here reads an adapter."""

import torch
from sglang.kernels.ops.lora.moe import fused_moe_lora_kernel
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config
from sglang.srt.lora import lora_moe_runners


def _sort_by_expert(chosen, block, count, *args, **kwargs):
    """For a compiled helper: the places in `chosen` of each expert's tokens, padded to whole blocks."""
    groups = [(chosen.flatten() == expert).nonzero()[:, 0].tolist() for expert in range(count)]
    groups = [group + [chosen.numel()] * (-len(group) % block) for group in groups]
    places = [place for group in groups for place in group]
    experts = [expert for expert, group in enumerate(groups) for _ in group[::block]]
    return tuple(torch.tensor(each, dtype=torch.int32) for each in (places, experts, [len(places)]))


fused_moe.moe_align_block_size = _sort_by_expert
fused_moe_triton_config.get_device_name = lambda: "cpu"
lora_moe_runners._SPARSITY_FACTOR = 0  # so that it always sorts LoRA's tokens with its own Python code
fused_moe_lora_kernel.fused_moe_lora = fused_moe_lora_kernel._fused_moe_lora  # it is registered for GPUs alone
