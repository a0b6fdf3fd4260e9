"""Run forward passes of our own on the live model, without any effect on training."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from servable_lora.training.run_info import RunInfo
from servable_lora.training.sharding.gather import Gather
from servable_lora.training.sharding.ranks import Failures, forward_together, from_every_rank
from servable_lora.training.undisturbed import own_random_state

T = TypeVar("T")


class LivePasses:
    """A sharded model's forward pass needs every rank. Otherwise only the ranks that write files take part."""

    def __init__(self, info: RunInfo, outermost: torch.nn.Module, shards: Gather | None) -> None:
        self._sharding = info.sharding
        self._shards = shards
        self.is_sharded = shards is not None
        self.device = info.settings.device
        self.takes_part = (shards is not None or info.settings.writes) and not info.is_model_parallel

        self.model: Any
        """What to call."""
        if info.sharding.startswith("fsdp"):
            self.model = outermost
        elif info.has_value_head:
            self.model = info.outer_model
        else:
            self.model = info.model

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Put the model into evaluation mode for the block. Under sharding, it fails on every rank or on none."""
        with contextlib.ExitStack() as stack:
            if self._shards:
                stack.enter_context(forward_together(self._shards.forward_units, self.device))
            stack.enter_context(self._in_evaluation_mode())
            stack.enter_context(_keeping_caches(self.model))
            stack.enter_context(own_random_state(self.device))
            stack.enter_context(_without_compiling())
            yield

    def agreed(self, value: T) -> T:
        """Return one value for all ranks that take part, so that they go on to run the same passes."""
        if not self.is_sharded:
            return value
        Failures(self.device).agree()
        return from_every_rank(value)[0]

    @contextlib.contextmanager
    def _in_evaluation_mode(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        try:
            for module in modes:  # `eval()` would also make transformers exchange the layers' kernels
                # On some CPUs, a bitsandbytes layer repacks its weight for good when it runs in evaluation mode.
                module.training &= type(module).__module__.startswith("bitsandbytes.")
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode
                if self._sharding == "fsdp2" and hasattr(module, "reshard"):
                    module.reshard()  # the root stays gathered after a forward pass


@contextlib.contextmanager
def _keeping_caches(model: torch.nn.Module) -> Iterator[None]:
    """Restore the state of dynamic RoPE, whose frequencies depend on the lengths of the earlier inputs."""
    rotary = [module for module in model.modules() if hasattr(module, "max_seq_len_cached")]
    before = [(module.max_seq_len_cached, dict(module.named_buffers(recurse=False))) for module in rotary]
    try:
        yield
    finally:
        for module, (length, buffers) in zip(rotary, before, strict=True):
            module.max_seq_len_cached = length
            for name, buffer in buffers.items():
                setattr(module, name, buffer)


def _without_compiling() -> contextlib.AbstractContextManager[None]:
    """Return a context in which compiled models run eagerly. torch 2.6 added this switch.

    Without it, a compiled model would be compiled again for each scale of the adapter.
    """
    set_stance: Any = getattr(torch.compiler, "set_stance", contextlib.nullcontext)
    stance: contextlib.AbstractContextManager[None] = set_stance("force_eager")
    return stance
