"""What the official SGLang needs in order to run without a GPU. It changes nothing that reads or applies an adapter."""

import functools
import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any, NoReturn


def prepare() -> None:
    """Install the import hook that replaces what needs a GPU. Call this before SGLang is imported."""
    sys.meta_path.insert(0, _Kernels())


def interpret_experts() -> None:
    """Let SGLang's Triton kernels for experts run under Triton's interpreter."""
    from sglang.kernels.ops.lora.moe import fused_moe_lora_kernel
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config
    from sglang.srt.lora import lora_moe_runners

    fused_moe.moe_align_block_size = _sort_by_expert
    fused_moe_triton_config.get_device_name = lambda: "cpu"
    lora_moe_runners._SPARSITY_FACTOR = 0  # so that it always sorts LoRA's tokens with its own Python code
    fused_moe_lora_kernel.fused_moe_lora = fused_moe_lora_kernel._fused_moe_lora  # it is registered for GPUs alone


class _Missing(types.ModuleType):
    """A stand-in for a module of compiled kernels. Any name can be imported from it, and raises when it is called."""

    def __getattr__(self, name: str) -> "_Missing":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Missing(f"{self.__name__}.{name}")

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{self.__name__} is a compiled kernel")


class _Kernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] == "sgl_kernel":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name == "sglang.srt":
            _without_pinned_memory()
        if name == "sglang.srt.model_executor.model_runner":
            _without_padding()
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _Missing(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def _without_pinned_memory() -> None:
    import torch

    def unpinned(create: Any, /, *args: object, pin_memory: bool = False, **kwargs: object) -> Any:
        return create(*args, **kwargs)

    torch.Tensor.pin_memory = lambda tensor, *args: tensor  # type: ignore[method-assign]
    for name in ("tensor", "empty", "zeros"):
        setattr(torch, name, functools.partial(unpinned, getattr(torch, name)))


def _without_padding() -> None:
    """Stop SGLang from rounding a model's sizes up for its CPU kernels. On a GPU it does not round them."""
    from sglang.srt.configs import update_config

    update_config.adjust_config_with_unaligned_cpu_tp = lambda config, *args, **kwargs: config


def _sort_by_expert(chosen: Any, block: int, count: int, *args: object, **kwargs: object) -> tuple[Any, ...]:
    """Stand in for the compiled `moe_align_block_size`.

    Return the positions in `chosen` of each expert's tokens, padded to whole blocks, then the expert of each block, and
    then the number of positions.
    """
    import torch

    positions = []
    block_experts = []
    for expert in range(count):
        group = (chosen.flatten() == expert).nonzero()[:, 0].tolist()
        padding = -len(group) % block
        group += [chosen.numel()] * padding
        positions += group
        block_experts += [expert] * (len(group) // block)
    return tuple(torch.tensor(values, dtype=torch.int32) for values in (positions, block_experts, [len(positions)]))
