"""The code blocks of the READMEs and the docs, and the examples in `--help`."""

import functools
import inspect
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trl
import yaml
from click.testing import CliRunner
from peft import LoraConfig
from transformers import AutoTokenizer

import servable_lora
from servable_lora.cli import app
from servable_lora.training.integrations.llamafactory import callback_from
from tests.support import saved, systems, tiny
from tests.support.adapters import as_if_trained, save_adapter
from tests.support.docs import PAGES, blocks
from tests.support.sampling import Sample

pytestmark = pytest.mark.slow

NEED_OTHER_ENVIRONMENTS = ("run_exp(", "LLM(", "register_with_swift(")
"""These are run by `test_llamafactory.py`, `test_serve.py` and `test_other_trainers.py`."""


def commands():
    """Return the examples of our own command. Those of other programs are run by the tests of their integrations."""
    texts = [*blocks("sh"), *(re.match(r"\$ (.*)", text)[1] for text in blocks("console"))]
    texts += [line.strip() for each in (app, *app.commands.values()) for line in each.help.splitlines()]
    lines = (line.partition("#")[0].strip() for text in texts for line in re.sub(r"\n +\[", " [", text).splitlines())
    return sorted({line for line in lines if line.startswith(("servable-lora ", "eval ")) and not line.endswith(".")})


@pytest.fixture(scope="module")
def files(base, tmp_path_factory):
    """What the examples take for granted."""
    folder = tmp_path_factory.mktemp("docs")
    callback = servable_lora.ServableLoRA(export_dir=folder / "exports/pirate")
    trainer = tiny.trainer(tiny.lora_model(base, r=16), folder / "runs/pirate", [callback], max_steps=2)
    trainer.train()
    trainer.save_model()
    for name in ("poet", "sft", "dpo"):
        save_adapter(base, folder / "runs" / name)
    save_adapter(base, folder / "runs/dora", use_dora=True)
    save_adapter(base, folder / "broken").rename(".mlp.", "._orig_mod.mlp.")
    servable_lora.fix(folder / "runs/pirate", out=folder / "merged-model", merge=True)
    (folder / "chats.jsonl").write_text('{"instruction": "Hi"}')
    (folder / "vllm.log").write_text("/usr/bin/ld: cannot find -lcuda")
    return folder


@pytest.fixture
def workspace(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work", symlinks=True))


def on_real_servers(line, request):
    """Each example's servers and bucket become those of the tests."""
    if "http://" in line:
        engine = request.getfixturevalue("empty_engine")
        if " audit " in line or " compare " in line:
            engine.load(Path("exports/pirate/latest").resolve())
        if " rollback " in line:
            for adapter in ("runs/poet", "runs/pirate"):
                servable_lora.deploy(adapter, to=engine.url, name="pirate")
        return re.sub(r"http://\S+", engine.url, line)
    if "s3://" in line:
        bucket = request.getfixturevalue("bucket")
        request.getfixturevalue("storage").put_folder(Path("exports/pirate"), f"{bucket}/pirate")
        return line.replace("s3://adapters", bucket)
    return line


@pytest.mark.parametrize("line", Sample(left_out="--smoke engine| rollback pirate").cases(commands()))
def test_a_command(workspace, line, request):
    line = on_real_servers(line.partition(" > ")[0], request)
    program, *words = shlex.split(line.replace("/opt/vllm/bin/python", str(systems.python_of("vllm"))))
    if program == "eval":
        script = f"PATH={sys.prefix}/bin:$PATH; {line}; complete -p servable-lora"
        assert subprocess.run(["bash", "-c", script]).returncode == 0
    elif "[" in line:  # a synopsis
        flags = {flag for option in app.commands[words[0]].params for flag in option.opts}
        assert set() < set(re.findall(r"--[a-z-]+", line)) <= flags
    else:
        if words[0] == "serve" and "--print" not in words:  # `test_serve.py` starts one
            words.append("--print")
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == (1 if words == ["doctor"] else 0), result.output
        assert result.output or "--quiet" in words


SIGNATURES = [code for code in blocks("python") if re.match(r"\w+\((path|path, other|url|name|model, out), \*", code)]
PROGRAMS = [
    code for code in blocks("python") if code not in SIGNATURES and not any(map(code.count, NEED_OTHER_ENVIRONMENTS))
]


@pytest.mark.parametrize("code", SIGNATURES, ids=lambda code: code[:10])
def test_a_signature(code):
    exec(f"def {code.partition(' ->')[0].strip()}: pass", names := {})
    name = code.partition("(")[0]
    shown, real = (inspect.signature(each).parameters for each in (names[name], getattr(servable_lora, name)))
    assert {n: (p.kind, p.default) for n, p in shown.items()} == {n: (real[n].kind, real[n].default) for n in shown}
    assert real.keys() - shown.keys() <= {"progress", "trust_remote_code"}


@pytest.mark.parametrize("code", PROGRAMS, ids=lambda code: code[:40])
def test_python(workspace, base, monkeypatch, code):
    shutil.rmtree("runs/pirate" if "SFTTrainer" in code else "broken")
    sft = trl.SFTTrainer
    small = functools.partial(trl.SFTConfig, use_cpu=True, bf16=False, max_steps=2, report_to=[])

    def on_the_tiny_base(*_, **given):
        usual = {"train_dataset": tiny.token_rows(), "args": small("runs/pirate"), "peft_config": LoraConfig()}
        return sft(**usual | given | {"model": str(base)})

    monkeypatch.setattr(trl, "SFTConfig", small)
    monkeypatch.setattr(trl, "SFTTrainer", on_the_tiny_base)
    names = {name: getattr(servable_lora, name) for name in servable_lora.__all__}
    names |= {"SFTTrainer": on_the_tiny_base, "LoraConfig": LoraConfig, "dataset": tiny.token_rows()}
    names |= {"model": as_if_trained(tiny.lora_model(base)), "tokenizer": AutoTokenizer.from_pretrained(base)}
    exec(code.replace("/opt/vllm/bin/python", sys.executable), names)
    if "trainer" in names:
        if "trainer.save_model()" not in code:
            names["trainer"].train()
            names["trainer"].save_model()
        assert saved.manifest(Path("runs/pirate"))["verdict"] == "servable"
    elif "report" in names:
        assert names["report"].verdict == "servable"
    else:
        assert {
            type(eval(line.replace("/opt/vllm/bin/python", sys.executable), names)) for line in code.splitlines()
        } == {servable_lora.ServableLoRA}


@pytest.mark.parametrize("text", blocks("yaml"))
def test_a_config_entry(text):
    assert isinstance(callback_from(yaml.safe_load(text)["servable_lora"]), servable_lora.ServableLoRA)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
