import pytest
import torch
import transformers
from peft import get_peft_model

from tests.support import tiny
from tests.support.adapters import Q_A, Folder, as_if_trained, save_adapter


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.", "module.base_model."),
        ("model.layers.", "model._orig_mod.layers."),
        ("layers.1.", "layers.1._checkpoint_wrapped_module."),
        ("model.layers.", "model.language_model.layers."),
        ("layers.1.", "layers.2."),
        ("q_proj", "query"),
    ],
)
def test_unmatched_module(adapter, old, new):
    assert adapter.rename(old, new).outcome() == ("unservable", "unmatched-module")
    assert set(adapter.report().findings[0].tensors) == {name for name in adapter.tensors if new in name}
    assert ("rejects" in adapter.report().findings[0].message) == (new == "query")


@pytest.mark.parametrize("prefix", ["", "base_model.model.base_model.model."])
def test_prefixes_that_vllm_accepts(adapter, prefix):
    assert adapter.rename("base_model.model.", prefix).outcome() == ("servable",)


def test_names_are_mapped_as_the_version_maps_them(adapter):
    adapter.rename("model.model.layers", "model.layers")
    assert adapter.outcome(vllm="0.34") == ("unservable", "unmatched-module")
    assert adapter.outcome(vllm="0.35") == ("servable",)


def test_duplicate_module(adapter):
    adapter.put({name.removeprefix("base_model.model."): tensor for name, tensor in adapter.tensors.items()})
    assert adapter.outcome() == ("unservable", "duplicate-module")


@pytest.mark.parametrize("width", [48, 96])
def test_shape_mismatch(adapter, width):
    assert adapter.put({Q_A: torch.ones(7, width)}).outcome() == ("unservable", "shape-mismatch")
    assert ("smaller" if width < 64 else "larger") in adapter.report().findings[0].message


def test_a_layer_that_one_version_ignores(tmp_path):
    adapter = save_adapter(tiny.save_base(tmp_path / "base", "phi3"), tmp_path / "adapter")
    assert adapter.outcome(vllm="0.32") == ("servable",)
    assert adapter.outcome(vllm="0.35") == ("unservable", "ignored-module")


def test_a_layer_that_one_version_rejects(tmp_path):
    adapter = save_adapter(tiny.save_base(tmp_path / "base", "qwen2"), tmp_path / "adapter", target_modules=["lm_head"])
    assert adapter.outcome(vllm="0.32") == ("unservable", "rejected-module")
    assert adapter.outcome(vllm="0.35") == ("servable",)


@pytest.fixture
def multimodal(tmp_path):
    text = tiny.SIZES | {"vocab_size": tiny.VOCAB_SIZE, "num_key_value_heads": 1, "head_dim": 32}
    config = transformers.Gemma3Config(text_config=text, vision_config=tiny.SIZES | {"image_size": 32})
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    model = get_peft_model(tiny.load(tmp_path / "base"), tiny.lora_config(target_modules=["q_proj"]))
    as_if_trained(model).save_pretrained(tmp_path / "adapter")
    return Folder(tmp_path / "adapter")


def test_text_names_on_a_multimodal_base_need_0_33(multimodal):
    multimodal.put({name: None for name in multimodal.tensors if "vision_tower" in name}).rename("language_model.", "")
    assert multimodal.outcome(vllm="0.32") == ("unservable", "unmatched-module")
    assert multimodal.outcome(vllm="0.33") == ("servable",)
