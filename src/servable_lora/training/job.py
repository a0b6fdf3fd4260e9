"""The parts of a trainer that saves need."""

from dataclasses import dataclass
from typing import Any

from servable_lora.training import live


@dataclass(frozen=True)
class Job:
    """It leaves the trainer out: a wrapped model outlives `del trainer`, and must not keep the optimizer's memory."""

    args: Any
    state: Any
    model: Any
    """The model that saves the LoRA adapters, or None."""
    tokenizer: Any
    sharding: str

    @classmethod
    def of(cls, trainer: Any) -> "Job":
        return cls(trainer.args, trainer.state, live.lora_model(trainer.model), _tokenizer(trainer), _sharding(trainer))

    @property
    def writes(self) -> bool:
        """Whether this rank is one that writes files."""
        return bool(self.args.should_save)


def _tokenizer(trainer: Any) -> Any:
    """A processor or the collator may hold it."""
    holder = trainer.processing_class if trainer.processing_class is not None else trainer.data_collator
    tokenizer = getattr(holder, "tokenizer", holder)
    return tokenizer if hasattr(tokenizer, "get_vocab") else None


def _sharding(trainer: Any) -> str:
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled:
        return f"zero{state.deepspeed_plugin.zero_stage}"
    if trainer.is_fsdp_enabled:
        return f"fsdp{state.fsdp_plugin.fsdp_version}"
    return "ddp" if trainer.args.world_size > 1 else "none"
