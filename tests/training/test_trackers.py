"""The run's summary in the real Weights & Biases, offline, and in the real MLflow, in files."""

import shlex
import threading

import mlflow
import pytest
import wandb
from transformers.integrations import MLflowCallback

from servable_lora import ServableLoRA, verify
from servable_lora.training import trackers
from tests.support import faults, tiny


@pytest.fixture
def mlflow_tags(tmp_path, monkeypatch):
    """Return a function that reads the tags of the only run."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())

    def read():
        (run,) = mlflow.MlflowClient().search_runs(["0"])
        return run.data.tags

    yield read
    mlflow.end_run()
    mlflow.set_tracking_uri(None)


def test_mlflow_gets_the_last_checkpoint_and_after_its_run_has_ended_the_final_adapter(base, tmp_path, mlflow_tags):
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path / "run", [ServableLoRA()], report_to="mlflow")
    trainer.train()
    assert mlflow_tags()["servable_lora/adapter"] == str(tmp_path / "run/checkpoint-4")

    trainer.save_model()
    tags = mlflow_tags()
    assert mlflow.active_run() is None
    assert tags["servable_lora/verdict"] == "servable"
    assert tuple(shlex.split(tags["servable_lora/command"])) == verify(tmp_path / "run").adapters[-1].serve.argv


def test_a_run_that_ends_badly_has_no_command(base, tmp_path, mlflow_tags):
    callbacks = [faults.Diverges(4), ServableLoRA(on_failure="stop"), MLflowCallback()]
    tiny.trainer(tiny.lora_model(base), tmp_path / "run", callbacks).train()
    assert mlflow_tags()["servable_lora/verdict"] == "unservable"
    assert mlflow_tags()["servable_lora/command"] == ""


def test_a_run_to_which_the_trainer_does_not_report_gets_nothing(base, tmp_path, mlflow_tags):
    with mlflow.start_run():
        tiny.trainer(tiny.lora_model(base), tmp_path / "run", [ServableLoRA()]).train()
    assert "servable_lora/verdict" not in mlflow_tags()


def test_a_tracker_that_hangs_does_not_hang_the_run(base, tmp_path, mlflow_tags, monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setattr(trackers, "ANSWER_SECONDS", 0.1)
    monkeypatch.setattr(trackers, "_set_tags", lambda *_: released.wait())
    tiny.trainer(tiny.lora_model(base), tmp_path / "run", [ServableLoRA()], report_to="mlflow").train()
    released.set()
    assert "Could not write the verdict to MLflow" in caplog.text


def test_weights_and_biases(base, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path / "run", [ServableLoRA()], report_to="wandb")
    try:
        trainer.train()
        trainer.save_model()
        summary = dict(wandb.run.summary)
        wandb.finish()
        trainer.save_model()
    finally:
        wandb.teardown()
    assert summary["servable_lora/verdict"] == "servable"
    assert summary["servable_lora/command"].endswith(f"run={tmp_path / 'run'}")
    (log,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert summary["servable_lora/command"].encode() in log.read_bytes()
    assert "Could not" not in caplog.text
