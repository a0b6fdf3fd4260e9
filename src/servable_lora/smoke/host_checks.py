"""Why LoRA alone would fail on this host. vLLM compiles its LoRA kernels with Triton when they are first used."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from servable_lora.engines.choice import DEFAULT_ENGINE
from servable_lora.engines.diagnosis import explain_failure
from servable_lora.errors import NotRunError
from servable_lora.smoke import gpus
from servable_lora.smoke.children import SCRIPTS, find_installation, run_script
from servable_lora.smoke.gpus import Gpu
from servable_lora.text import as_argument, shell_command

_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA, from NVIDIA's release notes


class Check(NamedTuple):
    name: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    remedy: str = ""


class Host(msgspec.Struct, frozen=True):
    """What `scripts/host.py` reports."""

    packages: dict[str, str]
    headers: str
    errors: dict[str, str] = {}
    cuda: str | None = None
    rocm: str | None = None
    architectures: list[str] = []
    libraries: list[str] = []
    library_folders: list[str] = []


def examine(python: str) -> list[Check]:
    try:
        vllm = find_installation(python)
        found = Check("vLLM", "ok", f"{vllm.distribution} {vllm.version}")
        if vllm.is_cpu_build:
            return [found, Check("GPU", "ok", "This is a CPU build, whose LoRA needs no GPU or compiler.")]
        reply = run_script(DEFAULT_ENGINE, python, SCRIPTS / "host.py", "everything", 600, "Importing torch and Triton")
        host = msgspec.convert(reply, Host)
    except NotRunError as error:
        return [Check("vLLM", "problem", error.detail, error.remedy)]
    if host.rocm:
        return [found, Check("GPU", "warning", "This is a ROCm build, which these checks do not cover.")]
    return [found, *check_gpus(host, gpus.visible(gpus.find())), *check_toolchain(host)]


def check_gpus(host: Host, cards: Sequence[Gpu]) -> Iterator[Check]:
    if "torch_build" in host.errors or not host.cuda:
        detail = host.errors.get("torch_build", "torch is a CPU build, and this vLLM is for GPUs.")
        yield Check("torch", "problem", detail, "Install vLLM in a fresh environment, with the torch that it asks for.")
    if not cards:
        remedy = "Check the driver and CUDA_VISIBLE_DEVICES, and start a container with --gpus all."
        yield Check("GPU", "problem", "nvidia-smi shows no GPU that this process may use.", remedy)
    if not (cards and host.cuda):
        return
    driver, oldest = cards[0].driver, _OLDEST_DRIVER.get(int(host.cuda.partition(".")[0]), 0)
    checks = [Check("driver", "ok", f"{driver}, for CUDA {host.cuda}")]
    if int(driver.partition(".")[0]) < oldest:
        remedy = f"Update it to {oldest} or later, or install a build of vLLM for an earlier CUDA."
        checks = [Check("driver", "problem", f"{driver} is too old for CUDA {host.cuda}.", remedy)]
    checks += [_check_card(host, card) for card in {card.name: card for card in cards}.values()]
    yield from checks
    if "kernels" in host.errors and all(check.status != "problem" for check in checks):
        failure = explain_failure(DEFAULT_ENGINE.known_errors, "A first kernel did not run", host.errors["kernels"], "")
        yield Check("kernels", "problem", failure.detail, failure.remedy)


def _check_card(host: Host, card: Gpu) -> Check:
    what = f"{card.name} (compute capability {card.capability[0]}.{card.capability[1]})"
    # A binary runs on later minor versions of its own generation, and PTX on anything later.
    built = [(m[1], (int(m[2]), int(m[3]))) for name in host.architectures if (m := re.match(r"(\w+)_(\d+)(\d)", name))]
    if not any(has <= card.capability and (kind == "compute" or has[0] == card.capability[0]) for kind, has in built):
        return Check(
            "GPU",
            "problem",
            f'This build has no kernels for {what}, only {" ".join(host.architectures)}: "no kernel image".',
            "Install a build of vLLM and torch for this GPU, or use another GPU.",
        )
    if card.capability < (8, 0):
        remedy = "Start vLLM with --dtype float16, and give `servable-lora verify` that flag in --vllm-args."
        return Check("GPU", "warning", f"{what} has no bfloat16.", remedy)
    return Check("GPU", "ok", what)


def check_toolchain(host: Host) -> Iterator[Check]:
    """Compile and link a small file as Triton does (triton/runtime/build.py)."""
    if "triton" not in host.packages:
        yield Check("Triton", "problem", "It is not installed.", "Install vLLM again, with its dependencies.")
        return
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if error := _compile(compiler, "", []):
        yield Check("compiler", "problem", f"Triton has no working C compiler ({error}).", "Install gcc, or set CC.")
        return
    yield Check("compiler", "ok", str(compiler))
    if error := _compile(compiler, "#include <Python.h>", [f"-I{host.headers}"]):
        remedy = "Install the python3-dev package for this Python's version."
        yield Check("Python headers", "problem", f"They are not in {host.headers} ({error}).", remedy)
    else:
        yield Check("Python headers", "ok", host.headers)
    yield _check_link(host, compiler)


def _check_link(host: Host, compiler: str | None) -> Check:
    libraries = [f"-l:{name}" if ".so" in name else f"-l{name}" for name in host.libraries]
    folders = [f"-L{folder}" for folder in host.library_folders]
    error = host.errors.get("triton_link", "").partition("\n")[0] or _compile(compiler, "", [*libraries, *folders])
    if not error:
        return Check("libcuda", "ok", f"Triton links with {' '.join(libraries)}")
    driver = next((path for folder in host.library_folders if (path := Path(folder, "libcuda.so.1")).exists()), None)
    return Check(
        "libcuda",
        "problem",
        f"Triton cannot link against the driver's library ({error}).",
        "Give the linker the name that it looks for: "
        + shell_command(["ln", "-s", as_argument(driver), as_argument(driver.with_name("libcuda.so"))])
        if driver
        else "Find the driver's libcuda.so.1, and set TRITON_LIBCUDA_PATH to its folder.",
    )


def _compile(compiler: str | None, source: str, flags: Sequence[str]) -> str | None:
    """The first line of the error, if there is one."""
    if compiler is None:
        return "there is no gcc or clang on the PATH"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text(f"{source}\nint probe(void) {{ return 0; }}\n")
        command = [compiler, "probe.c", "-shared", "-fPIC", "-o", "probe.so", *flags]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=120)
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
    return (done.stderr.strip().partition("\n")[0] or "it failed") if done.returncode else None
