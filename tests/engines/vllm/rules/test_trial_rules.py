"""What the records say of older releases, and the files for one that requires transformers 4."""

import json
import shutil
import subprocess

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model

from servable_lora import fix, verify
from servable_lora.engines.vllm import records
from tests.support import systems, tiny, wider_zoo, zoo
from tests.support.adapters import Folder, as_if_trained, save_adapter


def lora_on(base, folder, targets):
    model = zoo.load(base)
    as_if_trained(get_peft_model(model, tiny.lora_config(target_modules=targets))).save_pretrained(folder)
    return Folder(folder)


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    return wider_zoo.save("qwen3_5", tmp_path_factory.mktemp("qwen3_5"))


@pytest.mark.parametrize("version", records.KNOWN_VERSIONS, ids=str)
def test_every_architecture_with_a_layout_was_tried(version):
    architectures = [records.architecture(version, name) for name in records.release(version).architectures]
    assert [each for each in architectures if each.layout and each.trial is None] == []
    assert records.release(version).transformers


def test_a_release_that_does_not_start_with_lora_on_a_model(qwen3_5, tmp_path):
    adapter = lora_on(qwen3_5, tmp_path, ["down_proj"])
    report = adapter.report(vllm="0.18.1")
    assert report.findings[0].rule == "cannot-start"
    assert "0.19.1" in report.findings[0].remedy
    assert adapter.outcome(vllm="0.19.1") == ("servable",)


@pytest.mark.parametrize(("present", "absent"), [("in_proj_qkv", "in_proj_z"), ("in_proj_z", "in_proj_qkv")])
def test_half_of_a_packed_layer_is_filled_with_zeros(qwen3_5, tmp_path, present, absent):
    adapter = lora_on(qwen3_5, tmp_path / "half", [present, "down_proj"])
    assert adapter.outcome(vllm="0.34") == ("servable",)
    assert adapter.outcome(vllm="0.27.1") == ("unservable", "missing-projection")
    assert absent in adapter.report(vllm="0.27.1").findings[0].message

    assert fix(adapter.path, out=tmp_path / "whole", vllm="0.27.1").verdict == "servable"
    assert any(absent in key for key in Folder(tmp_path / "whole").tensors)
    half, whole = (PeftModel.from_pretrained(zoo.load(qwen3_5), tmp_path / name) for name in ("half", "whole"))
    assert torch.equal(tiny.log_probabilities(half), tiny.log_probabilities(whole))


def test_an_encoder_that_a_release_takes_for_text(tmp_path, monkeypatch):
    monkeypatch.setitem(wider_zoo.MULTIMODAL, "muse_glimmer", {})
    adapter = lora_on(wider_zoo.save("muse_glimmer", tmp_path / "base"), tmp_path / "adapter", ["down_proj"])
    assert adapter.outcome(vllm="0.28") == ("inconclusive", "lora-on-encoder")
    assert adapter.outcome(vllm="0.28", vllm_args="--enable-lora --language-model-only") == ("servable",)
    assert adapter.outcome(vllm="0.29") == ("servable",)


def save_as_transformers_5(base, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, extra_special_tokens=["<s>"])
    tokenizer.eos_token = "<pad>"  # so that the server needs this tokenizer
    tokenizer.save_pretrained(folder)
    assert "TokenizersBackend" in (folder / "tokenizer_config.json").read_text()


def test_a_tokenizer_of_transformers_5_wherever_the_server_gets_it(adapter, base, tmp_path):
    save_as_transformers_5(base, adapter.path)
    given = f"--enable-lora --tokenizer {adapter.path}"
    assert adapter.outcome(vllm="0.18.1")[:2] == ("unservable", "newer-tokenizer")
    assert adapter.outcome(vllm="0.18.1", vllm_args=given) == ("unservable", "newer-tokenizer")
    assert adapter.outcome(vllm="0.19.1", vllm_args=given) == ("servable",)

    newer_base = shutil.copytree(base, tmp_path / "base")
    save_as_transformers_5(base, newer_base)
    assert save_adapter(newer_base, tmp_path / "plain").outcome(vllm="0.18.1") == ("unservable", "newer-tokenizer")


def test_a_config_of_transformers_5_with_its_own_rope_theta(tmp_path):
    base = tiny.save_base(tmp_path / "base", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    adapter = save_adapter(base, tmp_path / "adapter")
    assert adapter.outcome(vllm="0.18.1") == ("inconclusive", "newer-config")
    assert adapter.outcome(vllm="0.19.1") == ("servable",)


@pytest.mark.slow
@pytest.mark.sweep
def test_what_fix_writes_opens_in_transformers_4(tmp_path):
    base = tiny.save_base(tmp_path / "base", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    adapter = save_adapter(base, tmp_path / "adapter")
    save_as_transformers_5(base, adapter.path)
    (repaired,) = fix(adapter.path, out=tmp_path / "repaired", vllm="0.18.1").adapters
    assert [repair.name for repair in repaired.repairs] == ["portable-tokenizer"]
    assert fix(adapter.path, out=tmp_path / "merged", vllm="0.18.1", merge=True).verdict == "servable"
    assert verify(tmp_path / "merged", vllm="0.18.1").verdict == "servable"

    code = """
import json
seen = {name: transformers.AutoConfig.from_pretrained(f"{folder}/{name}").rope_theta for name in ("base", "merged")}
for name in ("adapter", "repaired", "merged"):
    try:
        seen[f"{name} tokens"] = transformers.AutoTokenizer.from_pretrained(f"{folder}/{name}")("Hi<pad>").input_ids
    except Exception:
        seen[f"{name} tokens"] = None
print(json.dumps(seen))
"""
    command = [systems.python_of("oldest"), "-c", f"import sys, transformers; folder = sys.argv[1]{code}", tmp_path]
    seen = json.loads(subprocess.check_output(command))
    wanted = transformers.AutoTokenizer.from_pretrained(adapter.path)("Hi<pad>").input_ids
    assert seen["adapter tokens"] is None
    assert seen["repaired tokens"] == wanted
    assert seen["merged tokens"] == wanted
    assert seen["base"] == 1e4
    assert seen["merged"] == 5e5
    assert transformers.AutoConfig.from_pretrained(tmp_path / "merged").rope_parameters["rope_theta"] == 5e5
