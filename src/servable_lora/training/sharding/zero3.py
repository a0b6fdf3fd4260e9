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
    """This rank's shard at the time of the copy. It reveals the optimizer's writes."""
    version: int | None
    """The shard's count of in-place writes. It reveals a write that changed only another rank's shard."""


class Zero3:
    """The `Gather` of a model under ZeRO-3."""

    def __init__(self, model: LoraModel, device: torch.device, engine: object = None) -> None:
        self._model = model
        self._device = device
        self._engine = weakref.ref(engine) if engine else lambda: None  # the model must not keep the optimizer alive
        self._copies: dict[torch.Tensor, _Copy] = {}
        self._watch = contextlib.ExitStack()
        self._warned = False

    def stock_gathers(self, trainer: Trainer) -> list[tuple[object, str]]:
        # transformers 4 asks accelerate. transformers 5 calls the engine itself.
        routes = [(trainer.accelerator, "get_state_dict"), (trainer.deepspeed, "_zero3_consolidated_16bit_state_dict")]
        return [(owner, method) for owner, method in routes if hasattr(owner, method)]

    def forward_units(self) -> Mapping[torch.nn.Module, torch.nn.Module]:
        """Return every module, since DeepSpeed may prefetch parameters as it enters any of them."""
        return {module: module for module in self._model.modules()}

    def gather(self, names: Container[str], failures: Failures, *, keep: bool) -> StateDict:
        self.release()
        entries = self._entries(names)
        parameters = [tensor for tensor in dict.fromkeys(entries.values()) if _is_partitioned(tensor)]
        if parameters:
            self._copy(parameters, failures, keep)
        if not keep:
            return {}

        state = {}
        for name, tensor in entries.items():
            if tensor in self._copies:
                state[name] = self._copies[tensor].whole
            else:
                state[name] = tensor.detach()
        return state

    def whole(self, names: Container[str]) -> StateDict | None:
        state = {}
        for name, tensor in self._entries(names).items():
            if not _is_partitioned(tensor) or _is_assembled(tensor):
                state[name] = tensor.detach()
            elif tensor in self._copies and _is_current(self._copies[tensor], tensor):
                state[name] = self._copies[tensor].whole
            else:
                return None
        return state

    def release(self) -> None:
        self._copies.clear()
        self._watch.close()

    def _entries(self, names: Container[str]) -> StateDict:
        return {name: tensor for name, tensor in self._model.state_dict(keep_vars=True).items() if name in names}

    def _copy(self, parameters: list["_Parameter"], failures: Failures, keep: bool) -> None:
        all_are_plain = all(map(_has_plain_shard, parameters))
        if all_are_plain and len({parameter.ds_process_group for parameter in parameters}) == 1:
            wholes = self._gather_flat(parameters, failures, keep)
        else:
            wholes = self._gather_singly(parameters, failures, keep)
        if wholes is None:
            return

        for parameter, whole in zip(parameters, wholes, strict=True):
            shard = None
            if _has_plain_shard(parameter):
                shard = parameter.ds_tensor.to("cpu", copy=True)
            self._copies[parameter] = _Copy(whole, shard, _version(parameter))
        self._watch_write_backs()

    def _gather_flat(self, parameters: list["_Parameter"], failures: Failures, keep: bool) -> list[torch.Tensor] | None:
        """Gather the shards with one all-gather per bucket. This changes none of DeepSpeed's state."""
        padded = buckets.all_gather(
            [parameter.ds_tensor for parameter in parameters],
            failures,
            group=parameters[0].ds_process_group,
            device=self._device,
            keep=keep,
        )
        if padded is None:
            return None
        return [
            flat[: parameter.ds_numel].view(parameter.ds_shape)
            for flat, parameter in zip(padded, parameters, strict=True)
        ]

    def _gather_singly(
        self, parameters: list["_Parameter"], failures: Failures, keep: bool
    ) -> list[torch.Tensor] | None:
        """Gather one parameter at a time through DeepSpeed's public API.

        This is for shards that are on NVMe, quantized, or stored in a way that we do not know.
        """
        if keep and not self._warned:
            logger.warning("ZeRO-3's shards cannot be read directly, so the adapter is gathered a tensor at a time.")
            self._warned = True

        wholes = []
        optimizer: Any = getattr(self._engine(), "optimizer", None)
        failures.agree()

        # As DeepSpeed's own save does: a forward pass leaves prefetches running, which a gather would corrupt.
        if hasattr(optimizer, "checkpoint_event_prologue"):
            optimizer.checkpoint_event_prologue()
        for parameter in parameters:
            with deepspeed.zero.GatheredParameters([parameter]), failures:
                if keep:
                    wholes.append(parameter.detach().to("cpu", copy=True))
        if hasattr(optimizer, "checkpoint_event_epilogue"):
            optimizer.checkpoint_event_epilogue()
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
        """Call DeepSpeed's `partition`. Drop the copies of parameters that it changes, and keep the others valid."""
        written: list[_Parameter] = []
        if kwargs.get("has_been_updated"):
            written = kwargs.get("param_list") or [parameter]

        unchanged = []
        for tensor in written:
            if tensor in self._copies and same_bits(tensor, self._copies[tensor].whole):
                unchanged.append(tensor)
        for tensor in set(written) - set(unchanged):
            self._copies.pop(tensor, None)

        result = original(*args, **kwargs)
        for tensor in unchanged:
            self._copies[tensor].version = _version(tensor)
        return result


def _is_partitioned(tensor: torch.Tensor) -> TypeGuard["_Parameter"]:
    return hasattr(tensor, "ds_id")


def can_gather(trainer: Trainer) -> bool:
    """Whether tensor parallelism is off. It splits parameters in a way that only DeepSpeed's own gather undoes."""
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    tensor_parallel_size: int = config.get("tensor_parallel", {}).get("autotp_size", 0)
    return tensor_parallel_size <= 1


def _has_plain_shard(parameter: "_Parameter") -> bool:
    """Whether the parameter's shard can be read directly: it is in memory, and has the parameter's dtype."""
    shard = getattr(parameter, "ds_tensor", None)
    if shard is None or not hasattr(parameter, "ds_process_group"):
        return False
    is_on_nvme = getattr(shard, "final_location", None) == "nvme"
    return not is_on_nvme and shard.dtype == parameter.dtype


def _is_assembled(parameter: "_Parameter") -> bool:
    """Whether the parameter is whole now. A persistent parameter is, and so is one inside `GatheredParameters`."""
    return bool(parameter.ds_status.name == "AVAILABLE" and parameter.shape == parameter.ds_shape)


def _version(parameter: "_Parameter") -> int | None:
    shard = getattr(parameter, "ds_tensor", None)
    return getattr(shard, "_version", None)


def _is_current(copy: _Copy, parameter: "_Parameter") -> bool:
    if copy.version != _version(parameter):
        return False
    return copy.shard is None or same_bits(copy.shard, parameter.ds_tensor)
