"""PEFT adds `pre_classifier` to the config of every SEQ_CLS adapter, and vLLM rejects that name."""

import json
import urllib.error
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from trl import RewardConfig, RewardTrainer

from servable_lora import PreflightError, ServableLoRA, fix, verify
from servable_lora.smoke.parity import PROBE_TEXT
from tests.support import pooling, saved, tiny, vllm
from tests.support.adapters import Folder
from tests.support.pooling import HEAD
from tests.support.reports import assert_switches_and_passes_an_audit


def reward_trainer(base, output, **settings):
    settings |= {"use_cpu": True, "bf16": False, "model_init_kwargs": {"dtype": "float32"}}
    return RewardTrainer(
        str(base),
        RewardConfig(**tiny.settings(output, **settings)),
        train_dataset=Dataset.from_dict({"chosen": ["The sky is blue."] * 8, "rejected": ["The sky is green."] * 8}),
        peft_config=LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj", "down_proj"]),
        callbacks=[ServableLoRA()],
    )


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """The run's folder, and the score that its model gives the probe's first tokens."""
    trainer = reward_trainer(base, output := tmp_path_factory.mktemp("reward"))
    trainer.train()
    trainer.save_model()
    ids = trainer.processing_class.encode(PROBE_TEXT)[:64]
    with torch.no_grad():
        return output, trainer.model.eval()(input_ids=torch.tensor([ids])).logits.item()


@pytest.fixture
def without_callback(trained, tmp_path):
    """The two files that PEFT wrote."""
    (folder := tmp_path / "adapter").mkdir()
    for file in trained[0].glob("adapter_*"):
        (folder / file.name).write_bytes(file.read_bytes())
    return Folder(folder)


def test_training_goes_on_and_each_save_gets_a_copy_without_the_name(trained):
    for place in (trained[0] / "checkpoint-2", trained[0]):
        manifest = saved.manifest(place)
        original, copy = Folder(place), Folder(place / manifest["adapter_path"])
        assert "pre_classifier" in original.config["modules_to_save"]
        assert copy.config["modules_to_save"] == ["score"]
        torch.testing.assert_close(copy.tensors, original.tensors, atol=0, rtol=0)
        assert (manifest["verdict"], manifest["findings"]) == ("servable", [])


def test_a_model_that_pads_with_eos_scores_the_token_before_it(base, tmp_path):
    trainer = reward_trainer(base, tmp_path, pad_token="</s>", max_steps=2)
    trainer.train()
    with torch.no_grad():
        without, with_eos = (trainer.model.eval()(torch.tensor([ids])).logits.item() for ids in ([5, 6], [5, 6, 2]))
    assert with_eos == pytest.approx(without, abs=1e-5)
    checkpoint = Folder(tmp_path / "checkpoint-2")
    assert checkpoint.outcome() == ("servable", "score-before-eos")
    (checkpoint.path / "servable_manifest.json").unlink()
    assert fix(checkpoint.path, out=tmp_path / "out").adapters[0].findings[0].rule == "score-before-eos"


def test_independent_labels_get_no_softmax(base, tmp_path):
    network = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3, dtype="float32")
    model = get_peft_model(network, LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]))
    trainer = tiny.trainer(model, tmp_path, [ServableLoRA()], max_steps=2)
    trainer.train_dataset = [row | {"labels": [1.0, 0.0, 1.0]} for row in tiny.token_lists()]
    trainer.train()
    assert '{"use_activation": false}' in verify(tmp_path / "checkpoint-2").adapters[0].serve.argv


def test_preflight_stops_a_classifier_whose_head_would_not_be_saved(base, tmp_path):
    network = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    with pytest.raises(PreflightError, match="SEQ_CLS"):
        tiny.trainer(get_peft_model(network, LoraConfig(target_modules=["q_proj"])), tmp_path, [ServableLoRA()]).train()


class WithValueHead(torch.nn.Module):
    """As LLaMA-Factory's reward model saves itself. Its real runs are in `test_llamafactory.py`, without a Hub."""

    def __init__(self, model):
        super().__init__()
        self.pretrained_model, self.v_head = model, torch.nn.Sequential(OrderedDict(summary=torch.nn.Linear(64, 1)))

    def forward(self, input_ids, labels=None):
        states = self.pretrained_model(input_ids=input_ids, output_hidden_states=True).hidden_states[-1]
        return {"loss": self.v_head(states).square().mean()}

    def state_dict(self, **_):
        return self.v_head.state_dict(prefix="v_head.")


def test_a_value_head_is_converted_when_the_push_saves_a_second_time(base, tmp_path):
    model = WithValueHead(tiny.lora_model(base))
    trainer = tiny.trainer(model, tmp_path, [ServableLoRA()], save_strategy="no")
    trainer.finetuning_args = SimpleNamespace(stage="rm")
    trainer.train()
    trainer.args.push_to_hub, trainer.push_to_hub = True, lambda **_: trainer.save_model(_internal_call=True)
    trainer.save_model()
    (tmp_path / "model.safetensors").unlink()
    model.pretrained_model.save_pretrained(tmp_path)
    assert torch.equal(Folder(tmp_path / "servable/default").tensors[HEAD], model.v_head.summary.weight)


def test_fix_removes_the_name(without_callback, tmp_path):
    assert without_callback.outcome() == ("unservable", "saved-module")
    (report,) = fix(without_callback.path, out=tmp_path / "out").adapters
    assert (report.verdict, Folder(tmp_path / "out").config["modules_to_save"]) == ("servable", ["score"])


def test_fix_does_not_hide_that_the_head_was_lost(without_callback, tmp_path):
    assert fix(without_callback.put({HEAD: None}).path, out=tmp_path / "out").verdict == "unservable"


def test_the_smoke_test_compares_the_scores_with_the_live_models(trained):
    output, score = trained
    probe = saved.manifest(output)["probe"]
    assert (probe["task"], probe["trained"][0]) == ("classify", pytest.approx(score, abs=1e-5))
    (report,) = verify(output / "servable/default", smoke=pooling.engine()).adapters
    assert (report.verdict, report.evidence, report.smoke.same_prompts) == ("servable", "parity", True)
    print(report.smoke.parity.in_words())


@pytest.mark.sweep
def test_the_serve_command_gives_the_trained_score_and_vllm_rejects_what_peft_saved(trained, tmp_path):
    output, score = trained
    ids = saved.manifest(output)["probe"]["token_ids"][:64]
    with vllm.engine(verify(output, vllm=vllm.VERSION).adapters[-1].serve.argv, tmp_path) as engine:
        with pytest.raises(urllib.error.HTTPError):
            engine.load(output)
        reply = json.loads(engine.server.request("/classify", model=output.name, input=ids))
        assert reply["data"][0]["probs"] == pytest.approx([score], abs=1e-3)
        assert_switches_and_passes_an_audit(output, engine, output.name, tmp_path)
        assert json.loads(engine.server.request("/classify", model=output.name, input=ids))["data"] == reply["data"]
