"""Several adapters on one model, and a quantized base."""

import torch
import transformers
from peft import get_peft_model

from servable_lora import ServableLoRA, verify
from tests.support import saved, tiny, trainers
from tests.support.adapters import Folder, with_second_adapter


def test_each_trained_adapter_is_judged_and_exported(base, tmp_path):
    model = with_second_adapter(tiny.lora_model(base), r=32)
    tiny.trainer(model, tmp_path / "out", [ServableLoRA(export_dir=tmp_path / "export")]).train()
    for name, inner in [("default", "."), ("second", "second")]:
        want = saved.as_saved(model.named_parameters(), name)
        saved.assert_servable(tmp_path / "out/checkpoint-4" / inner, want)
        saved.assert_servable(tmp_path / "export" / inner / "latest", want)
    assert len(verify(tmp_path / "out/checkpoint-4").adapters) == 2


def test_dpo_s_frozen_reference_is_saved_but_not_judged(base, tmp_path):
    settings = tiny.settings(tmp_path, use_cpu=True, bf16=False)
    trainer = trainers.build("dpo", lambda: tiny.lora_model(base), base, settings, [ServableLoRA(on_failure="raise")])
    trainer.train()
    saved.assert_holds(tmp_path / "checkpoint-4/ref", saved.as_saved(trainer.model.named_parameters(), "ref"))
    assert Folder(tmp_path / "checkpoint-4/ref").outcome() == ("unservable", "zero-update")
    assert Folder(tmp_path / "checkpoint-4").report().verdict == "servable"


def four_bit(base):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return tiny.load(base, torch.float32, quantization_config=config, device_map="cpu")


def test_qlora_is_servable_with_a_warning(tmp_path):
    base = tiny.save_base(tmp_path / "base", intermediate_size=128)
    model = get_peft_model(four_bit(base), tiny.lora_config())
    tiny.trainer(model, tmp_path, [ServableLoRA()]).train()
    saved.assert_servable(tmp_path / "checkpoint-4", saved.as_saved(model.named_parameters()))
    assert Folder(tmp_path / "checkpoint-4").outcome() == ("servable", "quantized-training")
    assert saved.manifest(tmp_path / "checkpoint-4")["training"]["quantization"] == "bitsandbytes"


def test_a_base_that_is_stored_in_4_bits(tmp_path):
    base = tiny.save_base(tmp_path / "base", intermediate_size=128)
    four_bit(base).save_pretrained(tmp_path / "packed")
    model = get_peft_model(tiny.load(tmp_path / "packed", device_map="cpu"), tiny.lora_config())
    tiny.trainer(model, tmp_path, [ServableLoRA()]).train()
    recorded = saved.manifest(tmp_path / "checkpoint-4")["base"]
    assert recorded["quantization"] == "bitsandbytes"
    assert recorded["modules"]["model.layers.0.mlp.up_proj"] == [128, 64]
    assert Folder(tmp_path / "checkpoint-4").outcome() == ("inconclusive", "unknown-quantization")
    assert Folder(tmp_path / "checkpoint-4").outcome(base=base) == ("servable", "quantized-training")
