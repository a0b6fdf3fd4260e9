"""How `serve` treats the server's process. A script stands in for the server, and `test_mirror.py` has a real one."""

import os
import signal
import subprocess
import sys

import pytest

from servable_lora.engines.diagnosis import last_error
from tests.support import systems

pytestmark = pytest.mark.slow

TRACEBACK = "echo 'Traceback (most recent call last):' >&2; echo 'ValueError: no room' >&2"


@pytest.fixture
def serve(adapter, tmp_path):
    def start(script):
        (tmp_path / "vllm").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "vllm").chmod(0o755)
        variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "TMPDIR": str(tmp_path), "SERVER_OF": str(tmp_path)}
        command = [sys.executable, "-m", "servable_lora", "serve", adapter.path, "--vllm", "0.35"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=os.environ | variables, **options)

    return start


def test_an_unknown_cause_is_given_by_its_last_error(serve):
    process = serve(f"{TRACEBACK}; exit 7")
    said = process.communicate(timeout=60)[0]
    assert "vLLM did not start.\n  ValueError: no room." in said
    assert "Traceback" not in said
    assert process.returncode == 7


def test_a_crash_after_the_start_is_shown_whole(serve):
    said = serve(f"echo 'Application startup complete' >&2; {TRACEBACK}; exit 1").communicate(timeout=60)[0]
    assert "Traceback" in said
    assert "did not start" not in said


@pytest.mark.parametrize("sign", [signal.SIGTERM, signal.SIGKILL])
def test_the_server_and_its_workers_end_with_the_command(serve, tmp_path, sign):
    with serve("sleep 600 & echo listening; exec sleep 600") as process:
        assert "listening\n" in process.stdout
        process.send_signal(sign)
    systems.eventually(lambda: not systems.processes_with(f"SERVER_OF={tmp_path}"))


def test_an_error_of_the_clean_up_is_not_taken_for_the_cause():
    log = "ValueError: no room\nException ignored in: <function __del__>\nTraceback\nAttributeError: no pool\n"
    assert last_error(log) == "ValueError: no room"
