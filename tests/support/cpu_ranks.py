"""Patches that let the real DeepSpeed and FSDP run on CPU ranks. They belong to the tests alone."""

import sys

import torch
import transformers.training_args
from accelerate import DistributedType, PartialState


def allow_deepspeed():
    import deepspeed.comm.torch  # noqa: F401

    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # saves a long compile

    # Older DeepSpeed drops an empty parameter group after the scheduler has counted it, which newer torch refuses.
    create_optimizer = transformers.Trainer.create_optimizer

    def without_empty_groups(self, *args, **kwargs):
        optimizer = create_optimizer(self, *args, **kwargs)
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        return optimizer

    transformers.Trainer.create_optimizer = without_empty_groups
    # Older DeepSpeed fails to set this counter on a module that older PEFT has wrapped for `modules_to_save`.
    torch.nn.Module.ds_grads_remaining = 0
