"""The callback writes the servable form by itself, and leaves the trainer's files for resuming."""

from unittest import mock

import pytest
import torch
from peft import PeftModel, get_peft_model

from servable_lora import ServableLoRA, verify
from tests.support import saved, tiny, zoo
from tests.support.adapters import Folder, nudged, save_adapter
from tests.support.repairs import fixed


def assert_reproduces(folder, base, model):
    manifest = saved.manifest(folder)
    assert manifest["verdict"] == "servable"
    served = PeftModel.from_pretrained(zoo.load(base), folder / manifest["adapter_path"])
    assert torch.allclose(tiny.log_probabilities(served), tiny.log_probabilities(model), atol=1e-3)


@pytest.mark.parametrize("name", ["default", "mine"])
def test_pissa_is_converted_at_each_save_and_resumes(base, tmp_path, caplog, name):
    def train(**options):
        model = tiny.lora_model(base, adapter_name=name, init_lora_weights="pissa_niter_2")
        trainer = tiny.trainer(model, tmp_path, [ServableLoRA(export_dir=tmp_path / "served/copies")])
        trainer.train(**options)
        trainer.save_model()
        return model

    first = train()
    assert not [record for record in caplog.records if record.name == "servable_lora" and record.levelname != "INFO"]
    inner = "" if name == "default" else f"{name}/"
    assert saved.manifest(tmp_path / "checkpoint-4")["adapter_path"] == f"{inner}servable/{name}"
    assert Folder(tmp_path / "checkpoint-4" / inner).config["init_lora_weights"] == "pissa_niter_2"
    for folder in ("checkpoint-4", ".", "served/copies/latest"):
        assert_reproduces(tmp_path / folder, base, first)
    steps = (2, 4, 2, 4, 4)  # the exports, the checkpoints, and the final save
    assert [(each.step, each.verdict) for each in verify(tmp_path).adapters] == [(n, "servable") for n in steps]

    resumed = train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert list(resumed.peft_config) == [name]
    saved.assert_bit_equal(resumed.state_dict(), first.state_dict())
    assert_reproduces(tmp_path, base, resumed)


def test_an_adapter_that_was_already_trained_is_not_taken_for_the_initial_one(base, tmp_path):
    model = nudged(tiny.lora_model(base, init_lora_weights="pissa_niter_2"))
    tiny.trainer(model, tmp_path, [ServableLoRA()], max_steps=2).train()
    manifest = saved.manifest(tmp_path / "checkpoint-2")
    assert [finding["rule"] for finding in manifest["findings"]] == ["repair-refused", "needs-conversion"]


def test_peft_s_own_conversion_counts_only_against_the_true_start(base, tmp_path):
    model = tiny.lora_model(base, init_lora_weights="pissa")

    def snapshot(name):  # as LLaMA-Factory does
        with mock.patch.object(model.peft_config["default"], "init_lora_weights", True):
            model.save_pretrained(tmp_path / name)

    snapshot("true/pissa_init")
    tiny.trainer(model, tmp_path / "run", [ServableLoRA()], max_steps=2).train()
    snapshot("run/pissa_init")
    assert verify(tmp_path / "run").verdict == "servable"
    assert Folder(tmp_path / "run/pissa_init").outcome() == ("unservable", "needs-conversion")
    for start in ("true", "run"):
        conversion = {"path_initial_model_for_weight_conversion": str(tmp_path / start / "pissa_init")}
        model.save_pretrained(tmp_path / f"from-{start}", **conversion)
    assert_reproduces(tmp_path / "from-true", base, model)
    assert saved.manifest(tmp_path / "from-run")["verdict"] == verify(tmp_path / "from-run").verdict == "unservable"


def test_a_conversion_is_not_served_on_the_residual_base(base, tmp_path):
    model = tiny.lora_model(base, init_lora_weights="pissa")
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "start")
    model.unload().save_pretrained(tmp_path / "residual")
    model = PeftModel.from_pretrained(tiny.load(tmp_path / "residual"), tmp_path / "start", is_trainable=True)
    tiny.trainer(model, tmp_path / "run", [ServableLoRA()], max_steps=2).train()
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    assert saved.manifest(tmp_path / "plain")["verdict"] == verify(tmp_path / "plain").verdict == "inconclusive"
    assert verify(tmp_path / "plain", base=base).verdict == "servable"


def test_an_earlier_run_s_conversion_does_not_stand_for_a_later_adapter(base, tmp_path):
    trainer = tiny.trainer(tiny.lora_model(base, init_lora_weights="pissa"), tmp_path, [ServableLoRA()], max_steps=1)
    trainer.train()
    trainer.save_model()
    save_adapter(base, tmp_path, use_dora=True)
    assert verify(tmp_path).adapters[-1].path == str(tmp_path)
    assert verify(tmp_path).verdict == "unservable"


def test_pissa_that_has_not_moved_yet_is_warming_up(base, tmp_path):
    model = tiny.lora_model(base, init_lora_weights="pissa")
    callback = ServableLoRA(on_failure="raise")
    tiny.trainer(model, tmp_path, [callback], max_steps=2, save_steps=1, warmup_steps=1).train()
    assert [[each.rule for each in report.findings] for report in verify(tmp_path).adapters] == [["zero-update"], []]


def test_fix_finds_the_initial_adapter_that_the_callback_kept(base, tmp_path):
    model = tiny.lora_model(base, init_lora_weights="pissa_niter_2")
    tiny.trainer(model, tmp_path / "run", [ServableLoRA()], max_steps=2).train()
    (tmp_path / "run/checkpoint-2/servable/default").rename(tmp_path / "gone")
    (tmp_path / "run/checkpoint-2/servable_manifest.json").unlink()
    assert_reproduces(fixed(tmp_path / "run/checkpoint-2", tmp_path / "out")[0].path, base, model)


def test_a_model_that_was_compiled_before_it_got_its_adapter(base, tmp_path):
    network = tiny.load(base)
    network.model = torch.compile(network.model, backend="eager")
    model = get_peft_model(network, tiny.lora_config())
    with torch.compiler.set_stance("force_eager"):
        tiny.trainer(model, tmp_path, [ServableLoRA()], max_steps=2).train()
        assert_reproduces(tmp_path / "checkpoint-2", base, model)
    assert all("_orig_mod" in name for name in Folder(tmp_path / "checkpoint-2").tensors)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
def test_experts_get_the_layout_that_a_plain_server_takes(tmp_path, caplog, name):
    base = zoo.save(name, tmp_path / "base")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    callback = ServableLoRA(vllm_args="--enable-lora")
    tiny.trainer(tiny.lora_model(base, lora_dropout=0, **targets), tmp_path, [callback], max_steps=2).train()
    manifest = saved.manifest(tmp_path / "checkpoint-2")
    assert manifest["verdict"] == "servable"
    assert manifest["adapter_path"] == "servable/default"
    assert not [record for record in caplog.records if record.name == "servable_lora" and record.levelname != "INFO"]
