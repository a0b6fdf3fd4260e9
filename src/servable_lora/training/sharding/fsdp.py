"""PyTorch's FSDP, versions 1 and 2."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from servable_lora.artifacts import keys
from servable_lora.training.sharding.gather import Gather, same_bits
from servable_lora.training.sharding.ranks import Failures
from servable_lora.training.upstream import LoraModel, StateDict, Trainer


def gather_for(wrapped: torch.nn.Module, model: LoraModel, device: torch.device) -> Gather | None:
    """None until the trainer has sharded the model, which it does as training begins."""
    root = next((module for module in wrapped.modules() if isinstance(module, FullyShardedDataParallel)), None)
    if root is not None:
        return Fsdp1(root, device)
    is_sharded = any(isinstance(parameter, DTensor) for _, parameter in model.named_parameters())
    return Fsdp2(wrapped, model, device) if is_sharded else None


class _Fsdp(ABC):
    """The `Gather` of a model under FSDP. A copy is current while this rank's shards are as they were."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self._copy: StateDict | None = None
        self._shards_then: StateDict = {}

    def stock_gathers(self, trainer: Trainer) -> list[tuple[object, str]]:
        state_dict_type = str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
        return [(trainer.accelerator, "get_state_dict")] if "FULL_STATE_DICT" in state_dict_type else []

    def gather(self, names: Container[str], failures: Failures, *, keep: bool) -> StateDict:
        self.release()
        copy: StateDict = {}
        for name, tensor in self._wholes(names, failures):
            with failures:
                copy |= {name: tensor.detach().to("cpu", copy=True)} if keep else {}
        if keep:
            self._copy = copy
            self._shards_then = {name: shard.detach().to("cpu", copy=True) for name, shard in self._shards(names)}
        return copy

    def whole(self, names: Container[str]) -> StateDict | None:
        then, now = self._shards_then, dict(self._shards(names))
        current = now.keys() == then.keys() and all(same_bits(now[name], then[name]) for name in now)
        return self._copy if current else None

    def release(self) -> None:
        self._copy, self._shards_then = None, {}

    @abstractmethod
    def forward_units(self) -> Mapping[torch.nn.Module, torch.nn.Module]: ...

    @abstractmethod
    def _wholes(self, names: Container[str], failures: Failures) -> Iterator[tuple[str, torch.Tensor]]:
        """Assemble each tensor in turn, with the other ranks."""

    @abstractmethod
    def _shards(self, names: Container[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """What this rank holds of the tensors."""


class Fsdp1(_Fsdp):
    """The parameters of each wrapped unit are flattened into one. `model` is the outermost wrapper."""

    def holds(self, model: object) -> bool:
        return any(module is model for module in self._model.modules())

    def whole(self, names: Container[str]) -> StateDict | None:
        """Within `summon_full_params`, the model's own parameters are whole."""
        if self.is_summoned(names):
            tensors = (entry for modules in self._units(names).values() for entry in _own_tensors(modules))
            return {name: tensor.detach() for name, tensor in tensors if name in names}
        return super().whole(names)

    def is_summoned(self, names: Container[str]) -> bool:
        states = {getattr(getattr(unit, "training_state", None), "name", None) for unit in self._units(names)}
        return states == {"SUMMON_FULL_PARAMS"}

    def forward_units(self) -> Mapping[torch.nn.Module, torch.nn.Module]:
        return {unit: unit.module for unit in FullyShardedDataParallel.fsdp_modules(self._model)}

    def _wholes(self, names: Container[str], failures: Failures) -> Iterator[tuple[str, torch.Tensor]]:
        self._model.check_is_root()  # before any forward pass, an inner unit would take itself for the root
        for unit, modules in self._units(names).items():
            failures.agree()
            with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False), failures:
                yield from ((name, tensor) for name, tensor in _own_tensors(modules) if name in names)

    def _shards(self, names: Container[str]) -> Iterator[tuple[str, torch.Tensor]]:
        for modules in self._units(names).values():
            yield from ((name, t) for name, t in _own_tensors(modules) if name in names or name.endswith("_flat_param"))

    def _units(self, names: Container[str]) -> dict[Any, dict[str, Any]]:
        """The units that hold a wanted tensor, each with the modules whose parameters it flattens."""
        units: dict[Any, dict[str, Any]] = {}

        def visit(module: torch.nn.Module, path: str, unit: object) -> None:
            if isinstance(module, FullyShardedDataParallel):
                unit = module
            else:
                units.setdefault(unit, {})[keys.without_wrappers(path)] = module
            for name, child in module.named_children():
                visit(child, f"{path}{name}.", unit)

        visit(self._model, "", None)
        wanted = ("weight", "bias")  # a flattened module no longer lists its parameters, so go by its path
        return {unit: own for unit, own in units.items() if any(p + leaf in names for p in own for leaf in wanted)}


def _own_tensors(modules: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for path, module in modules.items():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            yield path + name, tensor


class Fsdp2(_Fsdp):
    """Each parameter is a `DTensor`, except in a unit that a forward pass has left gathered."""

    def __init__(self, wrapped: torch.nn.Module, model: LoraModel, device: torch.device) -> None:
        super().__init__(model, device)
        self._wrapped = wrapped  # if the model is compiled, torch.compile's wrapper is the outermost unit
        self._sharded: Mapping[str, Any] = {}

    def forward_units(self) -> Mapping[torch.nn.Module, torch.nn.Module]:
        return {module: module for module in self._wrapped.modules() if hasattr(type(module), "reshard")}

    def _wholes(self, names: Container[str], failures: Failures) -> Iterator[tuple[str, torch.Tensor]]:
        self._sharded = _among(self._model.state_dict(keep_vars=True).items(), names)
        for name, tensor in ((name, tensor.detach()) for name, tensor in self._sharded.items()):
            on_device = tensor.to(self._device)  # it may be offloaded
            failures.agree()
            yield name, on_device.full_tensor() if isinstance(on_device, DTensor) else tensor

    def _shards(self, names: Container[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Not from `state_dict`, which frees the gathered units: this rank alone would then gather them again."""
        for name, tensor in {**self._sharded, **_among(self._model.named_parameters(), names)}.items():
            sharded = tensor if isinstance(tensor, DTensor) else self._sharded.get(name, tensor)
            yield name, sharded.to_local() if isinstance(sharded, DTensor) else sharded


def _among(entries: Iterable[tuple[str, Any]], names: Container[str]) -> dict[str, Any]:
    return {keys.without_wrappers(name): tensor for name, tensor in entries if name in names}
