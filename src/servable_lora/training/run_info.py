"""What every rank knows about the training run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import transformers

from servable_lora.artifacts import keys
from servable_lora.training.trained_prompt import PromptKind, Renderer
from servable_lora.training.upstream import Arguments, LoraModel, State, Trainer


class Framework(NamedTuple):
    """What a framework that creates the trainer, such as LLaMA-Factory, tells the callback."""

    loading: Mapping[str, Any] = {}
    """What the framework knows of the arguments with which the base model was loaded."""
    add_lora: str = (
        "Pass peft_config=LoraConfig(...) to the trainer, wrap the model with get_peft_model(), or remove the callback."
    )
    train_anyway: str = 'To train anyway, give the callback preflight="warn".'
    setting_names: Mapping[str, str] = {}
    """The framework's own names for fields of `LoraConfig`."""
    merged_adapters: tuple[str, ...] = ()
    """The adapters that the framework's config asks it to merge into the base model before training."""
    template: str | None = None
    """The chat template with which it renders the data, if that is not the tokenizer's."""
    prompts: PromptKind = "chat"
    template_variables: Mapping[str, Any] = {}
    data_has_tools: bool = False
    """Whether the data has tools. A framework sets this if it gives the trainer only token ids."""
    saves_at_end: bool = False
    """Whether it saves the final adapter by itself. Its integration then calls `log_final_adapter` last of all."""


@dataclass(frozen=True)
class RunInfo:
    """The settings and objects of a training run, without the trainer.

    The trainer is left out because a wrapped model outlives `del trainer`, and must not keep the optimizer's memory.
    """

    args: Arguments
    state: State
    model: LoraModel
    outer_model: torch.nn.Module
    """The module that is trained: `model` itself, or one that holds it."""
    saves_only_adapters: bool
    """Whether the stock `Trainer` code does the saving, and so needs nothing but the adapters."""
    renderer: Renderer | None
    sharding: str
    is_model_parallel: bool
    """Whether the model is split by tensor, context or expert parallelism, or by transformers' own sharding.

    One rank alone cannot run such a model.
    """
    loading: Mapping[str, Any]
    merged_adapters: tuple[str, ...]
    has_value_head: bool
    """Whether this is LLaMA-Factory's reward model, whose head is outside the adapter."""
    has_trainer: bool = True
    """False for a loop that is not transformers' `Trainer`."""
    saves_at_end: bool = False

    @classmethod
    def of(cls, trainer: Trainer, model: LoraModel, framework: Framework) -> "RunInfo":
        renderer = Renderer.of(trainer)
        if renderer:
            renderer = _with_framework_settings(renderer, framework)

        trl_loading = getattr(trainer.args, "model_init_kwargs", None) or {}
        finetuning_args = getattr(trainer, "finetuning_args", None)  # LLaMA-Factory's
        return cls(
            args=trainer.args,
            state=trainer.state,
            model=model,
            outer_model=trainer.model,
            saves_only_adapters=_is_only_wrapped(trainer.model, model) and not _overrides_saving(type(trainer)),
            renderer=renderer,
            sharding=_sharding(trainer),
            is_model_parallel=_is_model_parallel(trainer),
            loading={**trl_loading, **framework.loading},
            merged_adapters=framework.merged_adapters,
            has_value_head=getattr(finetuning_args, "stage", None) == "rm",
            saves_at_end=framework.saves_at_end,
        )

    @property
    def writes(self) -> bool:
        """Whether this rank is one that writes files."""
        return bool(self.args.should_save)


def _with_framework_settings(renderer: Renderer, framework: Framework) -> Renderer:
    template = None
    if framework.prompts != "plain":
        template = framework.template or renderer.template

    return replace(
        renderer,
        template=template,
        prompts=framework.prompts,
        variables={**framework.template_variables, **renderer.variables},
        data_has_tools=framework.data_has_tools or renderer.data_has_tools,
    )


def _is_only_wrapped(outer: torch.nn.Module, model: object) -> bool:
    """Whether `outer` is the model itself, or only adds wrappers such as DDP or `torch.compile` to it."""
    path = next((name for name, module in outer.named_modules() if module is model), "")
    return not path or not keys.without_wrappers(f"{path}.")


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
