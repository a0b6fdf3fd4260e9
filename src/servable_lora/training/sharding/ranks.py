"""Agreement between ranks. Call these functions only at points that every rank of the stock trainer reaches.

A rank that fails alone must not skip a collective call that the others make. So the ranks agree that all is well before
each collective call that we add, and again after it. If one has failed, they all raise `RankError`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from servable_lora.training.patching import replaced

T = TypeVar("T")

_DEFAULT_TIMEOUT = 600.0  # NCCL's, which is shorter than gloo's


class RankError(Exception):
    """Our work failed on some rank. Every rank raises it."""


def from_every_rank(value: T) -> list[T]:
    """Return every rank's `value`, in rank order, on every rank."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Failures(contextlib.AbstractContextManager[None]):
    """Holds back an exception of this rank's own work, until the ranks next `agree`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._error: str | None = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if isinstance(error, RankError) or not isinstance(error, Exception):
            return False
        if self._error is None:
            self._error = f"{type(error).__name__}: {error}"  # the exception itself would hold memory
        return True

    def agree(self) -> None:
        """Raise `RankError` on every rank if any rank has failed. This is a collective call."""
        failed = torch.tensor([float(self._error is not None)], device=self._device)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(failed)
        if failed.item():
            errors = from_every_rank(self._error)
            first_rank = next(rank for rank, error in enumerate(errors) if error)
            raise RankError(f"on rank {first_rank}, {errors[first_rank]}")


@contextlib.contextmanager
def together(device: torch.device) -> Iterator[Failures]:
    """Run a block so that it either succeeds on every rank, or raises `RankError` on every rank."""
    failures = Failures(device)
    with failures:
        yield failures
    failures.agree()


@contextlib.contextmanager
def forward_together(
    units: Callable[[], Mapping[torch.nn.Module, torch.nn.Module]], device: torch.device
) -> Iterator[None]:
    """Act as `together` for forward passes in which the library gathers parameters as it enters each of the `units`.

    Each unit maps to the module that computes for it: the unit itself, or under FSDP1 the module that it wraps. An
    exception is held back while the library's own code runs, so that each unit is sharded again and is ready for the
    next step.
    """
    carried: list[Exception] = []

    def compute(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except Exception as error:
            carried.append(error)
            return None

    def raise_again(*_: object) -> None:
        if carried:
            raise carried.pop()

    failures = Failures(device)
    with contextlib.ExitStack() as stack:
        with failures:
            for unit, inner in units().items():
                stack.enter_context(unit.register_forward_pre_hook(lambda *_: failures.agree(), prepend=True))
                stack.enter_context(replaced(inner, "forward", functools.partial(compute, inner.forward)))
                stack.enter_context(unit.register_forward_hook(raise_again))
        failures.agree()
        with failures:
            yield
    failures.agree()


def patience(device: torch.device, *, in_every_group: bool) -> float:
    """Return how many seconds the other ranks wait in a collective call before they end the job.

    `ddp_timeout` applies only to the default group. The groups that FSDP's meshes and DeepSpeed create have their own
    timeouts.
    """
    try:
        groups = list(dist.distributed_c10d._world.pg_map) if in_every_group else [dist.group.WORLD]
        timeouts = [group._get_backend(device).options._timeout for group in groups]  # type: ignore[union-attr]
        return float(min(timeouts).total_seconds())
    except (AttributeError, RuntimeError, ValueError):
        return _DEFAULT_TIMEOUT
