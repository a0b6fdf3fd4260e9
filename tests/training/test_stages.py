"""SFT, a merge, and then DPO. `integrations/test_llamafactory.py` has the same recipe in LLaMA-Factory."""

import shutil

import pytest
import torch
from click.testing import CliRunner
from peft import PeftModel, get_peft_model

from servable_lora import PreflightError, ServableLoRA, UsageError, fix
from servable_lora.cli import app
from tests.support import saved, tiny, trainers, zoo
from tests.support.adapters import Folder, as_if_trained, save_adapter
from tests.support.repairs import fixed, refusal


def run(kind, network, base, output, lora=None, **options):
    settings = tiny.settings(output, use_cpu=True, bf16=False, gradient_checkpointing=False, max_steps=2)
    config = tiny.lora_config(**lora or {})
    trainer = trainers.build(kind, lambda: get_peft_model(network, config), base, settings, [ServableLoRA(**options)])
    trainer.train()
    trainer.save_model()
    return tiny.log_probabilities(trainer.model)


def merged(base, *adapters, dtype=torch.float32):
    network = tiny.load(base, dtype)
    for adapter in adapters:
        network = PeftModel.from_pretrained(network, adapter).merge_and_unload()
    return network


def assert_gives(base, folder, want, tolerance=1e-4):
    got = tiny.log_probabilities(PeftModel.from_pretrained(zoo.load(base), folder))
    torch.testing.assert_close(got, want, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def sft(base, tmp_path_factory):
    run("sft", tiny.load(base), base, folder := tmp_path_factory.mktemp("sft"), {"use_rslora": True})
    return folder


def test_dpo_on_a_merged_adapter_is_stopped_before_its_first_step(base, sft, tmp_path):
    with pytest.raises(PreflightError, match=r"other-base-weights.*stack="):
        run("dpo", merged(base, sft), base, tmp_path)
    assert not list(tmp_path.glob("checkpoint-*"))


def test_told_of_the_earlier_adapter_the_callback_joins_the_two(base, sft, engine, tmp_path):
    trained = run("dpo", merged(base, sft), base, tmp_path, {"target_modules": ["q_proj"], "r": 4}, stack=[sft])
    for place in (tmp_path / "checkpoint-2", tmp_path):
        manifest = saved.manifest(place)
        assert manifest["training"]["merged_adapters"] == [
            saved.manifest(sft)["files"]["adapter_model.safetensors"]["sha256"]
        ]
        assert manifest["adapter_path"] == "servable/default"
        assert manifest["lora"]["r"] == 11
        assert bool(manifest["probe"])
        report = Folder(place / "servable/default").report(smoke=engine.url)
        assert report.verdict == "servable"
        assert report.evidence == "parity"
        assert [finding for finding in report.findings if finding.severity != "note"] == []
    assert engine.error(engine.load(tmp_path / "servable/default"), trained) < 1e-3
    assert Folder(tmp_path).config["r"] == 4  # for resuming


def test_the_wrong_earlier_adapter_is_stopped_too(base, sft, adapter, tmp_path):
    with pytest.raises(PreflightError, match="does not have the"):
        run("trainer", merged(base, sft), base, tmp_path / "run", stack=adapter.path)
    with pytest.raises(PreflightError, match="could not be read"):
        run("trainer", merged(base, sft), base, tmp_path / "run", stack=tmp_path / "missing")


def test_fix_joins_three_stages_after_the_fact(base, sft, tmp_path):
    run("trainer", merged(base, sft), base, second := tmp_path / "second", stack=sft)
    trained = run("trainer", merged(base, sft, second), base, third := tmp_path / "third", preflight="warn")
    assert Folder(third / "checkpoint-2").outcome() == ("unservable", "other-base-weights")
    assert "does not have the" in refusal(third, tmp_path / "out", stack=[sft])
    words = ["fix", third, "--stack", sft, second, "--out", tmp_path / "out"]
    assert CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code == 0
    assert Folder(tmp_path / "out").config["r"] == 21
    assert Folder(tmp_path / "out").outcome() == ("servable",)
    assert_gives(base, tmp_path / "out", trained)


def test_an_adapter_for_a_saved_merged_model_moves_to_the_original_one(base, sft, tmp_path):
    merged(base, sft, dtype=torch.bfloat16).save_pretrained(tmp_path / "merged")
    tiny.save_tokenizer(tmp_path / "merged")
    trained = run("trainer", tiny.load(tmp_path / "merged"), base, tmp_path / "run")
    shutil.rmtree(tmp_path / "merged")
    result, repairs = fixed(tmp_path / "run", tmp_path / "out", stack=sft)
    assert repairs == ["stack", "base-name"]
    assert result.report().serve.argv[2] == str(base)
    assert_gives(base, result.path, trained, tolerance=0.03)  # the merge was rounded to bfloat16


def test_an_adapter_that_was_never_merged_is_not_joined(base, sft, tmp_path):
    faint = save_adapter(base, tmp_path / "faint", lora_alpha=1e-3)
    assert "0% of the earlier" in refusal(sft, tmp_path / "out", stack=faint.path)
    with pytest.raises(UsageError, match="twice"):
        fix(sft, out=tmp_path / "out", stack=sft)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens", "v_proj"]}),
        ("llama", {"init_lora_weights": "olora"}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
        ("gpt_oss", *[{"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}] * 2),
    ],
)
def test_adapters_without_manifests_are_joined_exactly(tmp_path, name, first, second):
    network = zoo.load(base := zoo.save(name, tmp_path / "base"))
    for folder, lora in [("first", first), ("second", second)]:
        model = get_peft_model(network, tiny.lora_config(lora_dropout=0, **lora))
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.data += 0.02 * torch.randn_like(parameter)
        model.save_pretrained(tmp_path / folder)
        network = model.merge_and_unload()
    fixed(tmp_path / "second", tmp_path / "out", stack=tmp_path / "first")
    assert_gives(base, tmp_path / "out", tiny.log_probabilities(network))
    fix(tmp_path / "second", out=tmp_path / "model", stack=tmp_path / "first", merge=True, dtype="float32")
    got = tiny.log_probabilities(zoo.load(tmp_path / "model"))
    torch.testing.assert_close(got, tiny.log_probabilities(network), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "lora"), [("llama", {"use_dora": True}), ("llama-tied", {"target_modules": ["lm_head"]})]
)
def test_an_earlier_adapter_that_is_no_plain_lora_is_refused(tmp_path, name, lora):
    base = zoo.save(name, tmp_path / "base")
    as_if_trained(tiny.lora_model(base, **lora)).save_pretrained(tmp_path / "first")
    second = save_adapter(base, tmp_path / "second")
    assert "cannot be joined" in refusal(second.path, tmp_path / "out", stack=tmp_path / "first")
