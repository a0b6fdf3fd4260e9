"""Patches that let the real DeepSpeed and FSDP run on CPU ranks. They belong to the tests alone."""

import atexit
import contextlib
import importlib
import os
import time

import torch
import transformers.training_args
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

# gloo's threads take the GIL to let go of a finished collective's tensors. If Python is already shutting down by
# then, the rank aborts with "terminate called without an active exception".
atexit.register(time.sleep, 1)


def allow_deepspeed():
    backend = importlib.import_module("deepspeed.comm.torch")  # as an attribute, that name is torch itself
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    backend.build_shm_op = lambda: None  # saves a long compile

    # DeepSpeed 0.18 starts several all-gathers and waits for the last. NCCL finishes them in order, but gloo does
    # not, so that a parameter can be read while it is still uninitialised memory.
    all_gather = backend.TorchBackend.all_gather_into_tensor

    def in_order(*args, **kwargs):
        if handle := all_gather(*args, **kwargs):
            handle.wait()
        return handle

    backend.TorchBackend.all_gather_into_tensor = in_order

    # Older DeepSpeed drops an empty parameter group after the scheduler has counted it, which newer torch refuses.
    create_optimizer = transformers.Trainer.create_optimizer

    def without_empty_groups(self, *args, **kwargs):
        optimizer = create_optimizer(self, *args, **kwargs)
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        return optimizer

    transformers.Trainer.create_optimizer = without_empty_groups
    # Older DeepSpeed fails to set this counter on a module that older PEFT has wrapped for `modules_to_save`.
    torch.nn.Module.ds_grads_remaining = 0


def allow_fsdp():
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()
    initialize = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:  # accelerate ignores it on CPUs, and would run DDP
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


def forget_the_last_trainer():
    """accelerate and transformers keep a trainer's sharding in global state."""
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        if name != "ACCELERATE_TORCH_DEVICE":
            del os.environ[name]
