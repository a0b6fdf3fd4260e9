"""`on_failure`, `export_dir`, the summary and the trainer's logs."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from servable_lora import NotServableError, ServableLoRA, verify
from tests.support import faults, saved, tiny
from tests.support.adapters import Folder


def diverging(base, output, settings=None, **options):
    callbacks = [faults.Diverges(4), ServableLoRA(**options)]
    return tiny.trainer(tiny.lora_model(base), output, callbacks, **{"max_steps": 6} | (settings or {}))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_by_default_training_goes_on_and_the_summary_names_the_newest_good_checkpoint(base, tmp_path, caplog):
    trainer = diverging(base, tmp_path)
    trainer.train()
    assert [saved.manifest(tmp_path / f"checkpoint-{step}")["verdict"][0] for step in (2, 4, 6)] == ["s", "u", "u"]
    good = tmp_path / "checkpoint-2"
    assert (
        caplog.records[-1].getMessage()
        == f"Servable: 1 of 3 checkpoints. The newest is {good}. Serve it with: servable-lora serve {good}"
    )


@pytest.mark.parametrize("export", [False, True])
def test_the_summary_never_names_what_rotation_has_deleted(base, tmp_path, caplog, export):
    diverging(base, tmp_path / "out", {"save_total_limit": 1}, export_dir=tmp_path if export else None).train()
    ending = (
        f"servable-lora serve {tmp_path}/step-2" if export else "Checkpoint rotation has deleted the servable ones."
    )
    assert caplog.records[-1].getMessage().endswith(ending)


@pytest.mark.parametrize("on_failure", ["stop", "raise"])
def test_the_bad_checkpoint_completes_and_the_good_one_survives(base, tmp_path, on_failure):
    trainer = diverging(base, tmp_path, {"save_total_limit": 1}, on_failure=on_failure)
    if on_failure == "raise":
        with pytest.raises(NotServableError, match=r"(?s)checkpoint-4 is not servable.*non-finite"):
            trainer.train()
    else:
        trainer.train()
    assert trainer.state.global_step == 4
    assert trainer.args.save_total_limit == 1
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-4"]

    resumed = tiny.trainer(tiny.lora_model(base), tmp_path, max_steps=6)
    resumed.train(resume_from_checkpoint=True)
    assert [entry["step"] for entry in resumed.state.log_history if "loss" in entry] == [1, 2, 3, 4, 5, 6]


def test_a_zero_update_is_a_failure_only_after_the_warm_up(base, tmp_path):
    settings = {"save_steps": 1, "warmup_steps": 2, "learning_rate": 0.0}
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA(on_failure="stop")], **settings)
    trainer.train()
    assert trainer.state.global_step == 3
    assert Folder(tmp_path / "checkpoint-1").outcome() == ("unservable", "zero-update")


def test_an_inconclusive_verdict_stops_nothing_and_is_exported_without_becoming_latest(base, tmp_path):
    callback = ServableLoRA(vllm="0.8.5", on_failure="raise", export_dir=tmp_path / "export")
    tiny.trainer(tiny.lora_model(base), tmp_path, [callback]).train()
    assert saved.manifest(tmp_path / "checkpoint-4")["verdict"] == "inconclusive"
    assert names(tmp_path / "export") == ["step-2", "step-4"]


def test_exports_outlive_rotation_and_leave_bad_checkpoints_out(base, tmp_path):
    diverging(base, tmp_path / "out", {"save_total_limit": 1, "save_steps": 1}, export_dir=tmp_path / "export").train()
    assert names(tmp_path / "export") == ["latest", "step-1", "step-2", "step-3"]
    assert names(tmp_path / "export/latest") == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "servable_manifest.json",
    ]
    moved = (tmp_path / "export").rename(tmp_path / "moved")
    assert [(report.step, report.verdict) for report in verify(moved).adapters] == [(n, "servable") for n in (1, 2, 3)]
    assert (moved / "latest").resolve() == moved / "step-3"


def test_an_export_is_never_overwritten(base, tmp_path):
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path / "out", [ServableLoRA(export_dir=tmp_path / "export")])
    trainer.train()
    first = saved.as_saved(trainer.model.named_parameters())
    trainer.save_model()  # the same weights as checkpoint-4
    with torch.no_grad():
        next(parameter for parameter in trainer.model.parameters() if parameter.requires_grad).mul_(2)
    trainer.save_model()
    assert names(tmp_path / "export") == ["latest", "step-2", "step-4", "step-4.2"]
    saved.assert_servable(tmp_path / "export/step-4", first)
    saved.assert_servable(tmp_path / "export/latest", saved.as_saved(trainer.model.named_parameters()))


def test_the_verdict_reaches_tensorboard(base, tmp_path):
    diverging(base, tmp_path, {"report_to": "tensorboard"}).train()
    events = EventAccumulator(str(next(tmp_path.glob("runs/*")))).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/servable")] == [(2, 1), (4, 0), (6, 0)]
