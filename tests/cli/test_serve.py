import ast
import json
import os
import shlex
import subprocess
import sys
import venv

import pytest
import torch
import transformers
from click.testing import CliRunner

from examples import cpu_vllm
from servable_lora import ServableLoRA
from servable_lora.cli import app
from tests.support import systems, tiny, vllm
from tests.support.adapters import Q_B, Folder, as_if_trained, save_adapter
from tests.support.docs import block_with


def printed(*words):
    result = CliRunner().invoke(app, ["serve", "--print", *map(str, words)], catch_exceptions=False)
    return result.exit_code, shlex.split(result.stdout), " ".join(result.stderr.split())


def test_one_command_has_what_each_adapter_needs(base, adapter, tmp_path):
    wide = save_adapter(base, tmp_path / "wide", r=128, target_modules=["q_proj", "lm_head"])
    code, argv, said = printed(adapter.path, f"big={wide.path}", "--", "--port", "9000", "--api-key", "hush")
    assert code == 0
    assert argv == [
        *("vllm", "serve", str(base), "--enable-lora", "--max-lora-rank", "128", "--enable-lora-embedding-modules"),
        *("--port", "9000", "--lora-modules", f"adapter={adapter.path}", f"big={wide.path}"),
    ]
    assert ":9000/v1/chat/completions" in said
    assert '"model": "adapter"' in said


def test_nothing_is_served_if_one_is_broken_or_the_flags_spoil_it(adapter, tmp_path):
    broken = adapter.copy(tmp_path / "broken").put({Q_B: torch.empty(0)})
    assert printed(adapter.path, broken.path)[:2] == (1, [])
    code, argv, said = printed(adapter.path, "--", "--max-lora-rank", "1")
    assert code == 1
    assert argv == []
    assert "missing-flag" in said


def test_what_is_not_checked_is_shown_and_not_run(adapter):
    code, argv, said = printed(adapter.configure(use_something_new=True).path)
    assert code == 3
    assert argv == []
    assert "vllm serve" in said


@pytest.mark.slow
def test_a_vllm_on_the_path_is_checked_as_the_version_that_it_is(adapter, tmp_path):
    venv.create(tmp_path / "tool")
    (packages,) = tmp_path.glob("tool/lib/*/site-packages")
    (packages / "vllm-0.31.0.dist-info").mkdir()
    (packages / "vllm-0.31.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.31.0\n")
    for script in (tmp_path / "tool/bin/vllm", tmp_path / "wrapper/vllm"):
        script.parent.mkdir(exist_ok=True)
        script.write_text('#!/bin/sh\necho started "$@"\n')
        script.chmod(0o755)
    (tmp_path / "vllm").symlink_to(tmp_path / "tool/bin/vllm")  # as pipx and uv install a command
    for folder, words in [(tmp_path, "vLLM 0.31.0"), (tmp_path / "wrapper", "is not known")]:
        command = [sys.executable, "-m", "servable_lora", "serve", adapter.path]
        done = subprocess.run(
            command, env=os.environ | {"PATH": str(folder)}, capture_output=True, text=True, check=True
        )
        assert done.stdout.startswith("started serve ")
        assert words in " ".join(done.stderr.split())


def test_adapters_that_cannot_share_a_server(base, adapter, tmp_path):
    other = save_adapter(tiny.save_base(tmp_path / "base"), tmp_path / "other")
    templated = adapter.copy(tmp_path / "templated")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "{{ messages[0]['content'] }}"
    tokenizer.save_pretrained(templated.path)
    for second, reason in [
        (other, "one base"),
        (adapter, "Name the adapters"),
        (templated, "values of --chat-template"),
    ]:
        code, _, said = printed(adapter.path, second.path)
        assert code == 2
        assert reason in said
    assert str(templated.path / "chat_template.jinja") in printed(f"a={templated.path}", f"b={templated.path}")[1]


@pytest.mark.slow
def test_a_parity_result_is_not_reused_under_flags_that_it_did_not_run_with(base, engine, tmp_path):
    tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA(smoke=engine.url)], max_steps=2).train()
    code, _, said = printed(tmp_path, "--", "--port", "9000")
    assert code == 0
    assert "parity check" in said
    code, _, said = printed(tmp_path, "--", "--hf-overrides", '{"rms_norm_eps": 1}')
    assert code == 3
    assert "static check" in said


@pytest.mark.sweep
@pytest.mark.slow
def test_three_adapters_of_different_ranks_answer_through_one_server(base, tmp_path):
    models = {f"rank{rank}": as_if_trained(tiny.lora_model(base, r=rank)) for rank in (4, 16, 48)}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    server = cpu_vllm.Server(cpu_vllm.free_port())
    command = [
        sys.executable,
        "-m",
        "servable_lora",
        "serve",
        *models,
        "--vllm-python",
        systems.python_of("vllm"),
        "--",
    ]
    command += [*cpu_vllm.CPU_FLAGS.split(), "--host", "127.0.0.1", "--port", str(server.port)]
    with cpu_vllm.running(command, server, cwd=tmp_path, log=tmp_path / "log"):
        engine = vllm.Engine(server, str(base))
        assert max(engine.error(name, tiny.log_probabilities(model)) for name, model in models.items()) < 1e-3


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("interface", ["llm", "async"])
def test_the_offline_example_answers_as_the_trained_model(base, tmp_path, interface):
    model = as_if_trained(tiny.lora_model(base, r=32)).eval()
    model.save_pretrained(adapter := Folder(tmp_path / "adapter").path)
    options = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256, "max_num_batched_tokens": 256}
    options |= {"max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.1}
    command = [systems.python_of("vllm"), "examples/offline.py", interface, base, adapter, json.dumps(options)]
    systems.finish(systems.start(command, tmp_path / "log", **cpu_vllm.ENVIRONMENT), tmp_path / "log")
    ids = transformers.AutoTokenizer.from_pretrained(base)(
        "What is the capital of France?", return_tensors="pt"
    ).input_ids
    want = model.generate(input_ids=ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :].tolist()
    assert f"tokens: {want}" in (tmp_path / "log").read_text()


def test_the_docs_make_the_calls_of_the_offline_example():
    def calls(code):
        found = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call))
        return {ast.unparse(call.func): (len(call.args), {k.arg for k in call.keywords} - {None}) for call in found}

    shown = calls(block_with("LLM(", "python"))
    run = calls((systems.ROOT / "examples/offline.py").read_text())
    assert shown["LLM"] == run["LLM"]
    assert shown["LoRARequest"] == run["LoRARequest"]
    assert shown["llm.generate"][1] == run["llm.generate"][1]


def test_a_run_stands_for_its_last_checkpoint_and_other_folders_for_none(adapter, tmp_path):
    for name in ("checkpoint-9", "checkpoint-10", "old-backup"):
        adapter.copy(tmp_path / "run" / name)
    assert printed(tmp_path / "run")[1][-1].startswith(f"checkpoint-10={tmp_path}/_deployed/checkpoint-10-")
    for name in ("a", "b"):
        adapter.copy(tmp_path / "named/checkpoint-1" / name)
    for folder in (tmp_path, tmp_path / "named"):
        code, _, said = printed(folder)
        assert code == 2
        assert "Name one" in said


def test_the_printed_repair_is_for_the_same_engine_and_its_result_is_served_there(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, _, said = printed(save_adapter(base, tmp_path / "scaled", use_rslora=True).path, "--sglang", "1.0.1")
    repair = shlex.split(said.partition("Repair it with: servable-lora")[2])
    assert code == 1
    assert CliRunner().invoke(app, repair).exit_code == 0
    assert [printed(repair[-1], *flags)[1][0] for flags in ([], ["--vllm", "0.35"])] == ["sglang", "vllm"]
