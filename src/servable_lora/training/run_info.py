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
    """What it knows of the arguments with which the base model was loaded."""
    add_lora: str = (
        "Pass peft_config=LoraConfig(...) to the trainer, wrap the model with get_peft_model(), or remove the callback."
    )
    train_anyway: str = 'To train anyway, give the callback preflight="warn".'
    setting_names: Mapping[str, str] = {}
    """Its own names for fields of `LoraConfig`."""
    merged_adapters: tuple[str, ...] = ()
    """Those that its config asks it to merge into the base model before training."""
    template: str | None = None
    """The chat template with which it renders the data, if that is not the tokenizer's."""
    prompts: PromptKind = "chat"
    template_variables: Mapping[str, Any] = {}
    data_has_tools: bool = False
    """For a framework that gives the trainer only token ids."""
    saves_at_end: bool = False
    """Whether it saves the final adapter by itself. Its integration then calls `log_final_adapter` last of all."""


@dataclass(frozen=True)
class RunInfo:
    """It leaves the trainer out: a wrapped model outlives `del trainer`, and must not keep the optimizer's memory."""

    args: Arguments
    state: State
    model: LoraModel
    outer_model: torch.nn.Module
    """What is trained: the same model, or one that holds it."""
    saves_only_adapters: bool
    """Whether the stock `Trainer` code does the saving, and so needs nothing but the adapters."""
    renderer: Renderer | None
    sharding: str
    is_model_parallel: bool
    """By tensor, context or expert parallelism, or by transformers' own sharding. One rank alone cannot run it."""
    loading: Mapping[str, Any]
    merged_adapters: tuple[str, ...]
    has_value_head: bool
    """Whether this is LLaMA-Factory's reward model, whose head is outside the adapter."""
    has_trainer: bool = True
    """False for a loop that is not transformers' `Trainer`."""
    saves_at_end: bool = False

    @classmethod
    def of(cls, trainer: Trainer, model: LoraModel, framework: Framework) -> "RunInfo":
        if renderer := Renderer.of(trainer):
            variables = {**framework.template_variables, **renderer.variables}
            renderer = replace(
                renderer,
                template=None if framework.prompts == "plain" else framework.template or renderer.template,
                prompts=framework.prompts,
                variables=variables,
                data_has_tools=framework.data_has_tools or renderer.data_has_tools,
            )
        return cls(
            args=trainer.args,
            state=trainer.state,
            model=model,
            outer_model=trainer.model,
            saves_only_adapters=_is_only_wrapped(trainer.model, model) and not _overrides_saving(type(trainer)),
            renderer=renderer,
            sharding=_sharding(trainer),
            is_model_parallel=_is_model_parallel(trainer),
            loading={**(getattr(trainer.args, "model_init_kwargs", None) or {}), **framework.loading},  # TRL's
            merged_adapters=framework.merged_adapters,
            has_value_head=getattr(getattr(trainer, "finetuning_args", None), "stage", None) == "rm",
            saves_at_end=framework.saves_at_end,
        )

    @property
    def writes(self) -> bool:
        """Whether this rank is one that writes files."""
        return bool(self.args.should_save)


def _is_only_wrapped(outer: torch.nn.Module, model: object) -> bool:
    path = next((name for name, module in outer.named_modules() if module is model), "")
    return not path or not keys.without_wrappers(f"{path}.")


def _overrides_saving(trainer_class: type) -> bool:
    stock = transformers.Trainer
    return any(getattr(trainer_class, name, 0) is not getattr(stock, name, 0) for name in ("save_model", "_save"))


def _is_model_parallel(trainer: Trainer) -> bool:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if trainer.get_tp_size() > 1 or getattr(parallelism, "non_data_parallel_size", 1) > 1:
        return True
    if getattr(getattr(trainer, "template", None), "sequence_parallel_size", 1) > 1:  # ms-swift's
        return True
    return not trainer.is_fsdp_enabled and any(hasattr(each, "device_mesh") for each in trainer.model.parameters())


def _sharding(trainer: Trainer) -> str:
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled:
        return f"zero{state.deepspeed_plugin.zero_stage}"
    if trainer.is_fsdp_enabled:
        return f"fsdp{state.fsdp_plugin.fsdp_version}"
    return "ddp" if trainer.args.world_size > 1 else "none"
