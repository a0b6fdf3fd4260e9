"""The parts of a trainer that saves need."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import Trainer

from servable_lora.model import keys
from servable_lora.training import live
from servable_lora.training.prompt import Renderer


@dataclass(frozen=True)
class Job:
    """It leaves the trainer out: a wrapped model outlives `del trainer`, and must not keep the optimizer's memory."""

    args: Any
    state: Any
    model: Any
    """The model that saves the LoRA adapters, or None."""
    outer_model: Any
    """What is trained: the same model, or one that holds it."""
    saves_plainly: bool
    """Whether the trainer's own code does the saving, and saves nothing but the adapters."""
    renderer: Renderer | None
    sharding: str
    is_split_otherwise: bool
    """By tensor, context or expert parallelism, or by transformers' own sharding. One rank alone cannot run it."""
    loading: Mapping[str, Any]
    """What is known of the arguments with which the base was loaded."""

    @classmethod
    def of(cls, trainer: Any, loading: Mapping[str, Any]) -> "Job":
        model = live.lora_model(trainer.model)
        plain = _is_only_wrapped(trainer.model, model) and not _overrides_saving(type(trainer))
        return cls(
            args=trainer.args,
            state=trainer.state,
            model=model,
            outer_model=trainer.model,
            saves_plainly=plain,
            renderer=Renderer.of(trainer),
            sharding=_sharding(trainer),
            is_split_otherwise=_is_split_otherwise(trainer),
            loading={**(getattr(trainer.args, "model_init_kwargs", None) or {}), **loading},  # TRL's
        )

    @property
    def writes(self) -> bool:
        """Whether this rank is one that writes files."""
        return bool(self.args.should_save)


def _is_only_wrapped(outer: Any, model: Any) -> bool:
    path = next((name for name, module in outer.named_modules() if module is model), "")
    return not path or not keys.without_wrappers(f"{path}.")


def _overrides_saving(trainer_class: type) -> bool:
    return any(getattr(trainer_class, name, 0) is not getattr(Trainer, name, 0) for name in ("save_model", "_save"))


def _is_split_otherwise(trainer: Any) -> bool:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if trainer.get_tp_size() > 1 or getattr(parallelism, "non_data_parallel_size", 1) > 1:
        return True
    return not trainer.is_fsdp_enabled and any(hasattr(each, "device_mesh") for each in trainer.model.parameters())


def _sharding(trainer: Any) -> str:
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled:
        return f"zero{state.deepspeed_plugin.zero_stage}"
    if trainer.is_fsdp_enabled:
        return f"fsdp{state.fsdp_plugin.fsdp_version}"
    return "ddp" if trainer.args.world_size > 1 else "none"
