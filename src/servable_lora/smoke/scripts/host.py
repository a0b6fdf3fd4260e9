"""Report whether an interpreter has what vLLM's LoRA kernels need: python host.py REQUEST.json REPLY.json

The request is `"packages"`, which imports nothing heavy, `"memory"` or `"everything"`.
"""

import contextlib
import json
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import Any


def packages(names: list[str]) -> dict[str, str]:
    versions = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def torch_build() -> dict[str, Any]:
    import torch

    architectures = []
    if torch.version.cuda:
        flags = torch._C._cuda_getArchFlags() or ""  # needs no GPU
        architectures = flags.split()
    return {"cuda": torch.version.cuda, "rocm": torch.version.hip, "architectures": architectures}


def triton_link() -> dict[str, Any]:
    """Return what Triton passes to the compiler when it builds its launcher (triton/backends/nvidia/driver.py)."""
    from triton.backends.nvidia import driver

    return {"libraries": driver.libraries, "library_folders": driver.library_dirs()}


def kernels() -> dict[str, Any]:
    """Start Triton's driver, and run a kernel of torch's and one of vLLM's own on every GPU."""
    import torch

    for number in range(torch.cuda.device_count()):
        import triton
        from vllm import _custom_ops

        with torch.cuda.device(number):
            triton.runtime.driver.active.get_current_target()
            ones = torch.ones(1, 64, dtype=torch.float16, device="cuda")
            _custom_ops.rms_norm(torch.empty_like(ones), ones + ones, ones[0], 1e-6)
            torch.cuda.synchronize()
    return {}


def memory() -> list[int]:
    """Return the free and total bytes of the first GPU, from any vendor, or an empty list if there is no GPU."""
    import torch

    if not torch.cuda.is_available():
        return []
    return list(torch.cuda.mem_get_info(0))


def everything() -> dict[str, Any]:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton finds the headers
    errors: dict[str, str] = {}
    facts = {
        "packages": packages(["torch", "triton"]),
        "headers": sysconfig.get_paths(scheme)["include"],
        "errors": errors,
    }
    for step in (torch_build, triton_link, kernels):
        try:
            facts.update(step())
        except Exception as error:
            errors[step.__name__] = f"{type(error).__name__}: {error}"
    return facts


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text())
    reply: object
    if request == "memory":
        reply = memory()
    elif request == "everything":
        reply = everything()
    else:
        reply = packages(request)
    Path(sys.argv[2]).write_text(json.dumps(reply))
