"""vLLM's loader and GPU kernels on each module of an adapter. On a CPU, Triton's interpreter runs them.

python lora_kernels.py ADAPTER INPUTS.pt OUTPUTS.pt      (in vLLM's interpreter)
"""

import os
import sys
from pathlib import Path

DEVICE = "cuda" if os.environ.get("CUDA_VISIBLE_DEVICES") else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path[0] = str(Path(__file__).parents[2] / "src/servable_lora/engines/vllm/scripts")
    import meta_model

    meta_model.import_for_cpu()

import torch  # noqa: E402
from vllm.config.lora import LoRAConfig  # noqa: E402
from vllm.lora.layers import LoRAMapping  # noqa: E402
from vllm.lora.lora_model import LoRAModel  # noqa: E402
from vllm.lora.peft_helper import PEFTHelper  # noqa: E402
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU  # noqa: E402


def update(lora, inputs):
    """Every second token belongs to a request without an adapter."""
    x = inputs.to(DEVICE)
    tokens = [n % 2 for n in range(len(inputs))]
    wrapper = PunicaWrapperGPU(len(x), len(x), DEVICE, lora_config=LoRAConfig(max_loras=1))
    wrapper.update_metadata(LoRAMapping(tokens, tokens, is_prefill=True), [1], 2, 0)
    lora.optimize()  # which multiplies lora_B by the scale
    a, b = (each[None, None].to(x).contiguous() for each in (lora.lora_a, lora.lora_b))
    y = x.new_zeros(len(x), b.shape[2])
    wrapper.add_lora_linear(y, x, (a,), (b,), 1.0, (b.shape[2],))
    return y.float().cpu()


def main(folder, inputs_file, outputs_file):
    inputs = torch.load(inputs_file)
    names = {name.rpartition(".")[2] for name in inputs}
    adapter = LoRAModel.from_local_checkpoint(folder, names, PEFTHelper.from_local_dir(folder, None), device="cpu")
    torch.save({name: update(adapter.loras[name], each) for name, each in inputs.items()}, outputs_file)


main(*sys.argv[1:])
