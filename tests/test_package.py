"""The package as users install it: outside the checkout, and without torch."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import saved
from tests.support.adapters import Q_B
from tests.support.systems import ROOT, python_of


def sh(*command, cwd=None):
    return subprocess.run([str(word) for word in command], cwd=cwd, capture_output=True, text=True)


def succeed(*command, cwd=None):
    done = sh(*command, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(folder):
    succeed("uv", "build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree, committed or not."""
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "--message", "test"]):
        succeed("git", *command, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "python", "resolution"), [(wheel, "3.10", "lowest-direct"), (git_url, "3.11", "highest")]
)
def test_verify_works_as_installed(adapter, tmp_path, source, python, resolution):
    venv = tmp_path / "venv"
    succeed("uv", "venv", "--python", python, venv)
    # Naming the project's file makes its dependencies direct ones, which "lowest-direct" holds to their lower bounds.
    requirements = [source(tmp_path / "source"), "--requirements", ROOT / "pyproject.toml"]
    succeed("uv", "pip", "install", "--python", venv, "--resolution", resolution, *requirements)
    assert "torch" not in succeed("uv", "pip", "freeze", "--python", venv)
    assert list(venv.glob("lib/*/site-packages/servable_lora/py.typed"))

    command = venv / "bin/servable-lora"
    assert "--vllm-args" in succeed(command, "verify", "--help")
    assert "vllm serve" in succeed(command, "verify", adapter.path, cwd=tmp_path)
    broken = sh(command, "verify", adapter.put({Q_B: torch.empty(0)}).path, "--json", cwd=tmp_path)
    assert broken.returncode == 1
    assert json.loads(broken.stdout)["adapters"][0]["findings"][0]["rule"] == "empty-tensor"
    assert "`train` or `trl` extra" in sh(venv / "bin/python", "-c", "from servable_lora import ServableLoRA").stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.sweep)])
def test_the_yaml_entry_and_the_callback_work_as_installed(base, tmp_path, source):
    venv = tmp_path / "venv"
    succeed("uv", "venv", "--python", python_of("llamafactory"), venv)
    succeed("uv", "pip", "install", "--python", venv, "--no-deps", source(tmp_path / "source"))
    # Borrow the training stack. Python does not read the `.pth` files of a folder that it is given in this way.
    (stack,), (own,) = (each.glob("lib/*/site-packages") for each in (python_of("llamafactory").parents[1], venv))
    (own / "stack.pth").write_text(f"{stack}\n{ROOT}/tests/support/llamafactory_site\n")
    python = venv / "bin/python"
    assert succeed(python, "-c", "import servable_lora; print(servable_lora.__file__)", cwd=tmp_path).startswith(
        str(own)
    )

    config = {"servable_lora": True, "model_name_or_path": str(base), "template": "default", "dataset": "pirate"}
    config |= {"dataset_dir": f"{ROOT}/configs/llamafactory/data", "do_train": True, "use_cpu": True, "max_steps": 2}
    (tmp_path / "run.yaml").write_text(json.dumps(config | {"output_dir": "out", "report_to": "none"}))
    variables = [f"HF_DATASETS_CACHE={tmp_path}/datasets"]
    succeed("env", *variables, python, "-m", "llamafactory.cli", "train", "run.yaml", cwd=tmp_path)
    assert saved.manifest(tmp_path / "out")["verdict"] == "servable"
    assert "2 servable" in succeed(venv / "bin/servable-lora", "verify", "out", cwd=tmp_path)


@pytest.mark.slow
def test_the_hook_comes_and_goes_with_the_package(tmp_path):
    venv = tmp_path / "venv"
    python = tmp_path / "venv/bin/python"
    hooked = "import sys; print(any('Tuner' in type(finder).__name__ for finder in sys.meta_path))"
    succeed("uv", "venv", "--python", "3.11", venv)
    succeed("uv", "pip", "install", "--python", venv, "--no-deps", wheel(tmp_path / "source"))
    assert succeed(python, "-c", hooked, cwd=tmp_path) == "True\n"
    assert succeed("env", "SERVABLE_LORA_HOOK=0", python, "-c", hooked, cwd=tmp_path) == "False\n"
    succeed("uv", "pip", "uninstall", "--python", venv, "servable-lora")
    done = sh(python, "-c", hooked, cwd=tmp_path)
    assert done.stdout == "False\n"
    assert done.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.10", "3.14"])
@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_the_core_needs_only_wheels(platform, python):
    where = ["--python-platform", platform, "--python-version", python, "--python", sys.executable]
    assert "safetensors==" in succeed("uv", "pip", "compile", ROOT / "pyproject.toml", "--only-binary", ":all:", *where)


def test_verify_and_fix_need_nothing_that_only_posix_has(adapter, tmp_path):
    code = """if True:
        import os, signal, sys
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios", "tty", "pty"]))
        del os.killpg, os.fork, os.getuid, os.statvfs, os.pread, os.O_NONBLOCK, signal.SIGHUP, signal.SIGKILL
        from servable_lora.__main__ import main
        main()"""
    for words in (["verify", adapter.path], ["fix", adapter.path, "--out", tmp_path / "out"]):
        assert "vllm serve" in succeed(sys.executable, "-c", code, *words)


def test_the_hook_imports_nothing():
    code = "import os, sys; before = set(sys.modules); import servable_lora_hook; print(set(sys.modules) - before)"
    assert succeed(sys.executable, "-S", "-c", code, cwd=ROOT / "src") == "{'servable_lora_hook'}\n"


def test_the_generated_docs_are_current(tmp_path):
    succeed(sys.executable, ROOT / "tools/write_docs.py", tmp_path)
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert written
    assert written == {name: (ROOT / "docs" / name).read_text() for name in written}, "run `make docs`"
