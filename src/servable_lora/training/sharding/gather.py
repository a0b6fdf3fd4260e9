"""What a save needs from a sharded model."""

from collections.abc import Container, Mapping
from typing import Protocol

import torch

from servable_lora.training.sharding.ranks import Failures
from servable_lora.training.upstream import LoraModel, StateDict, Trainer


class Gather(Protocol):
    """From a model whose parameters are split between ranks to whole tensors on the writing rank.

    Only `gather` communicates, and `whole` never returns a tensor that is empty or out of date.
    """

    def stock_gathers(self, trainer: Trainer) -> list[tuple[object, str]]:
        """The methods, by owner and name, through which the trainer's `save_model` gathers the whole model.

        There are none where it saves no model at all.
        """

    def gather(self, names: Container[str], failures: Failures, *, keep: bool) -> StateDict:
        """Copy these entries of the state dict to the ranks that `keep` them; the others get nothing.

        Every rank must call it, within `together`. It must `agree` before its first collective call, and must hold
        back in `failures` whatever can fail between that and its last.
        """

    def forward_units(self) -> Mapping[torch.nn.Module, torch.nn.Module]:
        """For `forward_together`."""

    def whole(self, names: Container[str]) -> StateDict | None:
        """These entries as they are now, or None if this rank cannot know them all."""

    def release(self) -> None:
        """Drop the copy."""


def gather_for(trainer: Trainer, model: LoraModel, sharding: str) -> Gather | None:
    """None if every rank has the whole model. Each library is imported only where it is in use."""
    if sharding == "zero3":
        from servable_lora.training.sharding import zero3

        return zero3.Zero3(model, trainer.args.device, trainer.deepspeed) if zero3.can_gather(trainer) else None
    if sharding.startswith("fsdp"):
        from servable_lora.training.sharding import fsdp

        return fsdp.gather_for(trainer.model_wrapped, model, trainer.args.device)
    return None


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Unlike `torch.equal`, this is true of NaN: weights that have diverged are saved as they are, and then checked."""
    a, b = (tensor.detach().cpu().reshape(-1) for tensor in (a, b))
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))
