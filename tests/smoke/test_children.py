import os
import signal
import subprocess
import sys
import uuid

import pytest

from servable_lora.engines import registry
from servable_lora.smoke.children import SCRIPTS, Child
from tests.support.systems import eventually, processes_with

FAMILY = ["sh", "-c", "sleep 600 & sleep 600"]


def test_stopping_ends_the_grandchildren():
    mark = uuid.uuid4().hex
    child = Child(FAMILY, {"MARK": mark})
    eventually(lambda: len(processes_with(f"MARK={mark}")) >= 3)
    child.stop()
    eventually(lambda: not processes_with(f"MARK={mark}"))


@pytest.mark.slow
def test_they_end_when_the_parent_is_killed():
    mark = uuid.uuid4().hex
    code = f"from servable_lora.smoke.children import Child; Child({FAMILY}, dict(MARK='{mark}')).process.wait()"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        eventually(lambda: len(processes_with(f"MARK={mark}")) >= 3)
        parent.send_signal(signal.SIGKILL)
    eventually(lambda: not processes_with(f"MARK={mark}"))


def test_the_trainer_s_distributed_settings_stay_behind(monkeypatch, tmp_path):
    theirs = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE", "OMP_NUM_THREADS"]
    for name in [*theirs, "HF_HOME"]:
        monkeypatch.setenv(name, "1")
    child = Child(["sh", "-c", f"env > {tmp_path}/env"])
    child.process.wait()
    child.stop()
    names = {line.partition("=")[0] for line in (tmp_path / "env").read_text().splitlines()}
    assert names & {*theirs, "HF_HOME"} == {"HF_HOME"}


def test_a_failure_is_blamed_on_what_the_log_shows():
    child = Child(["sh", "-c", "echo '/usr/bin/ld: cannot find -lcuda'; exit 1"])
    child.process.wait()
    assert "TRITON_LIBCUDA_PATH" in child.failure(registry.newest("vllm"), "vLLM did not start").remedy
    child.stop()


SIGNAL_DURING_THE_START = """
import os, runpy, signal, subprocess, sys

start = subprocess.Popen

def start_and_signal(command):
    process = start(command)
    os.kill(os.getpid(), signal.SIGTERM)
    return process

subprocess.Popen = start_and_signal
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_a_signal_during_the_start_reaches_the_command():
    mark = uuid.uuid4().hex
    watchdog = [sys.executable, "-c", SIGNAL_DURING_THE_START, SCRIPTS / "watchdog.py", str(os.getpid())]
    done = subprocess.run([*watchdog, "sleep", "20"], env=os.environ | {"MARK": mark}, start_new_session=True)
    assert done.returncode == 128 + signal.SIGTERM
    assert not processes_with(f"MARK={mark}")
