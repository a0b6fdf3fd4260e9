"""The scenarios of `test_loop.py`: training loops without a Trainer."""

import functools

import deepspeed
import torch
import transformers
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

from servable_lora import UsageError, save
from tests.support import cpu_ranks, modes, scenarios, tiny


def wrapped(base, mode):
    """The model as the loop calls it, and a function from a loss to a finished step."""
    model = tiny.lora_model(base)
    if mode == "fsdp2":
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        for unit in [*model.base_model.model.model.layers, model]:
            fully_shard(unit, mesh=mesh)
    elif mode == "fsdp1":
        is_block = functools.partial(lambda_auto_wrap_policy, lambda_fn=lambda m: "DecoderLayer" in type(m).__name__)
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=is_block, use_orig_params=True, device_id=torch.device("cpu")
        )
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2)
    if mode == "zero3":
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        }
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        return engine, lambda loss: (engine.backward(loss), engine.step())
    if mode == "accelerate":
        model, optimizer = Accelerator(cpu=True).prepare(model, optimizer)
    return model, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())


def train(base, mode, after_step):
    (model, step) = wrapped(base, mode)
    losses = []
    model.train()
    for number, row in enumerate(tiny.token_lists()[scenarios.rank() :: 2][:4], 1):
        ids = torch.tensor([row["input_ids"]])
        losses.append((loss := model(input_ids=ids, labels=ids).loss).item())
        step(loss)
        after_step(model, number)
    return model, losses


def loop(base, output, mode):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    reports = []

    def save_at_every_second(model, number):
        if number % 2 == 0:
            reports.append(save(model, output / f"step-{number}", tokenizer=tokenizer, step=number).to_dict())

    model, losses = train(base, mode, save_at_every_second)
    inner = model if mode.startswith("fsdp") else model.module
    shards = (getattr(each, "ds_tensor", each) for name, each in inner.named_parameters() if "lora" in name)
    is_sharded = any(each.dim() == 1 or hasattr(each, "device_mesh") for each in shards)
    seen = {"weights": modes.independent_gather(inner), "reports": reports, "losses": losses, "sharded": is_sharded}
    (output / "a file").touch()
    for name, arguments in {
        "unwritable": (model, output / "a file/out"),
        "inner": (getattr(model, "module", model), output / "inner"),
    }.items():
        try:
            seen[name] = save(*arguments, probe=False).verdict
        except (OSError, UsageError) as error:
            seen[name] = f"{type(error).__name__}: {error}"
    return seen | {"stock losses": train(base, mode, lambda *_: None)[1]}


if __name__ == "__main__":
    cpu_ranks.allow_deepspeed()
    cpu_ranks.allow_fsdp()
    torch.distributed.init_process_group("gloo")
    scenarios.main(globals())
