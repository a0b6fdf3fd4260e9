"""What a save needs from a sharded model."""

from collections.abc import Container, Mapping
from typing import Protocol

import torch

from servable_lora.training.sharding.ranks import Failures
from servable_lora.training.upstream import StateDict, Trainer


class Gather(Protocol):
    """Gives the writing rank whole tensors from a model whose parameters are split between ranks.

    Only `gather` communicates, and `whole` never returns a tensor that is empty or out of date.
    """

    def stock_gathers(self, trainer: Trainer) -> list[tuple[object, str]]:
        """Return the methods, by owner and name, through which the trainer's `save_model` gathers the whole model.

        The list is empty if the trainer saves no model at all.
        """

    def gather(self, names: Container[str], failures: Failures, *, keep: bool) -> StateDict:
        """Copy these entries of the state dict to the ranks that `keep` them; the others get nothing.

        Every rank must call it, within `together`. It must `agree` before its first collective call, and must hold
        back in `failures` whatever can fail between that and its last.
        """

    def forward_units(self) -> Mapping[torch.nn.Module, torch.nn.Module]:
        """Return the `units` for `forward_together`: the modules at which the library may gather parameters."""

    def whole(self, names: Container[str]) -> StateDict | None:
        """Return the current values of these entries, or None if this rank cannot know them all."""

    def release(self) -> None:
        """Drop the copy that `gather` made."""


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors have the same dtype and the same bytes.

    Unlike in `torch.equal`, NaN equals NaN: weights that have diverged are saved as they are, and then checked.
    """
    a = a.detach().cpu().reshape(-1)
    b = b.detach().cpu().reshape(-1)
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))
