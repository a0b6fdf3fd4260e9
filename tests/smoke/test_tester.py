"""The levels that start a vLLM of their own."""

import json
import os
import signal
import sys
import uuid

import pytest

from servable_lora import ServableLoRA, Smoke, UsageError, verify
from tests.support import systems, tiny, zoo
from tests.support.adapters import save_adapter
from tests.support.systems import eventually, processes_with


@pytest.mark.parametrize(
    "options",
    [
        {"level": "engin"},
        {"level": "http://user:key@127.0.0.1"},
        {"level": "http://127.0.0.1:port"},
        {"level": "engine", "at": "start"},
        {"level": "engine", "python": "no/python"},
        {"level": "engine", "devices": "first"},
        {"level": "engine", "gpu_memory": 40},
        {"level": "engine", "timeout": 0},
    ],
)
def test_a_wrong_option(options):
    with pytest.raises(UsageError):
        Smoke(**options)


def test_a_python_without_vllm_is_no_pass(adapter):
    assert adapter.outcome(smoke="loader") == ("inconclusive", "smoke-not-run")


@pytest.fixture
def mark(monkeypatch):
    monkeypatch.setenv("MARK", value := uuid.uuid4().hex)
    return f"MARK={value}"


@pytest.mark.slow
def test_the_loader_shows_what_vllm_leaves_unused(tmp_path):
    base = zoo.save("phi3", tmp_path / "base")
    paths = [
        save_adapter(base, tmp_path / "all").path,
        save_adapter(base, tmp_path / "mlp", r=64, target_modules=["down_proj", "lm_head"]).path,
        save_adapter(base, tmp_path / "dora", use_dora=True).path,
    ]
    whole, mlp, dora = verify(paths, smoke=Smoke("loader", python=systems.python_of("official"))).adapters
    assert mlp.verdict == "servable"
    assert mlp.evidence == "loader"
    assert mlp.target == "0.36.0"
    assert mlp.findings == ()
    assert [finding.rule for finding in whole.findings] == ["ignored-module", "smoke-unused"]
    assert {name.split(".")[-3] for name in whole.smoke.tensors} == {"qkv_proj"}
    assert dora.smoke.outcome == "rejected"
    assert "DoRA" in dora.smoke.detail


@pytest.mark.slow
def test_one_engine_tests_every_checkpoint_and_settles_what_the_files_leave_open(base, tmp_path, mark):
    for step, rank in enumerate((4, 32, 4), start=1):
        last = save_adapter(base, tmp_path / f"checkpoint-{step}", r=rank)
    assert last.configure(use_something_new=True).outcome() == ("inconclusive", "unknown-feature")
    spy = tmp_path / "python"
    spy.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nexec {systems.python_of("vllm")} "$@"\n')
    spy.chmod(0o755)
    reports = verify(tmp_path, smoke=Smoke("engine", python=spy)).adapters
    assert [(report.verdict, report.evidence) for report in reports] == [("servable", "parity")] * 3
    (start,) = [line for line in (tmp_path / "calls").read_text().splitlines() if "--enable-lora" in line]
    assert "--host 127.0.0.1" in start
    assert not processes_with(mark)


@pytest.mark.slow
def test_the_time_limit(adapter, mark):
    report = adapter.report(smoke=Smoke("engine", python=systems.python_of("vllm"), timeout=1))
    assert report.verdict == "inconclusive"
    assert "did not start within 1 s" in report.findings[0].message
    eventually(lambda: not processes_with(mark))


@pytest.mark.slow
def test_ctrl_c_leaves_no_process(adapter, tmp_path, mark):
    command = ["env", "--default-signal=INT"]  # a shell's background job inherits it ignored
    command += [sys.executable, "-m", "servable_lora", "verify", adapter.path, "--smoke", "engine"]
    process = systems.start([*command, "--vllm-python", systems.python_of("vllm")], tmp_path / "log")
    eventually(lambda: set(processes_with("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")) & set(processes_with(mark)))
    os.kill(process.pid, signal.SIGINT)
    systems.finish(process, tmp_path / "log", succeeds=False)
    assert "Traceback" not in (tmp_path / "log").read_text()
    eventually(lambda: not processes_with(mark))


@pytest.mark.sweep
@pytest.mark.slow
def test_without_room_the_callback_falls_back_to_the_loader(base, tmp_path, caplog):
    callback = ServableLoRA(smoke=Smoke("engine", python=systems.python_of("official")))
    tiny.trainer(tiny.lora_model(base), tmp_path, [callback], max_steps=2).train()
    manifest = json.loads((tmp_path / "checkpoint-2/servable_manifest.json").read_text())
    assert manifest["verdict"] == "servable"
    assert manifest["evidence"] == "loader"
    assert bool(manifest["probe"])
    assert f"servable-lora verify {tmp_path}/checkpoint-2 --smoke engine" in caplog.text
