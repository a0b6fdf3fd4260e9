"""The command as a process: terminals, pipes, signals and completion."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.adapters import WEIGHTS
from tests.support.systems import eventually

COMMAND = ["env", "--default-signal=INT", sys.executable, "-m", "servable_lora"]


def run(*words, stdout=subprocess.PIPE, **variables):
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, env=os.environ | variables, stdout=stdout, stderr=subprocess.PIPE, text=True)


def test_a_narrow_terminal_without_colour_or_unicode(adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapter.copy(tmp_path / "run/checkpoint-1")
    adapter.copy(tmp_path / "run/checkpoint-2").configure(lora_alpha=0)
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "40", "PYTHONIOENCODING": "ascii"}
    assert "\x1b[31m" in run("verify", "run", **terminal).stdout
    assert "\x1b[31m" not in run("verify", "run", **terminal, NO_COLOR="1").stdout
    lines = run("verify", "run", **terminal | {"TERM": "dumb", "LINES": "24"}).stdout.splitlines()
    assert lines[1:3] == ["+  run/checkpoint-1  servable", "x  run/checkpoint-2  not servable"]
    assert all(len(line) <= 40 for line in lines if line.startswith("    "))


@pytest.mark.parametrize("words", [[], ["--json"]])
def test_a_closed_pipe_is_no_verdict(adapter, words):
    reader, writer = os.pipe()
    os.close(reader)
    done = run("verify", adapter.path, *words, stdout=writer)
    os.close(writer)
    assert done.returncode == 141
    assert done.stderr == ""


def test_a_full_disk_under_the_report(adapter):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = run("verify", adapter.path, stdout=full)
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert "No space left" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_repair_and_leaves_nothing(adapter, tmp_path, number):
    code = (
        "import time; from servable_lora.repair import arrays; arrays.write = lambda *_: time.sleep(60);"
        "from servable_lora.__main__ import main; main()"
    )
    command = [*COMMAND[:3], "-c", code, "fix", adapter.path, "--out", tmp_path / "out"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    eventually(lambda: len(list(tmp_path.iterdir())) == 2)
    process.send_signal(number)
    assert process.communicate()[1] == ""
    assert process.returncode == 128 + number
    assert list(tmp_path.iterdir()) == [adapter.path]
    assert (adapter.path / WEIGHTS).exists()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ver", "plain,verify"),
        ("verify --vllm 0.32", "plain,0.32.0"),
        ("explain empty", "plain,empty-tensor"),
        ("fix runs", "file,runs"),
    ],
)
def test_completion(typed, offered):
    variables = {"COMP_WORDS": f"servable-lora {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert run(_SERVABLE_LORA_COMPLETE="bash_complete", **variables).stdout == f"{offered}\n"
