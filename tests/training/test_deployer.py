"""`deploy_to`, on a real engine."""

import logging
import threading
from pathlib import Path

import pytest
import torch
import transformers

from examples.cpu_vllm import free_port
from servable_lora import Deployment, ServableLoRA, UsageError, audit
from servable_lora.training.integrations.llamafactory import callback_from
from tests.support import tiny
from tests.support.adapters import Q_B, Folder

pytestmark = pytest.mark.usefixtures("empty_engine")


@pytest.mark.parametrize("saves", ["steps", "no"])
def test_the_final_adapter_is_deployed_once_and_training_is_the_same(base, engine, relay, tmp_path, saves):
    plain = tiny.trainer(tiny.lora_model(base), tmp_path / "plain", save_strategy="no")
    plain.train()
    callback = callback_from({"deploy_to": {"to": [relay.url]}} if saves == "no" else {"deploy_to": relay.url})
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path / "pirate", [callback], save_strategy=saves)
    trainer.train()
    assert ("pirate" in engine.adapters()) == (saves == "steps")
    trainer.save_model()
    assert tiny.losses(trainer) == tiny.losses(plain)
    assert engine.error("pirate", tiny.log_probabilities(trainer.model)) < 1e-3
    assert sum(body.get("lora_name") == "pirate" for _, body in relay.seen) == 1
    assert [str(path) for path in (tmp_path / "_deployed").iterdir()] == [engine.adapters()["pirate"]]


def test_each_new_best_is_deployed_in_the_background_and_outlives_rotation(base, engine, relay, tmp_path, caplog):
    scores = iter([3, 1, 5, 4])
    weights = {}
    last_step = threading.Event()

    class Watches(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, model, **kwargs):
            metrics["eval_score"] = next(scores)
            weights[state.global_step] = model.state_dict()[Q_B.replace(".weight", ".default.weight")].clone()
            if state.global_step == 4:
                last_step.set()

    waited = []
    relay.alter = lambda route, body: "lora_path" in body and waited.append(last_step.wait(60))
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
    callbacks = [Watches(), ServableLoRA(deploy_to=Deployment(relay.url, name="best"))]
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path / "run", callbacks, metric_for_best_model="score", **options)
    with caplog.at_level(logging.INFO):
        trainer.train()
        trainer.save_model()
    assert set(waited) == {True}
    deployed = [message.split()[1] for message in caplog.messages if message.startswith("Deployed")]
    assert deployed == [str(tmp_path / f"run/checkpoint-{step}") for step in (1, 3)]
    assert not (tmp_path / "run/checkpoint-1").exists()
    assert torch.equal(Folder(Path(engine.adapters()["best"])).tensors[Q_B], weights[3])
    assert [(row.verdict, row.evidence) for row in audit(engine.url).adapters] == [("servable", "parity")] * 3


def test_a_dead_server_costs_the_run_nothing(base, tmp_path, caplog):
    callback = ServableLoRA(deploy_to=f"http://127.0.0.1:{free_port()}")
    tiny.trainer(tiny.lora_model(base), tmp_path / "run", [callback]).train()
    assert "Nothing can be deployed" in caplog.text
    assert f"Try again with: servable-lora deploy run={tmp_path}/run/checkpoint-4" in caplog.text
    assert Folder(tmp_path / "run/checkpoint-4").outcome() == ("servable",)


@pytest.mark.parametrize(
    "entry", ["localhost", 8000, [], {"name": "x"}, {"to": "http://a", "at": "often"}, {"url": "x"}]
)
def test_a_wrong_entry_is_refused_at_once(entry):
    with pytest.raises(UsageError):
        callback_from({"deploy_to": entry})
