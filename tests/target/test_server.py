import json

import pytest
from packaging.version import Version

from servable_lora import UsageError
from servable_lora.model.base import BaseModel
from servable_lora.target import facts, server
from servable_lora.target.command import Module, module_name, serve_command
from servable_lora.target.flags import parse_flags


def command(name="run", path="/out/run", flags="--enable-lora", **fields):
    base = BaseModel(id="tiny", **fields)
    return serve_command(base, parse_flags(flags).argv, [Module(module_name(name, base), path)])[3:]


def test_the_target_is_the_given_the_smoke_test_s_the_manifest_s_the_installed_or_the_newest(monkeypatch, tmp_path):
    given, smoked, recorded = Version("0.30.0"), Version("0.31.0"), Version("0.32.0")
    assert server.Wish().target().version == facts.KNOWN_VERSIONS[-1]
    for name, content in [("vllm/__init__.py", ""), ("vllm-0.dist-info/METADATA", "Version: 0.33.1+cu130")]:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(content)
    monkeypatch.syspath_prepend(tmp_path)
    assert str(server.Wish().target().version) == "0.33.1+cu130"
    assert server.Wish().target(recorded).version == recorded
    assert server.Wish(smoked=smoked).target(recorded).version == smoked
    assert server.Wish(given, smoked=smoked).target(recorded).version == given


@pytest.mark.parametrize("text", ["latest", "", "35", 0.3])
def test_a_bad_version(text):
    with pytest.raises(UsageError, match="not a vLLM version"):
        server.parse_version(text)


@pytest.mark.parametrize("text", ["--max-lora-rank 12", "--max-lora-rank", "--x 'open", "vllm serve m", "--model m"])
def test_bad_flags(text):
    with pytest.raises(UsageError):
        parse_flags(text)


def test_keys_and_tokens_are_dropped():
    flags = parse_flags("--api-key one two --enable-lora --hf_token=three --api four -tp 2")
    assert flags.argv == ("--enable-lora", "-tp", "2")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--lora-target-module o_proj", "--lora-target-modules o_proj"),
        ("--max_lora_r=8", "--max-lora-rank 8"),
        ("--hf-override {}", "--hf-overrides {}"),
        ("--enable-lora --disable-lora", "--enable-lora --no-enable-lora"),
        ("--no-disable-lora --language-model --max-loras 2", "--enable-lora --language-model-only --max-loras 2"),
    ],
)
def test_the_other_spellings_that_vllm_takes(typed, meant):
    assert parse_flags(typed) == parse_flags(meant)
    assert parse_flags(typed).argv == tuple(meant.split())


def test_the_command_pins_the_revision():
    assert command(revision="abc") == ["--revision", "abc", "--enable-lora", "--lora-modules", "run=/out/run"]


def test_the_command_keeps_the_server_s_own_adapters():
    assert command(flags="--lora-modules a=/a --enable-lora") == [
        "--lora-modules",
        "run=/out/run",
        "a=/a",
        "--enable-lora",
    ]


def test_names_and_paths_that_vllm_would_misread():
    assert json.loads(command("lr=1,r=8", "/out/lr=1,r=8")[-1]) == {"name": "lr-1-r-8", "path": "/out/lr=1,r=8"}
    assert json.loads(command(path="/out/lr=1")[-1])["path"] == "/out/lr=1"
    assert command("tiny")[-1] == "tiny-lora=/out/run"


@pytest.mark.parametrize("version", facts.KNOWN_VERSIONS, ids=str)
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Qwen3Moe"])
def test_every_recorded_version_knows_the_common_architectures(version, family):
    layout = facts.architecture(version, f"{family}ForCausalLM").layout
    assert layout.fate(layout.served_name("model.layers.11.self_attn.k_proj")) == "applied"
