"""Describing a run of transformers' `Trainer`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import transformers

from servable_lora.artifacts import keys
from servable_lora.training import live_model
from servable_lora.training.log import log_failure
from servable_lora.training.patching import calling_trainer, replaced
from servable_lora.training.run_info import Framework, Loop, RunInfo, RunSettings
from servable_lora.training.sharding.gather import Gather
from servable_lora.training.trackers import Trackers
from servable_lora.training.trained_prompt import Renderer
from servable_lora.training.upstream import Arguments, LoraModel, State, Trainer


class _TrainerLoop(Loop):
    saves_final_adapter = True

    def __init__(self, args: Arguments) -> None:
        self._args = args
        self._trackers = Trackers(())
        self._has_begun = False

    def begin_step(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            with log_failure("find the run in Weights & Biases or MLflow"):
                self._trackers = Trackers(calling_trainer().callback_handler.callbacks)

    def summarize(self, summary: Mapping[str, str]) -> None:
        self._trackers.write(summary)

    def log(self, metrics: dict[str, float]) -> None:
        transformers.Trainer.log(calling_trainer(), metrics)  # TRL's own `log` would flush its running averages

    @contextlib.contextmanager
    def keeping_earlier_checkpoints(self) -> Iterator[None]:
        with replaced(self._args, "save_total_limit", None), replaced(self._args, "push_to_hub", False):
            yield


def settings_of(args: Arguments, state: State) -> RunSettings:
    mixed_precision = None
    if args.bf16:
        mixed_precision = "bfloat16"
    elif args.fp16:
        mixed_precision = "float16"
    return RunSettings(
        output_dir=Path(args.output_dir),
        device=args.device,
        world_size=args.world_size,
        rank=args.process_index,
        writes=bool(args.should_save),
        mixed_precision=mixed_precision,
        save_on_each_node=args.save_on_each_node,
        timeout=args.ddp_timeout,
        keeps_all_checkpoints=not args.save_total_limit,
        warmup_steps=args.get_warmup_steps(state.max_steps),
        has_best_metric=bool(args.metric_for_best_model),
        evaluates_and_saves="no" not in (args.eval_strategy, args.save_strategy),
        generates_with_engine=bool(getattr(args, "use_vllm", False)),  # TRL's
        generates_answers=hasattr(args, "use_vllm") or hasattr(args, "lmbda"),  # its online trainers, and GKD
    )


def describe(trainer: Trainer, model: LoraModel, framework: Framework) -> RunInfo:
    init_arguments = getattr(trainer.args, "model_init_kwargs", None) or {}  # TRL's
    finetuning_args = getattr(trainer, "finetuning_args", None)  # LLaMA-Factory's
    stage = getattr(finetuning_args, "stage", None)
    return RunInfo(
        settings=settings_of(trainer.args, trainer.state),
        progress=trainer.state,
        model=model,
        outer_model=trainer.model,
        renderer=_renderer(trainer, framework),
        sharding=_sharding(trainer),
        is_model_parallel=_is_model_parallel(trainer),
        loading={**init_arguments, **framework.loading},
        loop=_TrainerLoop(trainer.args),
        saves_only_adapters=_is_only_wrapped(trainer.model, model) and not _overrides_saving(type(trainer)),
        merged_adapters=framework.merged_adapters,
        has_value_head=stage == "rm",
        saves_at_end=framework.saves_at_end,
        not_optimized=live_model.not_optimized(trainer.model, trainer.optimizer),
        is_compiled=trainer.args.torch_compile or live_model.is_compiled(trainer.model, model),
    )


def _renderer(trainer: Trainer, framework: Framework) -> Renderer | None:
    renderer = Renderer.of(trainer)
    if renderer is None:
        return None

    return dataclasses.replace(
        renderer,
        template=framework.template or renderer.template,
        is_from_framework=framework.template is not None,
        variables={**framework.template_variables, **renderer.variables},
        data_has_tools=framework.data_has_tools or renderer.data_has_tools,
    )


def _is_only_wrapped(outer: torch.nn.Module, model: object) -> bool:
    """Whether `outer` is the model itself, or only adds wrappers such as DDP or `torch.compile` to it."""
    for path, module in outer.named_modules():
        if module is model:
            return not path or not keys.without_wrappers(f"{path}.")
    return True


def _overrides_saving(trainer_class: type) -> bool:
    stock = transformers.Trainer
    return any(getattr(trainer_class, name, 0) is not getattr(stock, name, 0) for name in ("save_model", "_save"))


def _is_model_parallel(trainer: Trainer) -> bool:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if trainer.get_tp_size() > 1 or getattr(parallelism, "non_data_parallel_size", 1) > 1:
        return True

    swift_template = getattr(trainer, "template", None)
    if getattr(swift_template, "sequence_parallel_size", 1) > 1:
        return True

    if trainer.is_fsdp_enabled:
        return False
    return any(hasattr(parameter, "device_mesh") for parameter in trainer.model.parameters())


def _sharding(trainer: Trainer) -> str:
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled:
        return f"zero{state.deepspeed_plugin.zero_stage}"
    if trainer.is_fsdp_enabled:
        return f"fsdp{state.fsdp_plugin.fsdp_version}"
    if trainer.args.world_size > 1:
        return "ddp"
    return "none"


def gather_for(trainer: Trainer, model: LoraModel, sharding: str) -> Gather | None:
    """Return the `Gather` for this kind of sharding, or None if every rank has the whole model.

    Each library is imported only if it is in use.
    """
    if sharding == "zero3":
        from servable_lora.training.sharding import zero3

        if not zero3.can_gather(trainer):
            return None
        return zero3.Zero3(model, trainer.args.device, trainer.deepspeed)

    if sharding.startswith("fsdp"):
        from servable_lora.training.sharding import fsdp

        return fsdp.gather_for(trainer.model_wrapped, model, trainer.args.device)
    return None
