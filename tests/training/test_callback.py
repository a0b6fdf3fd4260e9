"""A real trainer in one process."""

import copy
import gc
import logging
import os
import pickle
import time
import weakref

import pytest
import torch
import transformers
from trl import SFTConfig, SFTTrainer

from servable_lora import ServableLoRA, UsageError, verify
from tests.support import saved, tiny
from tests.support.adapters import WEIGHTS, Folder


def live(trainer, adapter="default"):
    return saved.as_saved(trainer.model.named_parameters(), adapter)


def trained(base, output, **options):
    trainer = tiny.trainer(tiny.lora_model(base, **options), output, [ServableLoRA()])
    trainer.train()
    return trainer


@pytest.mark.parametrize("attach", ["callbacks", "add_callback"])
def test_every_save_is_verified_with_one_line(base, tmp_path, caplog, attach):
    trainer = SFTTrainer(
        model=str(base),
        args=SFTConfig(**tiny.settings(tmp_path, use_cpu=True, bf16=False)),
        train_dataset=tiny.token_rows(),
        peft_config=tiny.lora_config(),
        callbacks=[ServableLoRA()] if attach == "callbacks" else None,
    )
    if attach == "add_callback":
        trainer.add_callback(ServableLoRA)
    trainer.train()
    trainer.save_model()
    trainer.model.save_pretrained(tmp_path / "by-hand")

    folders = [tmp_path / name for name in ("checkpoint-2", "checkpoint-4", "", "by-hand")]
    for folder in folders[1:]:
        saved.assert_servable(folder, live(trainer))
    lines = [(r.levelno, r.getMessage()) for r in caplog.records if r.name == "servable_lora"]
    summary = (
        f"Servable: 2 of 2 checkpoints. The newest is {folders[1]}. Serve it with: servable-lora serve {folders[1]}"
    )
    assert lines.pop(2) == (logging.INFO, summary)
    for position, folder in ((3, folders[2]), (4, folders[3])):
        final = f"The final adapter is {folder}. Serve it with: servable-lora serve {folder}"
        assert lines.pop(position) == (logging.INFO, final)
    assert lines == [(logging.INFO, f"{folder} is servable on vLLM 0.36.0 (static check)") for folder in folders]


def test_training_and_its_files_are_the_same_with_and_without_the_callback(base, tmp_path):
    stock = tiny.trainer(tiny.lora_model(base), tmp_path / "stock")
    stock.train()
    random_state = torch.get_rng_state()
    ours = trained(base, tmp_path / "ours")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert tiny.losses(ours) == tiny.losses(stock)
    saved.assert_bit_equal(live(ours), live(stock))

    theirs, mine = (
        {path.name: path for path in (tmp_path / run / "checkpoint-4").iterdir()} for run in ("stock", "ours")
    )
    assert mine.keys() == theirs.keys() | {"servable_manifest.json"}
    for name in (WEIGHTS, "adapter_config.json"):
        assert mine[name].read_bytes() == theirs[name].read_bytes()


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_file_follows_the_umask(base, tmp_path, umask):
    earlier = os.umask(umask)
    try:
        trained(base, tmp_path, init_lora_weights="pissa")
    finally:
        os.umask(earlier)
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.rglob("adapter_*")}
    assert modes == dict.fromkeys([WEIGHTS, "adapter_config.json"], 0o666 & ~umask)
    assert (tmp_path / "checkpoint-4" / WEIGHTS).stat().st_mode & 0o777 == 0o666 & ~umask


def test_a_subclass_that_saves_nothing_gets_no_manifest_for_an_older_adapter(base, tmp_path):
    trainer = trained(base, tmp_path)
    trainer.save_model()
    time.sleep(0.05)
    trainer.state.global_step = 9
    trainer._save = lambda *args, **kwargs: None
    trainer.save_model()
    assert saved.manifest(tmp_path)["training"]["step"] == 4


def test_base_weights_that_were_changed_for_good_are_no_pass(base, tmp_path):
    class MergesAndRestarts(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            model.merge_adapter()
            model.save_pretrained(tmp_path / f"while-merged-{state.global_step}")
            for layer in model.modules():
                getattr(layer, "merged_adapters", []).clear()

    tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA(), MergesAndRestarts()]).train()
    assert Folder(tmp_path / "checkpoint-2").outcome() == Folder(tmp_path / "while-merged-2").outcome() == ("servable",)
    assert Folder(tmp_path / "checkpoint-4").outcome() == ("unservable", "other-forward-pass")


def test_a_small_change_of_a_float32_base_between_two_runs_is_no_pass(base, tmp_path):
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA()], max_steps=2)
    trainer.train()
    for name, weight in trainer.model.named_parameters():
        weight.data *= 1.002 if "base_layer" in name else 1
    trainer.train()
    assert Folder(tmp_path / "checkpoint-2").outcome() == ("inconclusive", "changed-base")


def test_an_older_file_that_was_set_aside_is_never_replaced(base, tmp_path):
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA()], max_steps=1)
    trainer.train()
    trainer.save_model()
    weights = (tmp_path / "adapter_model.safetensors").read_bytes()
    (tmp_path / "adapter_model.safetensors.old").write_bytes(b"a backup")
    trainer.model.save_pretrained(tmp_path, safe_serialization=False)
    assert [path.read_bytes() for path in sorted(tmp_path.glob("*.safetensors*"))] == [b"a backup", weights]


def test_control_characters_from_files_do_not_reach_the_log(base, tmp_path, caplog):
    model = tiny.lora_model(base)
    model.config.name_or_path = "a\x1b[2J\n  forged: line"
    tiny.trainer(model, tmp_path / "b\x07", [ServableLoRA()], max_steps=2).train()
    lines = [line for record in caplog.records for line in record.getMessage().split("\n")]
    assert any(r"a\x1b[2J\n  forged" in line for line in lines)
    assert all(line.isprintable() for line in lines)


def test_a_run_resumes_to_the_same_weights(base, tmp_path):
    whole = trained(base, tmp_path / "whole")
    resumed = tiny.trainer(tiny.lora_model(base), tmp_path / "resumed", [ServableLoRA()])
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))
    assert list(resumed.model.peft_config) == ["default"]
    saved.assert_servable(tmp_path / "resumed/checkpoint-4", live(whole))


def test_a_checkpoint_has_its_manifest_before_rotation(base, tmp_path, monkeypatch):
    rotate = transformers.trainer.rotate_checkpoints
    seen = []

    def watched(**options):
        seen.append(sorted(path.parent.name for path in tmp_path.glob("*/servable_manifest.json")))
        rotate(**options)

    monkeypatch.setattr(transformers.trainer, "rotate_checkpoints", watched)
    tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA()], save_total_limit=1).train()
    assert seen == [["checkpoint-2"], ["checkpoint-2", "checkpoint-4"]]
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-4"]


def test_an_adapter_with_a_name_is_found_from_the_checkpoint(base, tmp_path):
    trainer = trained(base, tmp_path, adapter_name="lora")
    saved.assert_servable(tmp_path / "checkpoint-4/lora", live(trainer, "lora"))
    manifest = saved.manifest(tmp_path / "checkpoint-4")
    assert manifest["adapter_path"] == "lora"
    assert manifest["serve"]["argv"][-1] == "lora=lora"
    assert Folder(tmp_path / "checkpoint-4").report().path == str(tmp_path / "checkpoint-4/lora")


def test_an_adapter_added_through_transformers(base, tmp_path):
    model = tiny.load(base)
    model.add_adapter(tiny.lora_config())
    trainer = tiny.trainer(model, tmp_path, [ServableLoRA()])
    trainer.train()
    saved.assert_servable(tmp_path / "checkpoint-4", {f"base_model.model.{k}": v for k, v in live(trainer).items()})


def test_a_model_from_model_init(base, tmp_path):
    args = transformers.TrainingArguments(**tiny.settings(tmp_path, use_cpu=True))
    trainer = transformers.Trainer(
        model_init=lambda: tiny.lora_model(base), args=args, train_dataset=tiny.token_rows(), callbacks=[ServableLoRA()]
    )
    trainer.train()
    trainer.model.save_pretrained(tmp_path / "by-hand")
    saved.assert_servable(tmp_path / "by-hand", live(trainer))


def test_a_second_trainer_takes_the_model_over(base, tmp_path, caplog):
    second = tiny.trainer(trained(base, tmp_path / "first").model, tmp_path / "second", [ServableLoRA()], max_steps=1)
    second.train()
    caplog.clear()
    second.model.save_pretrained(tmp_path / "by-hand")
    assert caplog.text.count("is servable") == 1
    assert saved.manifest(tmp_path / "by-hand")["training"]["step"] == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_saves_its_own_weights(base, tmp_path, duplicate):
    twin = duplicate(trained(base, tmp_path).model)
    for parameter in twin.parameters():
        parameter.data.mul_(2)
    twin.save_pretrained(tmp_path / "twin")
    saved.assert_holds(tmp_path / "twin", saved.as_saved(twin.named_parameters()))


def test_the_model_does_not_keep_the_trainer_alive(base, tmp_path):
    trainer = trained(base, tmp_path)
    model = trainer.model
    want = live(trainer)
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None
    model.save_pretrained(tmp_path / "by-hand")
    saved.assert_servable(tmp_path / "by-hand", want)


def test_a_merged_model_is_saved_untouched(base, tmp_path):
    trainer = trained(base, tmp_path)
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model(str(tmp_path / "merged"))
    assert torch.equal(tiny.log_probabilities(tiny.load(tmp_path / "merged")), tiny.log_probabilities(trainer.model))
    assert not (tmp_path / "merged/servable_manifest.json").exists()


def test_a_save_with_no_tensors_does_not_replace_a_good_one(base, tmp_path, caplog):
    trainer = trained(base, tmp_path)
    want = live(trainer)
    trainer.save_model()
    trainer.model.merge_and_unload()  # in place, which leaves the trainer a PeftModel without LoRA layers
    trainer.save_model()
    assert "No weights were written" in caplog.records[-1].getMessage()
    saved.assert_servable(tmp_path, want)


def test_pissa_is_converted_once_whatever_its_config_says(base, tmp_path):
    model = tiny.lora_model(base, init_lora_weights="pissa")
    config = model.peft_config["default"]
    config.init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    config.init_lora_weights = "pissa"
    tiny.trainer(model, tmp_path, [ServableLoRA()]).train()
    model.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    config.init_lora_weights = True
    model.save_pretrained(tmp_path / "disguised")
    reports = verify([tmp_path / name for name in ("checkpoint-4", "disguised", "converted")]).adapters
    assert [(report.verdict, len(report.repairs)) for report in reports] == [("servable", n) for n in (1, 1, 0)]


def test_a_wrong_argument_fails_at_once():
    with pytest.raises(UsageError, match="preflight"):
        ServableLoRA(preflight=True)


def test_two_callbacks_must_agree(base, tmp_path):
    with pytest.raises(UsageError, match="Keep one"):
        tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA(export_dir=tmp_path), ServableLoRA()])
