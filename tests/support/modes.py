"""The ways to spread a model over ranks, and a gather for each that owes nothing to the package."""

import contextlib
import json
import os
import re

import torch
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from tests.support import cpu_ranks, systems, tiny

PERSISTENCE_THRESHOLD = 1000  # under ZeRO-3 the attention's factors stay whole on every rank, and the MLP's do not


def settings(mode, output, *, zero=None, **overrides):
    """Training arguments for `ddp`, `zero1` to `zero3`, or `fsdp1` or `fsdp2` with `-full` or `-sharded`."""
    cpu_ranks.forget_the_last_trainer()
    chosen = {"bf16": False, "gradient_checkpointing": False}
    if mode.startswith("zero"):
        config = json.loads((systems.ROOT / "configs/deepspeed/zero3.json").read_text())
        config["zero_optimization"] |= {
            "stage": int(mode[4]),
            "stage3_param_persistence_threshold": PERSISTENCE_THRESHOLD,
        }
        config["zero_optimization"] |= zero or {}
        chosen |= {"bf16": True, "deepspeed": config | {"zero_force_ds_cpu_optimizer": False}}
    elif mode.startswith("fsdp"):
        version, state_dict, *flat = mode.removeprefix("fsdp").split("-")
        kind = f"{state_dict.upper()}_STATE_DICT"
        config = {"version": int(version), "state_dict_type": kind, "sync_module_states": False}
        config |= {"use_orig_params": not flat}
        os.environ.update(FSDP_VERSION=version, FSDP_STATE_DICT_TYPE=kind)  # where older transformers takes them from
        chosen |= {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
    else:
        chosen |= {"use_cpu": True}
    return tiny.settings(output, **chosen | overrides)


def dtype(mode):
    return torch.bfloat16 if mode.startswith("zero") else torch.float32


def is_sharded(model):
    return isinstance(model, FullyShardedDataParallel) or any(
        isinstance(parameter, DTensor) or parameter.numel() == 0 for parameter in model.parameters()
    )


def _gathered(parameter):
    if not hasattr(parameter, "ds_id"):
        return contextlib.nullcontext()
    import deepspeed  # the tests for GPUs run without it

    return deepspeed.zero.GatheredParameters([parameter])


def independent_gather(model):
    """Every parameter, by the public route of whichever library holds it."""
    if isinstance(model, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(model):
            return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    whole = {}
    for name, parameter in model.named_parameters():
        with _gathered(parameter):
            whole[name] = (parameter.full_tensor() if isinstance(parameter, DTensor) else parameter).detach().clone()
    return {re.sub(r"(_checkpoint_wrapped_module|_orig_mod)\.", "", name): tensor for name, tensor in whole.items()}


class Witness(transformers.TrainerCallback):
    """Keeps the weights that the model held at each checkpoint."""

    def __init__(self, get_model):
        self.weights = {}
        self.get_model = get_model

    def on_save(self, args, state, control, **kwargs):
        self.weights[state.global_step] = independent_gather(self.get_model())
