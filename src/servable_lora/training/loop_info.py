"""What the callback reads from a `Trainer`, worked out from the model alone."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from servable_lora.errors import UsageError
from servable_lora.training.sharding.gather import Gather
from servable_lora.training.upstream import LoraModel


@dataclass
class LoopArguments:
    """In place of `TrainingArguments`."""

    output_dir: str
    device: torch.device
    world_size: int
    process_index: int
    should_save: bool
    bf16: bool
    fp16: bool
    metric_for_best_model: str | None = None
    eval_strategy: str = "no"
    save_strategy: str = "no"
    save_total_limit: int | None = None
    hub_strategy: str = "end"
    ddp_timeout: int = 1800
    save_on_each_node: bool = False
    load_best_model_at_end: bool = False
    push_to_hub: bool = False
    hub_always_push: bool = False

    @classmethod
    def of(cls, model: torch.nn.Module, output_dir: str) -> "LoopArguments":
        is_shared, device = dist.is_available() and dist.is_initialized(), next(model.parameters()).device
        if is_shared and device.type == "cpu" and dist.get_backend() == "nccl":  # the weights are offloaded
            device = torch.device("cuda", torch.cuda.current_device())
        size, rank = (dist.get_world_size(), dist.get_rank()) if is_shared else (1, 0)
        try:
            mixed = _mixed_precision(model, device)
        except AttributeError:  # it reads private attributes
            mixed = None
        return cls(output_dir, device, size, rank, rank == 0, mixed == torch.bfloat16, mixed == torch.float16)

    def get_warmup_steps(self, steps: int) -> int:
        return -1


@dataclass
class LoopState:
    """In place of `TrainerState`."""

    global_step: int = 0
    max_steps: int = 0
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None


def _mixed_precision(model: torch.nn.Module, device: torch.device) -> torch.dtype | None:
    """The type in which a forward pass computes, where that is not the weights' own."""
    modules: list[Any] = list(model.modules())
    if any("_original_forward" in vars(each) for each in modules):  # Accelerate has wrapped it in autocast
        mode = sys.modules["accelerate.state"].AcceleratorState._shared_state.get("_mixed_precision")
        return torch.float16 if mode == "fp16" else torch.bfloat16
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    fsdp2 = (each._get_fsdp_state()._mp_policy for each in modules if hasattr(type(each), "_get_fsdp_state"))
    policies = [*fsdp2, *(vars(each).get("mixed_precision") for each in modules)]
    return next(filter(None, (getattr(policy, "param_dtype", None) for policy in policies)), None)


def sharding_of(outermost: Any, model: LoraModel, args: LoopArguments) -> tuple[str, Gather | None, bool]:
    """Its name in a manifest, its `Gather`, and whether the ranks also split the computation."""
    parameters, is_engine = (
        [each for _, each in model.named_parameters()],
        hasattr(outermost, "zero_optimization_stage"),
    )
    if is_engine and outermost.autotp_size() > 1:
        raise UsageError("Only DeepSpeed itself can gather a model under its tensor parallelism. Use its own save.")
    if any(hasattr(each, "ds_id") for each in parameters):
        from servable_lora.training.sharding.zero3 import Zero3

        return "zero3", Zero3(model, args.device, outermost if is_engine else None), False
    if args.world_size > 1 or any(hasattr(each, "device_mesh") for each in parameters):
        from servable_lora.training.sharding import fsdp

        shards = fsdp.gather_for(outermost, model, args.device)
        if isinstance(shards, fsdp.Fsdp1):
            if not shards.holds(model):
                raise UsageError("The model is sharded by FSDP. Pass the outermost FullyShardedDataParallel module.")
            return "fsdp1", shards, False
        if shards:
            meshes = (each.device_mesh for each in parameters if hasattr(each, "device_mesh"))
            is_split = any("tp" in (mesh.mesh_dim_names or ()) for mesh in meshes) or not shards.forward_units()
            return "fsdp2", shards, is_split
    plain = "ddp" if args.world_size > 1 else "none"
    return f"zero{outermost.zero_optimization_stage()}" if is_engine else plain, None, False
