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

import servable_lora
from servable_lora.cli import app
from servable_lora.training.llamafactory import callback_from
from tests.support import saved, systems, tiny
from tests.support.adapters import save_adapter

pytestmark = pytest.mark.slow

PAGES = [*systems.ROOT.glob("README*.md"), *systems.ROOT.glob("docs/*.md")]
RUN_ELSEWHERE = {  # these need another environment
    "pip install": "test_package.py::test_verify_works_as_installed",
    "llamafactory-cli train": "training/test_llamafactory.py::test_the_entry_gives_verified_saves",
    "from llamafactory": "training/test_llamafactory.py::test_without_the_entry_only_an_explicit_callback_acts",
    "llm = LLM": "cli/test_serve.py::test_the_offline_example_answers",
    "vllm serve merged": "repair/test_merge.py::test_vllm_",
    "python -m fastchat": "repair/test_merge.py::test_a_fastchat_worker_answers",
}


def blocks(*languages):
    found = (block for page in PAGES for block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S))
    return sorted({text for language, text in found if language in languages})


def commands():
    texts = [*blocks("sh"), *(re.match(r"\$ (.*)", text)[1] for text in blocks("console"))]
    texts += [line.strip() for each in (app, *app.commands.values()) for line in each.help.splitlines()]
    lines = (line.partition("#")[0].strip() for text in texts for line in re.sub(r"\n +\[", " [", text).splitlines())
    return sorted({line for line in lines if re.match(r"[a-z-]+ ", line) and not line.endswith(".")})


def is_run_elsewhere(text):
    test = next((test for start, test in RUN_ELSEWHERE.items() if text.startswith(start)), None)
    if test:
        file, name = test.split("::")
        assert f"def {name}" in (systems.ROOT / "tests" / file).read_text()
    return test


@pytest.fixture(scope="module")
def files(base, tmp_path_factory):
    """What the examples take for granted."""
    folder = tmp_path_factory.mktemp("docs")
    callback = servable_lora.ServableLoRA(export_dir=folder / "exports/pirate")
    trainer = tiny.trainer(tiny.lora_model(base, r=32), folder / "runs/pirate", [callback], max_steps=2)
    trainer.train()
    trainer.save_model()
    save_adapter(base, folder / "runs/poet")
    save_adapter(base, folder / "runs/dora", use_dora=True)
    save_adapter(base, folder / "broken").rename(".mlp.", "._orig_mod.mlp.")
    (folder / "vllm.log").write_text("/usr/bin/ld: cannot find -lcuda")
    return folder


@pytest.fixture
def workspace(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work", symlinks=True))


@pytest.mark.parametrize("line", commands())
def test_a_command(workspace, line):
    program, *words = shlex.split(line.replace("/opt/vllm/bin/python", str(systems.python_of("vllm"))))
    if is_run_elsewhere(line):
        return
    if program == "make":
        assert f"\n{words[0]}:" in (systems.ROOT / "Makefile").read_text()
    elif program == "eval":
        script = f"PATH={sys.prefix}/bin:$PATH; {line}; complete -p servable-lora"
        assert subprocess.run(["bash", "-c", script]).returncode == 0
    elif "[" in line:  # a synopsis
        flags = {flag for option in app.commands[words[0]].params for flag in option.opts}
        assert set(re.findall(r"--[a-z-]+", line)) <= flags
    else:
        words += ["--print"] * (words[0] == "serve" and "--print" not in words)  # `test_serve.py` starts one
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert (program, result.exit_code) == ("servable-lora", 1 if words == ["doctor"] else 0), result.output
        assert result.output


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code[:40])
def test_python(workspace, base, monkeypatch, code):
    if is_run_elsewhere(code):
        return
    if signature := re.match(r"(verify|fix)\(path, \*", code):
        known = inspect.signature(getattr(servable_lora, signature[1])).parameters
        assert all(repr(known[name].default) == value for name, value in re.findall(r"(\w+)=(\w+)", code))
        return
    shutil.rmtree("runs/pirate" if "SFTTrainer" in code else "broken")
    sft, small = trl.SFTTrainer, functools.partial(trl.SFTConfig, use_cpu=True, bf16=False, max_steps=2, report_to=[])

    def on_the_tiny_base(*_, **given):
        usual = {"train_dataset": tiny.token_rows(), "args": small("runs/pirate"), "peft_config": LoraConfig()}
        return sft(**usual | given | {"model": str(base)})

    monkeypatch.setattr(trl, "SFTConfig", small)
    monkeypatch.setattr(trl, "SFTTrainer", on_the_tiny_base)
    names = {name: getattr(servable_lora, name) for name in servable_lora.__all__}
    names |= {"SFTTrainer": on_the_tiny_base, "LoraConfig": LoraConfig, "dataset": tiny.token_rows()}
    exec(code.replace("/opt/vllm/bin/python", sys.executable), names)
    if "save_model()" in code:
        assert saved.manifest(Path("runs/pirate"))["verdict"] == "servable"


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
