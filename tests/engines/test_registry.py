"""An engine that the package has never heard of gets verdicts and commands from its registration alone."""

import json
import shlex
import subprocess
import sys

import torch

from tests.support import toy_engine
from tests.support.adapters import Q_B


def run(*arguments):
    command = [sys.executable, toy_engine.__file__, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def rows(*arguments):
    return json.loads(run("verify", "--json", *arguments).stdout)["adapters"]


def test_it_gets_a_verdict_and_a_command_beside_the_other_engines(adapter, base):
    found = rows(adapter.path, "--vllm", "0.35", "--sglang", "1.0.1", "--toy", "1.0")
    assert [row["engine"] for row in found] == ["vllm", "sglang", "toy"]
    assert [row["verdict"] for row in found] == ["servable", "servable", "servable"]

    command = ["toy", "--model", str(base), "--enable-lora", "--adapters", f"{adapter.path.name}={adapter.path}"]
    assert found[2]["serve"]["argv"] == command
    assert shlex.split(run("serve", adapter.path, "--toy", "1.0", "--print").stdout) == command


def test_its_own_rules_and_the_shared_ones_judge_for_it(adapter):
    adapter.configure(r=toy_engine.HIGHEST_RANK + 1).put({Q_B: torch.zeros(0)})
    (row,) = rows(adapter.path, "--toy-args=--dtype half")
    assert row["verdict"] == "unservable"
    assert {finding["rule"] for finding in row["findings"]} >= {"toy-rank", "empty-tensor", "invalid-flag"}
    assert "vllm" not in json.dumps(row["findings"]).lower()
