import ast
import re

import pytest
from peft import IA3Config, get_peft_model

from servable_lora import PreflightError, ServableLoRA
from servable_lora.engines import choice
from tests.support import saved, tiny, zoo
from tests.support.adapters import Folder


def resized(base, _):
    model = tiny.lora_model(base)
    model.resize_token_embeddings(264, mean_resizing=False)
    return model


def with_a_trained_norm(base, _):
    model = tiny.lora_model(base)
    model.base_model.model.model.norm.weight.requires_grad_(True)
    return model


HOPELESS = {
    "use_dora": lambda base, _: tiny.lora_model(base, use_dora=True),
    "modules_to_save": lambda base, _: tiny.lora_model(base, modules_to_save=["lm_head"]),
    "264 embedding rows": resized,
    "BloomForCausalLM": lambda _, folder: tiny.lora_model(tiny.save_base(folder / "base", "bloom")),
    "no LoRA adapter": lambda base, _: tiny.load(base),
    "LoraConfig": lambda base, _: get_peft_model(tiny.load(base), IA3Config(task_type="CAUSAL_LM")),
    "model.norm": with_a_trained_norm,
}


@pytest.mark.parametrize("cause", HOPELESS)
def test_a_hopeless_set_up_stops_before_the_first_step(base, tmp_path, cause):
    trainer = tiny.trainer(HOPELESS[cause](base, tmp_path), tmp_path / "out", [ServableLoRA()])
    with pytest.raises(PreflightError, match=f'(?s){cause}.*preflight="warn"'):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.sweep
@pytest.mark.parametrize("cause", HOPELESS)
def test_going_on_anyway_gives_checkpoints_that_are_not_passed(base, tmp_path, caplog, cause):
    tiny.trainer(HOPELESS[cause](base, tmp_path), tmp_path, [ServableLoRA(preflight="warn")], max_steps=2).train()
    assert cause in next(record for record in caplog.records if record.name == "servable_lora").getMessage()
    assert list((tmp_path / "checkpoint-2").glob("*.safetensors"))
    assert Folder(tmp_path / "checkpoint-2").report().verdict == "unservable"


def test_off_says_nothing_until_the_first_save(base, tmp_path, caplog):
    tiny.trainer(tiny.lora_model(base, use_dora=True), tmp_path, [ServableLoRA(preflight="off")]).train()
    assert [record.levelname for record in caplog.records if record.name == "servable_lora"][:2] == ["ERROR"] * 2
    assert saved.manifest(tmp_path / "checkpoint-2")["findings"][0]["rule"] == "unsupported-feature"


@pytest.mark.parametrize(
    ("lora", "options", "warning"),
    [
        ({"init_lora_weights": "pissa", "r": 16}, {"vllm_args": "--enable-lora"}, "--max-lora-rank 32"),
        ({"r": 64}, {"vllm_args": "--enable-lora"}, "--max-lora-rank 64"),
    ],
)
def test_what_a_flag_can_solve_only_warns(base, tmp_path, caplog, lora, options, warning):
    tiny.trainer(tiny.lora_model(base, **lora), tmp_path, [ServableLoRA(**options)], save_strategy="no").train()
    assert warning in caplog.text


def test_an_inferred_version_warns_where_a_given_one_stops(tmp_path, caplog, monkeypatch):
    base = tiny.save_base(tmp_path / "base", "phi3")
    with pytest.raises(PreflightError, match="qkv_proj"):
        tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA(vllm="0.35")]).train()
    monkeypatch.setattr(choice, "find_spec", lambda name: True)
    monkeypatch.setattr(choice, "installed_version", lambda name: "0.35.0")
    tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA()], max_steps=2).train()
    assert "qkv_proj" in caplog.text
    assert saved.manifest(tmp_path / "checkpoint-2")["target"]["source"] == "installed"


@pytest.mark.parametrize("architecture", ["qwen3_moe", "olmoe"])
def test_lora_on_an_ignored_router_stops_with_settings_that_work(tmp_path, architecture):
    base = zoo.save(architecture, tmp_path / "base")

    def train(**lora):
        model = tiny.lora_model(base, lora_dropout=0, **lora)
        tiny.trainer(model, tmp_path, [ServableLoRA(vllm="0.35")], max_steps=2).train()

    with pytest.raises(PreflightError, match=r"ignores .*mlp\.gate") as stopped:
        train(target_modules="all-linear")
    advice = {name: ast.literal_eval(text) for name, text in re.findall(r"(target_\w+)=(\[.*?\])", str(stopped.value))}
    train(**advice)
    adapter = Folder(tmp_path / "checkpoint-2")
    assert adapter.outcome(vllm="0.35") == ("servable",)
    assert {name.split(".")[6] for name in adapter.tensors} == {"q_proj", "k_proj", "v_proj", "o_proj", "experts"}


def test_a_base_that_was_never_saved_is_inconclusive(base, tmp_path):
    model = tiny.load(base)
    model.config.name_or_path = model.name_or_path = ""
    tiny.trainer(get_peft_model(model, tiny.lora_config()), tmp_path, [ServableLoRA()]).train()
    assert saved.manifest(tmp_path / "checkpoint-4")["verdict"] == "inconclusive"
    assert Folder(tmp_path / "checkpoint-4").outcome(base=base) == ("servable",)


def test_what_only_sglang_cannot_serve_stops_only_a_run_that_is_for_it(tmp_path):
    def train(**engines):
        model = tiny.lora_model(tiny.save_base(tmp_path / "base", "gemma"), target_modules=["embed_tokens"])
        tiny.trainer(model, tmp_path / "out", [ServableLoRA(**engines)], max_steps=1).train()

    with pytest.raises(PreflightError, match="SGLang"):
        train(vllm="0.35", sglang="1.0.1")
    assert not (tmp_path / "out/checkpoint-1").exists()
    train(vllm="0.35")
    assert saved.manifest(tmp_path / "out/checkpoint-1")["verdict"] == "servable"
