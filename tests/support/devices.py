"""Running one test on a GPU, and its twin on the CPU. Only child processes see the GPU."""

import functools
import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from tests.support import systems

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def variables(device):
    return {} if device == "cpu" else _on_the_gpu()


def _on_the_gpu():
    found = {"CUDA_VISIBLE_DEVICES": os.environ["TEST_GPU"], "DS_ACCELERATOR": "cuda", "NCCL_SOCKET_IFNAME": "lo"}
    return found | {"ACCELERATE_TORCH_DEVICE": "cuda:0"}


@functools.cache
def _sees_a_gpu(python):
    code = "import torch; raise SystemExit(not torch.cuda.is_available())"
    return subprocess.run([python, "-c", code], env=os.environ | _on_the_gpu()).returncode == 0


def require(device, *packages):
    """What a CPU's twin lacks is a failure."""
    if device == "cuda":
        if torch.version.cuda is None or not _sees_a_gpu(sys.executable):
            pytest.skip("torch sees no NVIDIA GPU")
        if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
            pytest.skip(f"{missing[0]} is not installed")


def vllm_python(device, environment):
    """On a GPU, this interpreter or the one that `GPU_VLLM_PYTHON` names."""
    if device == "cpu":
        return systems.python_of(environment)
    if not (python := os.environ.get("GPU_VLLM_PYTHON")):
        require(device, "vllm")
    elif not _sees_a_gpu(python):
        pytest.skip("GPU_VLLM_PYTHON sees no NVIDIA GPU")
    return python or sys.executable
