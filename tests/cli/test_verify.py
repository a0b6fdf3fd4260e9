import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from servable_lora import verify
from servable_lora.cli import app
from tests.support.adapters import Q_B, WEIGHTS


def run(*words):
    result = CliRunner().invoke(app, ["verify", *map(str, words)], catch_exceptions=False, env={"COLUMNS": "200"})
    return result.exit_code, result.stdout, result.stderr


def test_it_ends_with_a_command_that_a_shell_reads_back(adapter, base, tmp_path):
    awkward = adapter.copy(tmp_path / "it's my 模型; really")
    code, out, _ = run(awkward.path)
    assert code == 0
    module = f"it-s-my-模型-really={awkward.path}"
    assert shlex.split(out.splitlines()[-1]) == ["vllm", "serve", str(base), "--enable-lora", "--lora-modules", module]


@pytest.mark.parametrize("name", ["-rf", "a\u00a0b", "a\u3000b", "tab\there", "new\nline\x1b[2J", "bytes\udcff"])
@pytest.mark.slow
def test_bash_runs_the_printed_commands_on_any_path(adapter, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(adapter.rename(".mlp.", "._orig_mod.mlp.").path, name)
    repair = run("--", name)[1].split("\n")[-2]
    assert "\x1b" not in repair
    assert subprocess.run(["bash", "-c", f"PATH={sys.prefix}/bin; {repair}"], capture_output=True).returncode == 0

    shutil.rmtree(name)
    Path("fixed").rename(name)
    serve = run("--", name)[1].split("\n")[-2]
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {serve}"]).split(b"\0")
    assert words[-2].partition(b"=")[2] == os.fsencode(tmp_path / name)


@pytest.mark.parametrize("name", ["/no/such/model", "./nowhere", "a/b/c", "two words", "-x"])
def test_a_base_that_cannot_exist_is_a_wrong_call(adapter, name):
    code, _, error = run(adapter.path, "--base", name)
    assert code == 2
    assert "Check --base" in error


def test_a_broken_adapter_gets_the_cause_and_no_command(adapter):
    code, out, _ = run(adapter.put({Q_B: torch.empty(0)}).path)
    assert code == 1
    assert all(words in out for words in ("not servable", "empty-tensor", "1 of 28 tensors", "ZeRO-3"))
    assert "vllm serve" not in out


def test_a_run_is_a_table_and_the_command_is_for_its_last_good_checkpoint(adapter, tmp_path):
    folders = [adapter.copy(tmp_path / f"run/checkpoint-{step}") for step in (5, 10, 15)]
    folders[-1].configure(lora_alpha=0)
    code, out, _ = run(tmp_path / "run")
    assert code == 1
    assert [line.split()[:3] for line in out.splitlines()[1:4]] == [
        [mark, str(folder.path), step] for mark, folder, step in zip("✓✓✗", folders, ("5", "10", "15"), strict=True)
    ]
    assert out.endswith(f"checkpoint-10={folders[1].path}\n")


def test_exit_codes(adapter, tmp_path):
    unknown = adapter.copy(tmp_path / "unknown").configure(base_model_name_or_path=None).path
    broken = adapter.copy(tmp_path / "broken").configure(r=3).path
    warned = adapter.copy(tmp_path / "warned").put({Q_B: torch.zeros(64, 7)}).path
    calls = [[warned], [warned, "--strict"], [adapter.path, "--strict"], [adapter.path, unknown], [unknown, broken]]
    assert [run(*words)[0] for words in calls] == [0, 1, 0, 3, 1]


@pytest.mark.parametrize(
    "words", [["nowhere"], [""], [".", "--vllm", "new"], [".", "--vllm-args", "--max-lora-rank 3"]]
)
def test_a_wrong_call_is_one_line_on_standard_error(words):
    code, out, error = run(*words, "--json")
    assert code == 2
    assert json.loads(out)["error"] in error
    assert error.count("\n") == 1


def test_json_stands_alone(adapter):
    code, out, _ = run(adapter.put({Q_B: torch.zeros(64, 7)}).path, "--json", "--vllm", "0.32")
    report = json.loads(out)
    assert code == 0
    assert report == verify(adapter.path, vllm="0.32").to_dict()
    (entry,) = report["adapters"]
    assert report["schema_version"] == 1
    assert entry["verdict"] == "servable"
    assert entry["target"] == "0.32.0"
    assert entry.keys() >= {"path", "evidence", "findings", "serve"}
    assert entry["findings"][0].keys() >= {"rule", "severity", "message", "tensors", "remedy"}


def test_names_from_a_file_stay_text(adapter):
    _, out, _ = run(adapter.rename("q_proj", "[bold]\x1b[2J").path)
    assert "[bold]\\x1b[2J" in out
    assert "\x1b" not in out


def test_it_imports_no_training_library(adapter):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "servable_lora", "verify", adapter.path],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "peft", "vllm"}


def test_a_long_run_names_each_failure_once_and_keeps_a_row_to_a_line(adapter, tmp_path):
    folders = [adapter.copy(tmp_path / f"{'long-' * 45}/checkpoint-{step}") for step in range(1, 6)]
    for folder in folders[1:3]:
        (folder.path / "adapter_config.json").unlink()
    (folders[3].path / WEIGHTS).unlink()
    code, out, _ = run(folders[0].path.parent, "--quiet")
    assert [line.split()[1] for line in out.splitlines()[1:4]] == [str(folder.path) for folder in folders[1:4]]
    assert code == 1
    assert out.count("is missing") == 2
    assert out.count("also in") == 1
    assert "✓" not in out
    assert out.endswith("2 servable, 3 not servable.\n")


def test_strict_says_why_it_fails(adapter):
    assert "--strict" in run(adapter.path, "--strict", "--vllm", "0.99")[1]
