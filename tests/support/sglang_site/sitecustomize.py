"""What the official SGLang needs in order to run without a GPU. It changes nothing that reads or applies an adapter."""

import importlib.abc
import importlib.machinery
import sys
import types


class _Missing(types.ModuleType):
    """Its names can be imported, and raise when they are called."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Missing(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} is a compiled kernel")


class _Kernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "sgl_kernel":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name == "sglang.srt":
            _without_pinned_memory()
        if name == "sglang.srt.model_executor.model_runner":
            _without_padding()
        return None

    def create_module(self, spec):
        return _Missing(spec.name)

    def exec_module(self, module):
        pass


def _without_pinned_memory():
    import torch

    def unpinned(create):
        return lambda *args, pin_memory=False, **kwargs: create(*args, **kwargs)

    torch.Tensor.pin_memory = lambda tensor, *args: tensor
    for name in ("tensor", "empty", "zeros"):
        setattr(torch, name, unpinned(getattr(torch, name)))


def _without_padding():
    """For its CPU kernels, SGLang rounds a model's sizes up. On a GPU it does not."""
    from sglang.srt.configs import update_config

    update_config.adjust_config_with_unaligned_cpu_tp = lambda config, *args, **kwargs: config


sys.meta_path.insert(0, _Kernels())
