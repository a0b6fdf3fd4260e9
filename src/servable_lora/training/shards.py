"""What the saves need from a sharded model."""

from collections.abc import Container
from typing import Any, Protocol

import torch

StateDict = dict[str, torch.Tensor]


class Shards(Protocol):
    """A model whose parameters are split between ranks, and a whole copy of some of them.

    Only `gather` communicates, and `whole` never returns a tensor that is empty or out of date.
    """

    def stock_gathers(self, trainer: Any) -> list[tuple[Any, str]]:
        """The methods, by owner and name, through which the trainer's `save_model` gathers the whole model.

        There are none where it saves no model at all.
        """

    def gather(self, names: Container[str], *, keep: bool) -> StateDict:
        """Copy these entries of the state dict to the ranks that `keep` them; the others get nothing.

        Every rank must call it.
        """

    def whole(self, names: Container[str]) -> StateDict | None:
        """These entries as they are now, or None if this rank cannot know them all."""

    def release(self) -> None:
        """Drop the copy."""


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Unlike `torch.equal`, this is true of NaN: weights that have diverged are saved as they are, and then judged."""
    a, b = (tensor.detach().cpu().reshape(-1) for tensor in (a, b))
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))
