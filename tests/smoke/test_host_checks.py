import subprocess
import sysconfig

import msgspec
import pytest
from click.testing import CliRunner

from servable_lora.cli import app
from servable_lora.smoke import gpus, host_checks
from tests.support import systems

HOST = host_checks.Host(
    packages={"triton": "3.0.0"},
    headers=sysconfig.get_paths()["include"],
    cuda="12.8",
    architectures=["sm_75", "sm_80", "sm_90a", "sm_100", "compute_100"],
)


def faults(checks):
    return {check.name: check for check in checks if check.status != "ok"}


def host(**changes):
    return msgspec.structs.replace(HOST, **changes)


@pytest.fixture
def driver(tmp_path):
    """A library under the name that the driver installs. It is built here, since the linker must really open it."""
    subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "libcuda.so.1"], check=True)
    return tmp_path


def test_the_linker_s_missing_name_is_found_and_the_remedy_works(driver):
    older_triton = host(libraries=["cuda"], library_folders=[str(driver)])
    (problem,) = faults(host_checks.check_toolchain(older_triton)).values()
    assert "cannot find -lcuda" in problem.detail
    subprocess.run(problem.remedy.partition(": ")[2], shell=True, check=True)
    assert not faults(host_checks.check_toolchain(older_triton))


def test_a_missing_compiler_and_missing_headers(driver, monkeypatch):
    sound = host(libraries=["libcuda.so.1"], library_folders=[str(driver)])
    assert not faults(host_checks.check_toolchain(sound))
    assert list(faults(host_checks.check_toolchain(msgspec.structs.replace(sound, headers=str(driver))))) == [
        "Python headers"
    ]
    monkeypatch.setenv("CC", str(driver / "no-cc"))
    assert list(faults(host_checks.check_toolchain(sound))) == ["compiler"]


@pytest.mark.parametrize(
    ("card", "words"),
    [
        ("Tesla V100-SXM2-32GB, 32768, 32000, 7.0, 550.54", "problem This build has no kernels"),
        ("Tesla T4, 15360, 15000, 7.5, 550.54", "warning Tesla T4 (compute capability 7.5) has no bfloat16"),
        ("NVIDIA A10, 23028, 22000, 8.6, 470.82", "problem 470.82 is too old"),
        ("NVIDIA A10, 23028, 22000, 8.6, 550.54", None),
        ("NVIDIA GeForce RTX 5090, 32607, 32000, 12.0, 580.65", None),
    ],
)
def test_cards(card, words):
    found = [
        f"{c.status} {c.detail}" for c in faults(host_checks.check_gpus(HOST, gpus.parse(f"0, GPU-a, {card}"))).values()
    ]
    assert [text[: len(words)] for text in found] == ([words] if words else [])


def run(*words):
    result = CliRunner().invoke(app, ["doctor", *map(str, words)], catch_exceptions=False, env={"COLUMNS": "300"})
    return result.exit_code, result.output


def test_a_python_without_vllm():
    assert run()[0] == 1
    assert run("--vllm-python", "nowhere")[0] == 2


@pytest.mark.slow
def test_real_installations(driver, monkeypatch):
    assert run("--vllm-python", systems.python_of("vllm"))[0] == 0
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(driver))
    code, out = run("--vllm-python", systems.python_of("official"))
    assert code == 1
    assert "✗ GPU" in out
    assert "✓ libcuda" in out
    (driver / "libcuda.so.1").unlink()
    assert "✗ libcuda" in run("--vllm-python", systems.python_of("official"))[1]
