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
    """Return the model's `Gather`, or None if it is not sharded yet. The trainer shards it as training begins."""
    for module in wrapped.modules():
        if isinstance(module, FullyShardedDataParallel):
            return Fsdp1(module, device)
    if any(isinstance(parameter, DTensor) for _, parameter in model.named_parameters()):
        return Fsdp2(wrapped, model, device)
    return None


class _Fsdp(ABC):
    """The `Gather` of a model under FSDP. A gathered copy is current until this rank's shards change."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._copy: StateDict | None = None
        self._shards_at_copy: StateDict = {}

    def stock_gathers(self, trainer: Trainer) -> list[tuple[object, str]]:
        state_dict_type = str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
        if "FULL_STATE_DICT" in state_dict_type:
            return [(trainer.accelerator, "get_state_dict")]
        return []

    def gather(self, names: Container[str], failures: Failures, *, keep: bool) -> StateDict:
        self.release()
        copy: StateDict = {}
        for name, tensor in self._wholes(names, failures):
            with failures:
                if keep:
                    copy[name] = tensor.detach().to("cpu", copy=True)

        if keep:
            self._copy = copy
            self._shards_at_copy = {name: shard.detach().to("cpu", copy=True) for name, shard in self._shards(names)}
        return copy

    def whole(self, names: Container[str]) -> StateDict | None:
        shards = dict(self._shards(names))
        if shards.keys() != self._shards_at_copy.keys():
            return None
        is_current = all(same_bits(shard, self._shards_at_copy[name]) for name, shard in shards.items())
        return self._copy if is_current else None

    def release(self) -> None:
        self._copy = None
        self._shards_at_copy = {}

    @abstractmethod
    def forward_units(self) -> Mapping[torch.nn.Module, torch.nn.Module]: ...

    @abstractmethod
    def _wholes(self, names: Container[str], failures: Failures) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each whole tensor in turn, assembling it together with the other ranks."""

    @abstractmethod
    def _shards(self, names: Container[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield this rank's shards of the tensors."""


class Fsdp1(_Fsdp):
    """FSDP1 flattens the parameters of each wrapped unit into one. `model` is the outermost wrapper."""

    def holds(self, model: object) -> bool:
        return any(module is model for module in self._model.modules())

    def whole(self, names: Container[str]) -> StateDict | None:
        """Return the model's own tensors within `summon_full_params`, where they are whole, and otherwise the copy."""
        if not self.is_summoned(names):
            return super().whole(names)

        state = {}
        for modules in self._units(names).values():
            for name, tensor in _own_tensors(modules):
                if name in names:
                    state[name] = tensor.detach()
        return state

    def is_summoned(self, names: Container[str]) -> bool:
        """Whether every unit that holds one of these tensors is within `summon_full_params`."""
        states = [getattr(unit, "training_state", None) for unit in self._units(names)]
        return {getattr(state, "name", None) for state in states} == {"SUMMON_FULL_PARAMS"}

    def forward_units(self) -> Mapping[torch.nn.Module, torch.nn.Module]:
        return {unit: unit.module for unit in FullyShardedDataParallel.fsdp_modules(self._model)}

    def _wholes(self, names: Container[str], failures: Failures) -> Iterator[tuple[str, torch.Tensor]]:
        self._model.check_is_root()  # before any forward pass, an inner unit would take itself for the root
        for unit, modules in self._units(names).items():
            failures.agree()
            with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False), failures:
                for name, tensor in _own_tensors(modules):
                    if name in names:
                        yield name, tensor

    def _shards(self, names: Container[str]) -> Iterator[tuple[str, torch.Tensor]]:
        for modules in self._units(names).values():
            for name, tensor in _own_tensors(modules):
                if name in names or name.endswith("_flat_param"):
                    yield name, tensor

    def _units(self, names: Container[str]) -> dict[Any, dict[str, torch.nn.Module]]:
        """Return the units that hold a wanted tensor, each with the modules whose parameters it flattens."""
        units: dict[Any, dict[str, torch.nn.Module]] = {}

        def visit(module: torch.nn.Module, path: str, unit: object) -> None:
            if isinstance(module, FullyShardedDataParallel):
                unit = module
            else:
                units.setdefault(unit, {})[keys.without_wrappers(path)] = module
            for name, child in module.named_children():
                visit(child, f"{path}{name}.", unit)

        visit(self._model, "", None)

        wanted_units = {}
        for unit, modules in units.items():
            # A flattened module no longer lists its parameters, so go by its path.
            if any(f"{path}weight" in names or f"{path}bias" in names for path in modules):
                wanted_units[unit] = modules
        return wanted_units


def _own_tensors(modules: dict[str, torch.nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    for path, module in modules.items():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            yield path + name, tensor


class Fsdp2(_Fsdp):
    """Under FSDP2, each parameter is a `DTensor`, except in a unit that a forward pass has left gathered."""

    def __init__(self, wrapped: torch.nn.Module, model: LoraModel, device: torch.device) -> None:
        super().__init__(model, device)
        self._wrapped = wrapped  # if the model is compiled, torch.compile's wrapper is the outermost unit
        self._sharded: StateDict = {}

    def forward_units(self) -> Mapping[torch.nn.Module, torch.nn.Module]:
        return {module: module for module in self._wrapped.modules() if hasattr(type(module), "reshard")}

    def _wholes(self, names: Container[str], failures: Failures) -> Iterator[tuple[str, torch.Tensor]]:
        self._sharded = _among(self._model.state_dict(keep_vars=True).items(), names)
        for name, sharded in self._sharded.items():
            tensor = sharded.detach()
            on_device = tensor.to(self._device)  # it may be offloaded
            failures.agree()
            if isinstance(on_device, DTensor):
                yield name, on_device.full_tensor()
            else:
                yield name, tensor

    def _shards(self, names: Container[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield this rank's shards without calling `state_dict`.

        That call frees the gathered units, and this rank alone would then gather them again.
        """
        tensors = self._sharded | _among(self._model.named_parameters(), names)
        for name, tensor in tensors.items():
            if not isinstance(tensor, DTensor):
                tensor = self._sharded.get(name, tensor)
            if isinstance(tensor, DTensor):
                tensor = tensor.to_local()
            yield name, tensor


def _among(entries: Iterable[tuple[str, torch.Tensor]], names: Container[str]) -> StateDict:
    return {keys.without_wrappers(name): tensor for name, tensor in entries if name in names}
