"""Which modules should have tensors, held against the modules that PEFT really adapts."""

import json

import pytest

from tests.support import saved, tiny
from tests.support.adapters import save_adapter, train_adapter
from tests.support.repairs import refusal

TARGETS = {
    "all linear": {},
    "names": {"target_modules": ["q_proj", "down_proj"]},
    "an expression": {"target_modules": r".*\.[12]\.self_attn\.(q|v)_proj"},
    "excluded names": {"target_modules": ["q_proj", "up_proj"], "exclude_modules": ["0.mlp.up_proj"]},
    "an excluding expression": {"target_modules": ["q_proj"], "exclude_modules": r".*\.0\..*"},
    "some layers": {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1, 2], "layers_pattern": "layers"},
    "a name that the model lacks": {"target_modules": ["q_proj", "c_attn"]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_base(tmp_path_factory.mktemp("base"), num_hidden_layers=3)


def without(adapter, part):
    return adapter.put({name: None for name in adapter.tensors if part in name})


@pytest.mark.parametrize("lora", TARGETS.values(), ids=TARGETS)
def test_a_whole_save_passes_and_one_that_lost_a_layer_does_not(base, tmp_path, lora):
    adapter = save_adapter(base, tmp_path, **lora)
    assert adapter.outcome() == ("servable",)
    assert without(adapter, "layers.2.").outcome() == ("unservable", "missing-module")
    assert "layers.2." in adapter.report().findings[0].message


@pytest.mark.parametrize("lost", ["down_proj", "lm_head", "embed_tokens"])
def test_a_kind_of_module_that_was_lost_everywhere(base, tmp_path, lost):
    adapter = save_adapter(base, tmp_path, target_modules=["q_proj", lost])
    assert without(adapter, lost).outcome() == ("unservable", "missing-module")


def test_a_manifest_that_does_not_count_the_live_modules_hides_no_loss(base, tmp_path):
    adapter, _ = train_adapter(base, tmp_path)
    adapter.configure(target_modules=[*adapter.config["target_modules"], "lm_head"])
    assert "missing-module" not in adapter.outcome()

    manifest = saved.manifest(tmp_path)
    del manifest["training"]["lora_modules"]
    (tmp_path / "servable_manifest.json").write_text(json.dumps(manifest))
    assert "missing-module" in adapter.outcome()


@pytest.mark.parametrize("merge", [False, True])
def test_no_repair_hides_the_loss(base, tmp_path, merge):
    adapter = save_adapter(base, tmp_path / "adapter")
    without(adapter, "layers.1.").rename("model.layers.", "model.language_model.layers.")
    assert "no tensors" in refusal(adapter.path, tmp_path / "out", merge=merge)
