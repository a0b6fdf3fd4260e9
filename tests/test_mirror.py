"""Training behind a mirror of the Hub that knows only branch names, and then serving on the same machine."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from peft import PeftModel

from examples import cpu_vllm
from tests.support import saved, servers, sglang, systems, tiny, vllm

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

MODEL = "acme/tiny"
COMMIT = "ab" * 20
TRAIN = f"""
import sys, transformers
from servable_lora import ServableLoRA
from tests.support import adapters, tiny

model, tokenizer = tiny.lora_model({MODEL!r}), transformers.AutoTokenizer.from_pretrained({MODEL!r})
trainer = tiny.trainer(adapters.as_if_trained(model), sys.argv[1], [ServableLoRA()], tokenizer, max_steps=1)
trainer.train()
trainer.save_model()
"""


def mirror_of(base):
    def answer(handler, _done):
        file = base / handler.path.removeprefix(f"/{MODEL}/resolve/main/").lstrip("/")
        content = file.read_bytes() if file.is_file() else b""
        error = "RevisionNotFound" if COMMIT in handler.path else "EntryNotFound"
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": COMMIT, "Content-Length": len(content)}
        handler.send_response(200 if content else 404)
        for name, value in (headers if content else {"X-Error-Code": error, "Content-Length": 0}).items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(content if handler.command == "GET" else b"")

    return servers.serving(answer)


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirror")
    with mirror_of(base) as url:
        variables = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(folder / "hub")}
        variables |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_XET": "1", "TMPDIR": str(folder)}
        training = systems.start([sys.executable, "-c", TRAIN, folder / "pirate"], folder / "log", **variables)
        systems.finish(training, folder / "log")
        yield SimpleNamespace(
            adapter=folder / "pirate",
            snapshot=folder / "hub/models--acme--tiny/snapshots" / COMMIT,
            variables=variables,
            trained=tiny.log_probabilities(PeftModel.from_pretrained(tiny.load(base), folder / "pirate")),
            log=(folder / "log").read_text(),
        )


def output_of(run, *words, **variables):
    command = [sys.executable, "-m", "servable_lora", *map(str, words)]
    return subprocess.run(command, env=os.environ | run.variables | variables, capture_output=True, text=True)


def on_a_cpu(port):
    flags = [*cpu_vllm.CPU_FLAGS.split(), "--host", "127.0.0.1", "--port", str(port)]
    return ["--vllm-python", systems.python_of("vllm"), "--", *flags]


@pytest.mark.parametrize("hub", ["lacks commits", "is down", "is offline"])
def test_the_callback_s_command_starts_vllm_on_the_trained_snapshot(run, hub, tmp_path):
    changes = {
        "is down": {"HF_ENDPOINT": f"http://127.0.0.1:{cpu_vllm.free_port()}"},
        "is offline": {"HF_HUB_OFFLINE": "1"},
    }
    _, *words = shlex.split(run.log.rpartition("Serve it with: ")[2].splitlines()[0])
    server = cpu_vllm.Server(cpu_vllm.free_port())
    command = [sys.executable, "-m", "servable_lora", *words, *on_a_cpu(server.port)]
    variables = vllm.FORKED | run.variables | changes.get(hub, {})
    with cpu_vllm.running(command, server, cwd=tmp_path, log=tmp_path / "log", **variables):
        assert vllm.Engine(server, MODEL).error("pirate", run.trained) < 1e-3


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_smoke_test(run, tmp_path, engine):
    python = sglang.python_for_a_cpu(tmp_path) if engine == "sglang" else systems.python_of("vllm")
    words = ["verify", run.adapter, "--json", "--smoke", "engine", f"--{engine}-python", python]
    done = output_of(run, *words)
    assert [row["evidence"] for row in json.loads(done.stdout)["adapters"]] == ["parity"] * 2, done.stdout
    assert done.returncode == 0


@pytest.mark.parametrize("engine", [["--vllm", "0.35"], ["--sglang", sglang.VERSION]])
def test_only_a_command_for_this_machine_names_the_cache(run, engine):
    found = json.loads(output_of(run, "serve", run.adapter, *engine, "--print", "--format", "json").stdout)
    assert f"{run.snapshot} --served-model-name {MODEL}" in shlex.join(found["argv"])
    assert f"{MODEL} --revision {COMMIT}" in shlex.join(found["container"]["command"])
    assert found["models"] == ["pirate" if "--vllm" in engine else f"{MODEL}:pirate"]


def test_the_manifest_keeps_the_pin(run):
    assert saved.manifest(run.adapter)["serve"]["argv"][2:5] == [MODEL, "--revision", COMMIT]


def test_a_server_that_cannot_get_the_model_says_why_in_a_few_lines(run, tmp_path):
    shutil.copytree(run.variables["HF_HUB_CACHE"], tmp_path / "hub", ignore=shutil.ignore_patterns("snapshots"))
    variables = cpu_vllm.ENVIRONMENT | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    done = output_of(run, "serve", run.adapter, *on_a_cpu(cpu_vllm.free_port()), **variables)
    assert done.returncode == 1
    assert "Traceback" not in done.stdout + done.stderr
    *cause, last = done.stderr.partition("vLLM did not start.\n")[2].splitlines()
    assert "know only branch names" in cause[1]
    assert len(cause) == 3
    assert "Traceback" in Path(last.removeprefix("Its whole output is in ").removesuffix(".")).read_text()
