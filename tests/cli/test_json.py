"""`--json` on every exit, and the gate on evidence."""

import json
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from servable_lora import fix
from servable_lora.cli import app
from tests.support import servers, systems


def run(*words):
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("verify nowhere/at/all --json", "nowhere"),
        ("verify --json", "Missing argument"),
        ("verify . --json --no-such-option", "No such option"),
        ("verify . --json --require hashes", "file-hashes"),
        ("deploy . --json --to localhost", "http://"),
        ("rollback a --json --to http://127.0.0.1:1 --server-path /mnt", "--copy-to"),
        ("status localhost --json", "http://"),
    ],
)
def test_a_wrong_call(line, words):
    status, printed = run(*line.split())
    assert status == 2
    assert printed["verdict"] == "inconclusive"
    assert words in printed["error"]


def test_the_status_of_a_server_that_is_down():
    status, printed = run("status", f"http://127.0.0.1:{systems.free_port()}", "--json")
    assert status == 3
    assert "failed" in printed["error"]


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt(sign):
    def answer(handler, done):
        process.send_signal(sign)
        done.wait(20)

    with servers.serving(answer) as url:
        process = subprocess.Popen(
            [sys.executable, "-m", "servable_lora", "audit", url, "--json"], stdout=subprocess.PIPE
        )
        printed = json.loads(process.communicate(timeout=20)[0])
    assert process.returncode == 128 + sign
    assert printed["error"] == "Interrupted."


def test_a_gate_notices_a_deleted_manifest(adapter, tmp_path):
    fix(adapter.path, out=tmp_path / "checked")
    gate = ["verify", tmp_path / "checked", "--json", "--require", "file-hashes,tensors"]
    assert run(*gate)[0] == 0
    (tmp_path / "checked/servable_manifest.json").unlink()
    status, printed = run(*gate)
    assert status == 3
    assert printed["adapters"][0]["findings"][0]["rule"] == "missing-evidence"
    assert run(*gate, "--strict")[0] == 1
