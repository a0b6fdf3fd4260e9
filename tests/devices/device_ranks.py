"""The scenarios of `test_training_on_a_device.py`, which run on one rank."""

import os

import torch
import transformers
from peft import get_peft_model

from servable_lora import ServableLoRA
from tests.support import cpu_ranks, modes, scenarios, tiny

ON_A_CPU = os.environ["ACCELERATE_TORCH_DEVICE"] == "cpu"


def _model(base, mode):
    transformers.set_seed(0)
    options = {}
    if mode == "4-bit":
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        options = {"quantization_config": config, "device_map": {"": os.environ["ACCELERATE_TORCH_DEVICE"]}}
    dtype = torch.float32 if mode.startswith("fsdp") else torch.bfloat16
    model = tiny.load(base, dtype, attn_implementation="eager", **options)
    if mode == "hooked":
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    return get_peft_model(model, tiny.lora_config())


def train(base, output, mode, which):
    settings = modes.settings(mode, output, bf16=True)
    arguments = transformers.TrainingArguments(**settings | {"use_cpu": ON_A_CPU and "use_cpu" in settings})
    witness = modes.Witness(lambda: trainer.model)
    trainer = transformers.Trainer(
        model=_model(base, mode),
        args=arguments,
        train_dataset=tiny.token_lists(),
        callbacks=[witness, *[ServableLoRA()] * (which == "ours")],
    )
    trainer.train()
    trainer.save_model()
    return {
        "losses": tiny.losses(trainer),
        "weights": {
            step: {n: t.cpu() for n, t in each.items() if ".lora_" in n} for step, each in witness.weights.items()
        },
        "place": (arguments.device.type, str(torch.distributed.get_backend())),
    }


if __name__ == "__main__":
    if ON_A_CPU:
        cpu_ranks.allow_deepspeed()
        cpu_ranks.allow_fsdp()
    torch.use_deterministic_algorithms(True, warn_only=True)
    scenarios.main(globals())
