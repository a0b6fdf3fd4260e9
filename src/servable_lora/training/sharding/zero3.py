"""DeepSpeed ZeRO-3. Every use of DeepSpeed's internals is in this file.

A partitioned parameter is an empty placeholder. This rank's part of it is `ds_tensor`: flat, and padded so that
every rank's has the same size (deepspeed/runtime/zero/partition_parameters.py, 0.18 to 0.20).
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeGuard

import deepspeed
import torch

from servable_lora.training.log import logger
from servable_lora.training.patching import replaced
from servable_lora.training.sharding import buckets
from servable_lora.training.sharding.gather import same_bits
from servable_lora.training.sharding.ranks import Failures
from servable_lora.training.upstream import LoraModel, StateDict, Trainer

if TYPE_CHECKING:

    class _Parameter(torch.Tensor):
        """The attributes that DeepSpeed adds to a parameter."""

        ds_tensor: torch.Tensor
        ds_numel: int
        ds_shape: torch.Size
        ds_status: Enum
        ds_process_group: torch.distributed.ProcessGroup
        partition: Callable[..., None]


@dataclass
class _Copy:
    whole: torch.Tensor
    shard: torch.Tensor | None
    """This rank's part when the copy was made, to notice the optimizer's writes."""
    version: int | None
    """Its count of in-place writes, to notice a write to the parameter that changed only another rank's part."""


class Zero3:
    """The `Gather` of a model under ZeRO-3."""

    def __init__(self, model: LoraModel, device: torch.device, engine: object = None) -> None:
        self._model, self._device = model, device
        self._engine = weakref.ref(engine) if engine else lambda: None  # the model must not keep the optimizer alive
        self._copies: dict[torch.Tensor, _Copy] = {}
        self._watch = contextlib.ExitStack()
        self._warned = False

    def stock_gathers(self, trainer: Trainer) -> list[tuple[object, str]]:
        # transformers 4 asks accelerate. transformers 5 calls the engine itself.
        routes = [(trainer.accelerator, "get_state_dict"), (trainer.deepspeed, "_zero3_consolidated_16bit_state_dict")]
        return [route for route in routes if hasattr(*route)]

    def forward_units(self) -> Mapping[torch.nn.Module, torch.nn.Module]:
        """DeepSpeed may prefetch parameters as it enters any module."""
        return {module: module for module in self._model.modules()}

    def gather(self, names: Container[str], failures: Failures, *, keep: bool) -> StateDict:
        self.release()
        entries = self._entries(names)
        if parameters := [tensor for tensor in dict.fromkeys(entries.values()) if _is_partitioned(tensor)]:
            self._copy(parameters, failures, keep)
        return {n: self._copies[t].whole if t in self._copies else t.detach() for n, t in entries.items() if keep}

    def whole(self, names: Container[str]) -> StateDict | None:
        state = {}
        for name, tensor in self._entries(names).items():
            if not _is_partitioned(tensor) or _is_assembled(tensor):
                state[name] = tensor.detach()
            elif (copy := self._copies.get(tensor)) and _is_current(copy, tensor):
                state[name] = copy.whole
            else:
                return None
        return state

    def release(self) -> None:
        self._copies.clear()
        self._watch.close()

    def _entries(self, names: Container[str]) -> StateDict:
        return {name: tensor for name, tensor in self._model.state_dict(keep_vars=True).items() if name in names}

    def _copy(self, parameters: list["_Parameter"], failures: Failures, keep: bool) -> None:
        if all(map(_has_plain_shard, parameters)) and len({p.ds_process_group for p in parameters}) == 1:
            wholes = self._gather_flat(parameters, failures, keep)
        else:
            wholes = self._gather_singly(parameters, failures, keep)
        if wholes is not None:
            for parameter, whole in zip(parameters, wholes, strict=True):
                shard = parameter.ds_tensor.to("cpu", copy=True) if _has_plain_shard(parameter) else None
                self._copies[parameter] = _Copy(whole, shard, _version(parameter))
            self._watch_write_backs()

    def _gather_flat(self, parameters: list["_Parameter"], failures: Failures, keep: bool) -> list[torch.Tensor] | None:
        """One all-gather per bucket, which changes nothing of DeepSpeed's state."""
        padded = buckets.all_gather(
            [parameter.ds_tensor for parameter in parameters],
            failures,
            group=parameters[0].ds_process_group,
            device=self._device,
            keep=keep,
        )
        return padded and [flat[: p.ds_numel].view(p.ds_shape) for flat, p in zip(padded, parameters, strict=True)]

    def _gather_singly(
        self, parameters: list["_Parameter"], failures: Failures, keep: bool
    ) -> list[torch.Tensor] | None:
        """DeepSpeed's public route, for shards on NVMe, quantized, or kept in a way that is new to us."""
        if keep and not self._warned:
            logger.warning("ZeRO-3's shards cannot be read directly, so the adapter is gathered a tensor at a time.")
            self._warned = True
        wholes, optimizer = [], getattr(self._engine(), "optimizer", None)
        failures.agree()
        # As DeepSpeed's own save does: a forward pass leaves prefetches running, which a gather would corrupt.
        getattr(optimizer, "checkpoint_event_prologue", lambda: None)()
        for parameter in parameters:
            with deepspeed.zero.GatheredParameters([parameter]), failures:
                wholes += [parameter.detach().to("cpu", copy=True)] if keep else []
        getattr(optimizer, "checkpoint_event_epilogue", lambda: None)()
        return wholes if keep else None

    def _watch_write_backs(self) -> None:
        """Keep a copy valid through a write that changes nothing.

        `GatheredParameters(modifier_rank=0)` writes every parameter back as it exits, even one that was only read,
        as in DeepSpeed's own gather. It does so through `partition` of any one of them, while they are still whole.
        """
        for _, parameter in self._model.named_parameters():
            if _is_partitioned(parameter) and hasattr(parameter, "partition"):
                watched = functools.partial(self._partition, parameter.partition, parameter)
                self._watch.enter_context(replaced(parameter, "partition", watched))

    def _partition(self, original: Callable[..., Any], parameter: "_Parameter", *args: Any, **kwargs: Any) -> Any:
        written = (kwargs.get("param_list") or [parameter]) if kwargs.get("has_been_updated") else []
        unchanged = [p for p in written if p in self._copies and same_bits(p, self._copies[p].whole)]
        for changed in set(written) - set(unchanged):
            self._copies.pop(changed, None)
        result = original(*args, **kwargs)
        for same in unchanged:
            self._copies[same].version = _version(same)
        return result


def _is_partitioned(tensor: torch.Tensor) -> TypeGuard["_Parameter"]:
    return hasattr(tensor, "ds_id")


def can_gather(trainer: Trainer) -> bool:
    """Tensor parallelism splits parameters further, in a way that only DeepSpeed's own gather undoes."""
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    return bool(config.get("tensor_parallel", {}).get("autotp_size", 0) <= 1)


def _has_plain_shard(parameter: "_Parameter") -> bool:
    shard = getattr(parameter, "ds_tensor", None)
    return (
        shard is not None
        and hasattr(parameter, "ds_process_group")
        and getattr(shard, "final_location", None) != "nvme"
        and shard.dtype == parameter.dtype
    )


def _is_assembled(parameter: "_Parameter") -> bool:
    """True of persistent parameters, and inside `GatheredParameters`."""
    return bool(parameter.ds_status.name == "AVAILABLE" and parameter.shape == parameter.ds_shape)


def _version(parameter: "_Parameter") -> int | None:
    return getattr(getattr(parameter, "ds_tensor", None), "_version", None)


def _is_current(copy: _Copy, parameter: "_Parameter") -> bool:
    return copy.version == _version(parameter) and (copy.shard is None or same_bits(copy.shard, parameter.ds_tensor))
