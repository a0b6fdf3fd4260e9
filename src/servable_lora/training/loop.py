"""Saving from a training loop that is not transformers' `Trainer`."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from servable_lora.artifacts.report import Report
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import UsageError
from servable_lora.smoke.settings import Smoke
from servable_lora.storage.object_storage import is_url
from servable_lora.storage.paths import StrPath, expanded
from servable_lora.training import live_model
from servable_lora.training.arguments import Options
from servable_lora.training.rows.batches import has_rows
from servable_lora.training.run import Run
from servable_lora.training.run_info import RunInfo, RunSettings
from servable_lora.training.sharding.gather import Gather
from servable_lora.training.trained_prompt import Renderer
from servable_lora.training.upstream import LoraModel

_16_BITS: dict[torch.dtype | None, str] = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def save(
    model: torch.nn.Module,
    out: StrPath,
    *,
    tokenizer: Any = None,
    batch: Mapping[str, Any] | None = None,
    step: int = 0,
    vllm: str | None = None,
    vllm_args: str | None = None,
    sglang: str | None = None,
    sglang_args: str | None = None,
    smoke: Smoke | str | None = None,
    export_dir: StrPath | None = None,
    chats: Sequence[Sequence[Mapping[str, Any]] | Mapping[str, Any]] | None = None,
    stack: Sequence[StrPath] | StrPath | None = None,
    probe: bool = True,
) -> Report:
    """Gather a model's LoRA adapter, write it with its manifest, and verify it. Every rank must call it.

    ```python
    engine.step()
    report = save(engine, "runs/pirate", tokenizer=tokenizer)
    ```

    Args:
        model: What the loop calls: a PEFT model, or its wrapper from DDP, DeepSpeed, FSDP or Accelerate.
        out: The folder, which rank 0 writes.
        tokenizer: It is saved too, and its prompts are compared with the server's.
        batch: A training batch with `input_ids` and `labels`. Its rows are compared with the server's prompts, and
            the model's forward pass with that of the saved files.
        step: For the manifest, and for the name of the export.
        vllm: This and the other arguments are those of `ServableLoRA`.

    Returns:
        The same report on every rank. An adapter that is not servable is written all the same, and raises nothing.

    Raises:
        UsageError: An argument is wrong, or the model has no LoRA adapter.
        OSError: The adapter could not be gathered or written. Every rank raises it.
    """
    if not isinstance(out, str | os.PathLike) or not os.fspath(out) or is_url(out):
        raise UsageError(f"out is {out!r}. It must be the path of a folder. A bucket can be the export_dir.")
    if not isinstance(model, torch.nn.Module) or live_model.lora_model(model) is None:
        raise UsageError("The model has no LoRA adapter. Pass the one from get_peft_model(), or a wrapper around it.")
    if type(step) is not int or step < 0:
        raise UsageError(f"step is {step!r}. It must be a whole number.")
    renderer = Renderer.of_tokenizer(tokenizer)
    if renderer is None and tokenizer is not None:
        raise UsageError("tokenizer must be a tokenizer or a processor of transformers.")
    if batch is not None and not has_rows(batch):
        raise UsageError("batch must be a dictionary of tensors as the model gets it, with input_ids and labels.")
    options = Options.of(
        engines=EngineChoices.of(vllm=vllm, vllm_args=vllm_args, sglang=sglang, sglang_args=sglang_args),
        smoke=smoke,
        export_dir=export_dir,
        chats=chats,
        stack=stack,
        probe=probe,
        preflight="off",
    )

    run = Run(options)
    folder = expanded(out)
    progress = LoopProgress(step or 1)  # at step 0, the weights would count as initial
    begin(run, model, folder, renderer, progress)
    progress.global_step = step
    try:
        if run.state and batch is not None:
            run.state.comparisons.use_batch(batch)
        run.end(compares=batch is not None)
        return run.save(folder, tokenizer=tokenizer)
    finally:
        run.release()


@dataclass
class LoopProgress:
    global_step: int
    best_metric: float | None = None
    best_global_step: int | None = None


def begin(
    run: Run,
    outermost: torch.nn.Module,
    output_dir: Path,
    renderer: Renderer | None,
    progress: LoopProgress,
    *,
    splits_rows: bool = False,
) -> None:
    """Attach the run to a model and begin it, with what the model itself shows of its ranks and its sharding.

    `splits_rows` is for context parallelism, which the model does not show.
    """
    settings = _settings_of(outermost, output_dir)
    model = live_model.lora_model(outermost)
    run.lacks_lora = model is None
    if model is not None:
        sharding = _sharding_of(outermost, model, settings)
        is_wrapped = sharding.shards is not None or hasattr(outermost, "module")
        outer_model = outermost
        if is_wrapped:
            outer_model = cast(torch.nn.Module, model)
        info = RunInfo(
            settings=settings,
            progress=progress,
            model=model,
            outer_model=outer_model,
            renderer=renderer,
            sharding=sharding.name,
            is_model_parallel=sharding.splits_computation or splits_rows,
            loading=run.framework.loading,
        )
        run.attach(info, sharding.shards, outermost)
    run.begin(settings)


def _settings_of(model: torch.nn.Module, output_dir: Path) -> RunSettings:
    device = next(model.parameters()).device
    world_size = 1
    rank = 0
    if dist.is_available() and dist.is_initialized():
        world_size = dist.get_world_size()
        rank = dist.get_rank()
        if device.type == "cpu" and dist.get_backend() == "nccl":  # the weights are offloaded
            device = torch.device("cuda", torch.cuda.current_device())
    try:
        dtype = _mixed_precision(model, device)
    except AttributeError:  # it reads private attributes
        dtype = None
    return RunSettings(output_dir, device, world_size, rank, writes=rank == 0, mixed_precision=_16_BITS.get(dtype))


def _mixed_precision(model: torch.nn.Module, device: torch.device) -> torch.dtype | None:
    """Return the type in which a forward pass computes, where that is not the weights' own."""
    modules: list[Any] = list(model.modules())
    if any("_original_forward" in vars(module) for module in modules):  # Accelerate has wrapped it in autocast
        mode = sys.modules["accelerate.state"].AcceleratorState._shared_state.get("_mixed_precision")
        if mode == "fp16":
            return torch.float16
        return torch.bfloat16
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)

    policies = [module._get_fsdp_state()._mp_policy for module in modules if hasattr(type(module), "_get_fsdp_state")]
    policies += [vars(module).get("mixed_precision") for module in modules]  # FSDP1's
    for policy in policies:
        dtype: torch.dtype | None = getattr(policy, "param_dtype", None)
        if dtype:
            return dtype
    return None


class _Sharding(NamedTuple):
    name: str
    """The name that a manifest records."""
    shards: Gather | None = None
    splits_computation: bool = False


def _sharding_of(outermost: Any, model: LoraModel, settings: RunSettings) -> _Sharding:
    parameters = [parameter for _, parameter in model.named_parameters()]
    is_deepspeed = hasattr(outermost, "zero_optimization_stage")
    if is_deepspeed and outermost.autotp_size() > 1:
        raise UsageError("Only DeepSpeed itself can gather a model under its tensor parallelism. Use its own save.")
    if any(hasattr(parameter, "ds_id") for parameter in parameters):
        from servable_lora.training.sharding.zero3 import Zero3

        engine = outermost if is_deepspeed else None
        return _Sharding("zero3", Zero3(model, settings.device, engine))

    meshes = [parameter.device_mesh for parameter in parameters if hasattr(parameter, "device_mesh")]
    if settings.world_size > 1 or meshes:
        from servable_lora.training.sharding import fsdp

        shards = fsdp.gather_for(outermost, model, settings.device)
        if isinstance(shards, fsdp.Fsdp1):
            if not shards.holds(model):
                raise UsageError("The model is sharded by FSDP. Pass the outermost FullyShardedDataParallel module.")
            return _Sharding("fsdp1", shards)
        if shards:
            is_tensor_parallel = any("tp" in (mesh.mesh_dim_names or ()) for mesh in meshes)
            is_split = is_tensor_parallel or not shards.forward_units()
            return _Sharding("fsdp2", shards, is_split)

    if is_deepspeed:
        return _Sharding(f"zero{outermost.zero_optimization_stage()}")
    if settings.world_size > 1:
        return _Sharding("ddp")
    return _Sharding("none")
