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

from servable_lora.engines import registry
from servable_lora.engines.diagnosis import explain_failure
from servable_lora.errors import NotRunError
from servable_lora.smoke import gpus
from servable_lora.smoke.children import SCRIPTS, find_installation, run_script
from servable_lora.smoke.gpus import Gpu
from servable_lora.text import as_argument, shell_command

_ENGINE = registry.registration(registry.DEFAULT_KEY)
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA, from NVIDIA's release notes


class HostCheck(NamedTuple):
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


def examine(python: str) -> list[HostCheck]:
    try:
        installation = find_installation(python, _ENGINE.key)
        engine_check = HostCheck(_ENGINE.name, "ok", f"{installation.distribution} {installation.version}")
        if installation.is_cpu_build:
            return [engine_check, HostCheck("GPU", "ok", "This is a CPU build, whose LoRA needs no GPU or compiler.")]
        engine = registry.newest(_ENGINE.key)
        reply = run_script(engine, python, SCRIPTS / "host.py", "everything", 600, "Importing torch and Triton")
        host = msgspec.convert(reply, Host)
    except NotRunError as error:
        return [HostCheck(_ENGINE.name, "problem", error.detail, error.remedy)]

    if host.rocm:
        return [engine_check, HostCheck("GPU", "warning", "This is a ROCm build, which these checks do not cover.")]
    cards = gpus.visible(gpus.find())
    return [engine_check, *check_gpus(host, cards), *check_toolchain(host)]


def check_gpus(host: Host, cards: Sequence[Gpu]) -> Iterator[HostCheck]:
    if "torch_build" in host.errors or not host.cuda:
        detail = host.errors.get("torch_build", f"torch is a CPU build, and this {_ENGINE.name} is for GPUs.")
        remedy = f"Install {_ENGINE.name} in a fresh environment, with the torch that it asks for."
        yield HostCheck("torch", "problem", detail, remedy)
    if not cards:
        remedy = "Check the driver and CUDA_VISIBLE_DEVICES, and start a container with --gpus all."
        yield HostCheck("GPU", "problem", "nvidia-smi shows no GPU that this process may use.", remedy)
    if not (cards and host.cuda):
        return

    checks = [_check_driver(cards[0].driver, host.cuda)]
    one_of_each_model = {card.name: card for card in cards}
    checks += [_check_card(host, card) for card in one_of_each_model.values()]
    yield from checks

    if "kernels" in host.errors and all(check.status != "problem" for check in checks):
        failure = explain_failure(_ENGINE.load().known_errors, "A first kernel did not run", host.errors["kernels"], "")
        yield HostCheck("kernels", "problem", failure.detail, failure.remedy)


def _check_driver(driver: str, cuda: str) -> HostCheck:
    cuda_major = int(cuda.partition(".")[0])
    driver_major = int(driver.partition(".")[0])
    oldest = _OLDEST_DRIVER.get(cuda_major, 0)
    if driver_major < oldest:
        remedy = f"Update it to {oldest} or later, or install a build of {_ENGINE.name} for an earlier CUDA."
        return HostCheck("driver", "problem", f"{driver} is too old for CUDA {cuda}.", remedy)
    return HostCheck("driver", "ok", f"{driver}, for CUDA {cuda}")


def _check_card(host: Host, card: Gpu) -> HostCheck:
    what = f"{card.name} (compute capability {card.capability[0]}.{card.capability[1]})"
    if not any(_runs_on(architecture, card) for architecture in host.architectures):
        return HostCheck(
            "GPU",
            "problem",
            f'This build has no kernels for {what}, only {" ".join(host.architectures)}: "no kernel image".',
            f"Install a build of {_ENGINE.name} and torch for this GPU, or use another GPU.",
        )
    if card.capability < (8, 0):
        remedy = (
            f"Start {_ENGINE.name} with --dtype float16, and give `servable-lora verify` that flag in "
            f"--{_ENGINE.key}-args."
        )
        return HostCheck("GPU", "warning", f"{what} has no bfloat16.", remedy)
    return HostCheck("GPU", "ok", what)


def _runs_on(architecture: str, card: Gpu) -> bool:
    """Whether kernels that were built for this architecture run on the card.

    A binary runs on later minor versions of its own generation, and PTX runs on anything later.
    """
    parts = re.match(r"(\w+)_(\d+)(\d)", architecture)
    if parts is None:
        return False

    capability = (int(parts[2]), int(parts[3]))
    is_ptx = parts[1] == "compute"
    is_same_generation = capability[0] == card.capability[0]
    return capability <= card.capability and (is_ptx or is_same_generation)


def check_toolchain(host: Host) -> Iterator[HostCheck]:
    """Compile and link a small file as Triton does (triton/runtime/build.py)."""
    if "triton" not in host.packages:
        remedy = f"Install {_ENGINE.name} again, with its dependencies."
        yield HostCheck("Triton", "problem", "It is not installed.", remedy)
        return

    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    error = _compile(compiler, "", [])
    if error:
        yield HostCheck(
            "compiler", "problem", f"Triton has no working C compiler ({error}).", "Install gcc, or set CC."
        )
        return
    yield HostCheck("compiler", "ok", str(compiler))

    error = _compile(compiler, "#include <Python.h>", [f"-I{host.headers}"])
    if error:
        remedy = "Install the python3-dev package for this Python's version."
        yield HostCheck("Python headers", "problem", f"They are not in {host.headers} ({error}).", remedy)
    else:
        yield HostCheck("Python headers", "ok", host.headers)

    yield _check_link(host, compiler)


def _check_link(host: Host, compiler: str | None) -> HostCheck:
    libraries = []
    for name in host.libraries:
        if ".so" in name:
            libraries.append(f"-l:{name}")
        else:
            libraries.append(f"-l{name}")
    folders = [f"-L{folder}" for folder in host.library_folders]

    error: str | None = host.errors.get("triton_link", "").partition("\n")[0]
    if not error:
        error = _compile(compiler, "", [*libraries, *folders])
    if not error:
        return HostCheck("libcuda", "ok", f"Triton links with {' '.join(libraries)}")

    remedy = "Find the driver's libcuda.so.1, and set TRITON_LIBCUDA_PATH to its folder."
    for folder in host.library_folders:
        driver = Path(folder, "libcuda.so.1")
        if driver.exists():
            link = shell_command(["ln", "-s", as_argument(driver), as_argument(driver.with_name("libcuda.so"))])
            remedy = f"Give the linker the name that it looks for: {link}"
            break
    return HostCheck("libcuda", "problem", f"Triton cannot link against the driver's library ({error}).", remedy)


def _compile(compiler: str | None, source: str, flags: Sequence[str]) -> str | None:
    """Compile a small shared library, and return the first line of the error, if there is one."""
    if compiler is None:
        return "there is no gcc or clang on the PATH"

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text(f"{source}\nint probe(void) {{ return 0; }}\n")
        command = [compiler, "probe.c", "-shared", "-fPIC", "-o", "probe.so", *flags]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=120)
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)

    if done.returncode == 0:
        return None
    return done.stderr.strip().partition("\n")[0] or "it failed"
