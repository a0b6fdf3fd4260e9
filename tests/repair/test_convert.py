"""Each repair keeps the trained model, and leaves nothing for a second `fix` to do."""

import codecs
import random

import pytest
import torch
import torch.distributed.checkpoint
from peft import PeftModel

from tests.differential import samples
from tests.support import tiny, vllm, zoo
from tests.support.adapters import Q_A, Q_B, WEIGHTS, Folder, as_if_trained, nudged, save_adapter
from tests.support.repairs import dense_updates, fixed, refusal, save_fsdp_shards


def with_mark(adapter):
    path = adapter.path / "adapter_config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


def lopsided(adapter):
    adapter.put({Q_A: adapter.tensors[Q_A] / 2**22, Q_B: adapter.tensors[Q_B] * 2**22})


def with_whole_head(adapter):
    head = tiny.load(adapter.config["base_model_name_or_path"]).lm_head.weight.data
    adapter.put({"base_model.model.lm_head.weight": head})


def with_frozen_original(adapter):
    head = adapter.tensors["base_model.model.lm_head.weight"]
    adapter.put({"base_model.model.lm_head.original_module.weight": head})


def only_in_shards(adapter):
    save_fsdp_shards(adapter)
    adapter.put({Q_B: torch.empty(0)})


def renamed(old, new):
    return lambda adapter: adapter.rename(old, new)


PATTERNS = {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"up_proj": 40}}
CASES = {  # LoRA's settings, the damage, the target, and the repair
    "ddp": ({}, renamed("base_model.", "module.base_model."), "0.32", "clean-names"),
    "fsdp": ({}, renamed(".self_attn.", "._fsdp_wrapped_module.self_attn."), "0.32", "clean-names"),
    "compiled": ({}, renamed("model.layers.", "_orig_mod.model.layers."), "0.32", "clean-names"),
    "checkpointed": ({}, renamed(".mlp.", "._checkpoint_wrapped_module.mlp."), "0.32", "clean-names"),
    "no prefix": ({}, renamed("base_model.model.", ""), "0.32", "clean-names"),
    "doubled prefix": ({}, renamed("base_model.model.", "base_model.model." * 2), "0.32", "clean-names"),
    "adapter's name": ({}, renamed(".weight", ".lora.weight"), "0.32", "clean-names"),
    "multimodal names": ({}, renamed("model.layers.", "model.language_model.layers."), "0.32", "move-modules"),
    "bare decoder": (PATTERNS, renamed("model.model.layers.", "model.layers."), "0.32", "move-modules"),
    "pickled": ({}, Folder.pickle, "0.32", "weights-file"),
    "a model's file name": (
        {},
        lambda a: (a.path / WEIGHTS).rename(a.path / "model.safetensors"),
        "0.32",
        "weights-file",
    ),
    "byte-order mark": ({}, with_mark, "0.32", "byte-order-mark"),
    "stale base": ({}, lambda a: a.configure(base_model_name_or_path="/elsewhere"), "0.32", "base-name"),
    "patterns": (PATTERNS | {"use_rslora": True}, None, "0.31", "fold-scales"),
    "pissa": ({"init_lora_weights": "pissa"}, None, "0.32", "plain-init"),
    "pissa, rslora, patterns": (
        PATTERNS | {"init_lora_weights": "pissa", "use_rslora": True},
        None,
        "0.32",
        "plain-init",
    ),
    "olora": ({"init_lora_weights": "olora"}, None, "0.32", "plain-init"),
    "untrained saved head": ({"modules_to_save": ["lm_head"]}, None, "0.32", "drop-copies"),
    "whole head": ({}, with_whole_head, "0.32", "drop-copies"),
    "frozen original": ({"modules_to_save": ["lm_head"]}, with_frozen_original, "0.32", "drop-unused"),
    "idle setting": ({}, lambda a: a.configure(bias="lora_only"), "0.32", "drop-settings"),
    "shards": ({}, only_in_shards, "0.32", "rebuild"),
    "overflow": ({}, lopsided, "0.32", "rebalance"),
}


@pytest.fixture(scope="module", params=CASES)
def repaired(request, base, tmp_path_factory):
    lora, damage, version, repair = CASES[request.param]
    folder = tmp_path_factory.mktemp("repair")
    model = nudged(tiny.lora_model(base, **lora))
    model.save_pretrained(folder / "broken")
    if damage:
        damage(Folder(folder / "broken"))
    result, repairs = fixed(folder / "broken", folder / "fixed", base=base, vllm=version)
    assert repair in repairs
    return result, tiny.log_probabilities(model)


def test_peft_gives_the_trained_model_and_a_second_fix_changes_nothing(repaired, base, tmp_path):
    result, trained = repaired
    assert torch.allclose(
        tiny.log_probabilities(PeftModel.from_pretrained(tiny.load(base), result.path)), trained, atol=1e-3
    )
    again, repairs = fixed(result.path, tmp_path / "again")
    assert repairs == []
    assert again.config == result.config
    assert (again.path / WEIGHTS).read_bytes() == (result.path / WEIGHTS).read_bytes()


@pytest.mark.slow
def test_vllm_gives_the_trained_model(repaired, engine):
    result, trained = repaired
    assert engine.error(engine.load(result.path), trained) < 1e-3
    assert result.outcome(vllm=vllm.VERSION, vllm_args="--enable-lora --dtype half") == ("servable",)


@pytest.mark.parametrize("seed", range(12))
def test_any_ranks_scales_and_types_keep_their_update(base, tmp_path, seed):
    draw = random.Random(seed)
    names = ["q_proj", "v_proj", "1.mlp.up_proj", r"layers\.0\..*_proj"]
    adapter = save_adapter(
        base,
        tmp_path / "adapter",
        r=draw.randint(1, 20),
        use_rslora=draw.random() < 0.5,
        rank_pattern={name: draw.randint(1, 20) for name in draw.sample(names, 2)},
        alpha_pattern={name: draw.uniform(0.5, 90) for name in draw.sample(names, 2)},
    )
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
    before = dense_updates(adapter.store({name: tensor.to(dtype) for name, tensor in adapter.tensors.items()}))
    result, _ = fixed(adapter.rename(".mlp.", "._orig_mod.mlp.").path, tmp_path / "fixed", vllm="0.30")
    torch.testing.assert_close(dense_updates(result), before, rtol=1e-5, atol=1e-6)
    assert fixed(result.path, tmp_path / "again")[1] == []


def test_a_randomised_start_needs_the_true_initial_adapter(base, tmp_path):
    model = tiny.lora_model(base, init_lora_weights="pissa_niter_2")
    model.save_pretrained(tmp_path / "initial")
    nudged(model).save_pretrained(trained := tmp_path / "trained")
    assert "--initial-adapter" in refusal(trained, tmp_path / "out")
    assert "is not the pissa_niter_2 initialization" in refusal(trained, tmp_path / "out", initial_adapter=trained)
    result, _ = fixed(trained, tmp_path / "out", initial_adapter=tmp_path / "initial")
    served = PeftModel.from_pretrained(tiny.load(base), result.path)
    assert torch.allclose(tiny.log_probabilities(served), tiny.log_probabilities(model), atol=1e-3)


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_a_start_is_not_recomputed_from_an_unrelated_base(base, tmp_path, init):
    nudged(tiny.lora_model(base, init_lora_weights=init)).save_pretrained(tmp_path / "trained")
    other = tiny.save_base(tmp_path / "other", vocab_size=260)  # which shifts every later random draw
    assert f"unrelated to the {init} initialization" in refusal(tmp_path / "trained", tmp_path / "out", base=other)


def test_a_trained_head_is_not_dropped(base, tmp_path):
    model = as_if_trained(tiny.lora_model(base, modules_to_save=["lm_head"]))
    model.lm_head.modules_to_save["default"].weight.data[0, 0] += 1e-4
    model.save_pretrained(tmp_path / "adapter")
    assert "--merge" in refusal(tmp_path / "adapter", tmp_path / "out")
    Folder(tmp_path / "adapter").put({"base_model.model.lm_head.weight": None})  # nor is one that was lost
    assert "modules_to_save" in refusal(tmp_path / "adapter", tmp_path / "out")


@pytest.mark.parametrize(("kind", "repair"), [("text names", "move-modules"), ("idle tower", "drop-zero")])
def test_on_a_multimodal_base(tmp_path, kind, repair):
    base = zoo.save("gemma3", tmp_path / "base")
    (sample,) = samples.make(base, tmp_path, {kind: samples.MULTIMODAL[kind]})
    result, repairs = fixed(sample.adapter.path, tmp_path / "out", vllm="0.32")
    assert repair in repairs
    assert all(".language_model." in name for name in result.tensors)
    served = PeftModel.from_pretrained(zoo.load(base), result.path)
    assert torch.allclose(tiny.log_probabilities(served), sample.log_probabilities, atol=1e-4)
