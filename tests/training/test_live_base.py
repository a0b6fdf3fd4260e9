"""The base model in memory, against its files. `sharding/test_modes.py` covers sharded models."""

import json
import shutil

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from servable_lora import PreflightError, ServableLoRA, fix
from tests.support import saved, tiny, zoo
from tests.support.adapters import Folder, as_if_trained, train_adapter
from tests.support.repairs import refusal
from tests.support.tiny import YARN


def train(network, output, lora=None, **options):
    model = get_peft_model(network, tiny.lora_config(**lora or {}))
    tiny.trainer(model, output, [ServableLoRA(**options)], max_steps=2).train()
    return Folder(output / "checkpoint-2")


def sibling(base, folder, part="", size=0.01):
    """The same shapes, with slightly other weights, as after instruction tuning."""
    weights = load_file(shutil.copytree(base, folder, dirs_exist_ok=True) / "model.safetensors")
    torch.manual_seed(2)
    changed = {
        k: w * (1 + size * torch.randn(w.shape)).to(w.dtype) if part in k else w.clone() for k, w in weights.items()
    }
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    return train(tiny.load(base), tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("name", zoo.SAMPLE.cases(zoo.NAMES))
def test_every_architecture_is_recognised_as_itself(name, tmp_path):
    base = zoo.save(name, tmp_path / "base")
    folder = train(zoo.load(base), tmp_path, {"target_modules": r".*layers.*\.(q_proj|qkv_proj)"}, preflight="off")
    manifest = saved.manifest(folder.path)
    assert manifest["base_weights"]["differing"] == 0
    assert manifest["training"]["config_overrides"] == {}
    layers = [layer for layer in manifest["base"]["modules"] if "lm_head" not in layer]
    assert [layer for layer in layers if f"{layer}.weight" not in manifest["fingerprint"]] == []
    assert any("experts" in key for key in manifest["fingerprint"]) == (name in zoo.MIXTURES)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("loaded", [torch.float32, torch.bfloat16], ids=str)
def test_another_dtype_is_the_same_model(base, tmp_path, stored, loaded):
    network = tiny.load(base)
    for parameter in network.parameters():
        parameter.data *= 1 + 1e-3 * torch.randn_like(parameter)
    network.save_pretrained(tmp_path / "float32")
    network.to(stored).save_pretrained(tmp_path / "base")
    folder = train(tiny.load(tmp_path / "base", loaded), tmp_path)
    assert folder.outcome() == folder.outcome(base=tmp_path / "float32") == ("servable",)
    assert "base weights" in folder.report().checks.compared


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_is_the_same_model_and_still_shows_another(tmp_path, bits):
    base = tiny.save_base(tmp_path / "base", intermediate_size=256)
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    model = get_peft_model(tiny.load(base, quantization_config=config), tiny.lora_config())
    tiny.trainer(as_if_trained(model), tmp_path, [ServableLoRA()]).save_model()
    assert "model.layers.1.mlp.up_proj.weight" in saved.manifest(tmp_path)["fingerprint"]
    assert Folder(tmp_path).outcome() == ("servable", "quantized-training")
    shutil.copyfile(sibling(base, tmp_path / "other", "proj", 0.2) / "model.safetensors", base / "model.safetensors")
    with pytest.raises(PreflightError, match="other-base-weights"):
        tiny.trainer(model, tmp_path, [ServableLoRA()]).train()


@pytest.mark.parametrize("part", ["", "layers.1.mlp.down_proj", "norm"])
def test_a_sibling_of_the_same_shapes(base, trained, tmp_path, part):
    other = sibling(base, tmp_path / "instruct", part)
    assert trained.outcome(base=other) == ("unservable", "other-base-weights")
    for merge in (False, True):
        assert "trained on" in refusal(trained.path, tmp_path / "out", base=other, merge=merge)


def test_a_base_that_has_lost_a_tensor(base, trained, tmp_path):
    file = shutil.copytree(base, tmp_path / "base") / "model.safetensors"
    save_file({name: w.clone() for name, w in load_file(file).items() if name != "model.norm.weight"}, file)
    assert trained.outcome(base=file.parent) == ("unservable", "other-base-weights")


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ('"W": ', '"WW": ', ("unservable", "missing-prompt-flag")),
        ('"normalizer": null', '"normalizer": {"type": "Lowercase"}', ("inconclusive", "unchecked-prompt")),
        ("\n", " ", ("servable",)),
    ],
)
def test_a_base_with_another_tokenizer(base, tmp_path, old, new, outcome):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = as_if_trained(tiny.lora_model(base))
    tiny.trainer(model, tmp_path / "run", [ServableLoRA()], tokenizer).save_model()
    file = shutil.copytree(base, tmp_path / "base") / "tokenizer.json"
    file.write_text(file.read_text().replace(old, new))
    assert Folder(tmp_path / "run").outcome(base=file.parent) == outcome


def test_a_base_that_was_overwritten_and_one_that_is_gone(base, tmp_path):
    own = shutil.copytree(base, tmp_path / "base")
    folder = train(tiny.load(own), tmp_path)
    sibling(base, own)
    assert folder.outcome() == ("unservable", "other-base-weights")
    shutil.rmtree(own)
    report = folder.report()
    assert report.verdict == "servable"
    assert report.findings == ()
    assert "base weights" in report.checks.not_compared


def test_without_a_fingerprint_the_weights_are_listed_as_not_compared(adapter):
    report = adapter.report()
    assert report.verdict == "servable"
    assert report.findings == ()
    assert report.checks.compared == ("tensors", "base layers")
    assert report.checks.not_compared == (
        "file hashes",
        "base weights",
        "base config",
        "prompt",
        "training rows",
        "forward pass",
        "served output",
    )


@pytest.mark.parametrize(
    ("fields", "last"),
    [
        ({"rms_norm_eps": 0.1}, "other-base-config"),
        ({"rope_parameters": YARN}, "other-base-config"),
        ({"tie_word_embeddings": True}, "other-base-config"),
        ({"sliding_window": 4}, "unchecked-base-config"),
        ({"architectures": ["GraniteForCausalLM"]}, "unchecked-base-config"),
        ({"use_cache": False, "attention_dropout": 0.1, "max_position_embeddings": 512}, "servable"),
    ],
)
def test_a_base_with_another_config(base, trained, tmp_path, fields, last):
    config = shutil.copytree(base, tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    assert trained.outcome(base=config.parent)[-1] == last


def test_a_rope_override_is_reproduced_by_the_printed_flag_and_by_a_merge(base, tmp_path):
    network = tiny.load(base, rope_parameters=dict(YARN))
    folder = train(network, tmp_path)
    report = folder.report()
    assert folder.outcome() == ("servable", "config-override")
    assert json.loads(report.serve.argv[report.serve.argv.index("--hf-overrides") + 1]) == {"rope_parameters": YARN}
    assert folder.outcome(vllm_args="--enable-lora") == ("unservable", "missing-override")
    assert fix(folder.path, out=tmp_path / "merged", merge=True, dtype="float32").verdict == "servable"
    want = tiny.log_probabilities(network)
    torch.testing.assert_close(tiny.log_probabilities(tiny.load(tmp_path / "merged")), want, atol=1e-4, rtol=0)


def test_two_adapters_that_were_active_together(base, tmp_path):
    model = tiny.lora_model(base)
    model.add_adapter("other", tiny.lora_config())
    model.base_model.set_adapter(["default", "other"])
    tiny.trainer(as_if_trained(model), tmp_path, [ServableLoRA()]).save_model()
    assert saved.manifest(tmp_path)["findings"][0]["rule"] == "other-active-adapter"


@pytest.mark.parametrize(("second", "rules"), [("0.self_attn.q_proj", ["changed-scale"]), ("k_proj", [])])
def test_patterns_that_an_older_peft_sorts_as_it_saves(base, tmp_path, monkeypatch, second, rules):
    monkeypatch.setattr("peft.config.CONFIG_KEYS_WITH_PRESERVED_ORDER", ())
    train_adapter(base, tmp_path, alpha_pattern={"q_proj": 40, second: 3})
    assert [finding["rule"] for finding in saved.manifest(tmp_path)["findings"]] == rules


@pytest.mark.parametrize("change", ["layer", "config", "both"])
def test_a_scale_that_only_the_live_layers_or_only_the_config_has(base, tmp_path, change):
    model = as_if_trained(tiny.lora_model(base))
    for layer in (each for each in model.modules() if hasattr(each, "set_scale") and change != "config"):
        layer.set_scale("default", 1.5)
    model.peft_config["default"].lora_alpha *= 1 if change == "layer" else 1.5
    tiny.trainer(model, tmp_path / "out", [ServableLoRA()]).save_model()
    reloaded = tiny.log_probabilities(PeftModel.from_pretrained(tiny.load(base), tmp_path / "out"))
    assert torch.allclose(reloaded, tiny.log_probabilities(model), atol=1e-4) == (change == "both")
    assert Folder(tmp_path / "out").outcome() == (
        ("servable",) if change == "both" else ("unservable", "changed-scale")
    )
    if change != "both":
        assert "do not hold the model" in refusal(tmp_path / "out", tmp_path / "merged", merge=True)
