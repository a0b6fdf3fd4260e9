"""PEFT adds `pre_classifier` to the config of every SEQ_CLS adapter, and vLLM rejects that name."""

import json
import shutil
import urllib.error
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from trl import RewardConfig, RewardTrainer

from servable_lora import PreflightError, ServableLoRA, deploy, fix, verify
from servable_lora.comparison.parity import PROBE_TEXT
from servable_lora.formats.chat_templates import ANSWER, QUESTION
from tests.support import pooling, saved, tiny, vllm
from tests.support.adapters import Folder
from tests.support.pooling import HEAD
from tests.support.repairs import fixed
from tests.support.reports import assert_switches_and_passes_an_audit


def reward_trainer(base, output, data=None, **settings):
    settings |= {"use_cpu": True, "bf16": False, "model_init_kwargs": {"dtype": "float32"}}
    return RewardTrainer(
        str(base),
        RewardConfig(**tiny.settings(output, **settings)),
        train_dataset=Dataset.from_dict(
            data or {"chosen": ["The sky is blue."] * 8, "rejected": ["The sky is green."] * 8}
        ),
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
        original = Folder(place)
        copy = Folder(place / manifest["adapter_path"])
        assert "pre_classifier" in original.config["modules_to_save"]
        assert copy.config["modules_to_save"] == ["score"]
        torch.testing.assert_close(copy.tensors, original.tensors, atol=0, rtol=0)
        assert manifest["verdict"] == "servable"
        assert manifest["findings"] == []


@pytest.mark.sweep
@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_model_that_pads_with_eos_gets_its_trained_score_from_the_printed_command(base, tmp_path, has_manifest):
    chats = {name: [[QUESTION, {"role": "assistant", "content": name}]] * 8 for name in ("chosen", "rejected")}
    trainer = reward_trainer(base, tmp_path / "run", chats, pad_token="</s>", max_steps=2)
    trainer.train()
    folder = Folder(tmp_path / "run/checkpoint-2")
    if not has_manifest:
        shutil.rmtree(folder.path / "servable")
        (folder.path / "servable_manifest.json").unlink()
        folder, _ = fixed(folder.path, tmp_path / "fixed")
    report = folder.report()
    assert ("messages" in report.request.body) == has_manifest
    flags = """--enable-lora --runner pooling --convert classify --pooler-config '{"use_activation": false}'"""
    assert folder.outcome(vllm_args=flags)[:2] == ("unservable", "score-before-eos")

    ids = trainer.processing_class.apply_chat_template([QUESTION, ANSWER], return_dict=False)
    assert ids[-1] == trainer.processing_class.pad_token_id
    with torch.no_grad():
        score = trainer.model.eval()(torch.tensor([ids])).logits.item()
    with vllm.engine(report.serve.argv, tmp_path) as engine:

        def served(**text):
            reply = engine.server.request(report.request.route, model=report.request.body["model"], **text)
            return json.loads(reply)["data"][0]["probs"][0]

        assert served(messages=[QUESTION, ANSWER]) == pytest.approx(score, abs=1e-3)
        assert served(input=ids) != pytest.approx(score, abs=1e-2)


def head_only(base, folder):
    """A reward model whose LoRA weights were frozen."""
    trainer = reward_trainer(base, folder, max_steps=2)
    for name, parameter in trainer.model.named_parameters():
        parameter.requires_grad &= ".lora_" not in name
    trainer.train()
    return Folder(folder / "checkpoint-2/servable/default")


def test_a_model_of_which_only_the_head_was_trained(base, tmp_path):
    assert head_only(base, tmp_path).outcome() == ("servable", "zero-tensor")


@pytest.mark.sweep
def test_vllm_gives_the_scores_of_such_a_model(base, tmp_path):
    report = head_only(base, tmp_path).report(smoke=pooling.engine())
    assert report.verdict == "servable", report.findings
    assert report.evidence == "parity", report.findings


@pytest.mark.sweep
def test_a_running_server_that_makes_every_reward_1_gets_no_deployment(base, trained, tmp_path):
    command = ["vllm", "serve", str(base), "--enable-lora", "--runner", "pooling", "--convert", "classify"]
    with vllm.engine(command, tmp_path) as engine:
        (row,) = deploy(trained[0], to=engine.url, copy_to=tmp_path).adapters
        assert row.verdict == "unservable"
        assert "use_activation" in row.findings[0].remedy
        assert engine.adapters() == {}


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
        self.pretrained_model = model
        self.v_head = torch.nn.Sequential(OrderedDict(summary=torch.nn.Linear(64, 1)))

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
    trainer.args.push_to_hub = True
    trainer.push_to_hub = lambda **_: trainer.save_model(_internal_call=True)
    trainer.save_model()
    (tmp_path / "model.safetensors").unlink()
    model.pretrained_model.save_pretrained(tmp_path)
    assert torch.equal(Folder(tmp_path / "servable/default").tensors[HEAD], model.v_head.summary.weight)


def test_fix_removes_the_name(without_callback, tmp_path):
    assert without_callback.outcome() == ("unservable", "saved-module")
    (report,) = fix(without_callback.path, out=tmp_path / "out").adapters
    assert report.verdict == "servable"
    assert Folder(tmp_path / "out").config["modules_to_save"] == ["score"]


def test_fix_does_not_hide_that_the_head_was_lost(without_callback, tmp_path):
    assert fix(without_callback.put({HEAD: None}).path, out=tmp_path / "out").verdict == "unservable"


@pytest.mark.sweep
def test_the_smoke_test_compares_the_scores_with_the_live_models(trained):
    output, score = trained
    probe = saved.manifest(output)["probe"]
    assert probe["task"] == "classify"
    assert probe["trained"][0] == pytest.approx(score, abs=1e-5)
    (report,) = verify(output / "servable/default", smoke=pooling.engine()).adapters
    assert report.verdict == "servable"
    assert report.evidence == "parity"
    assert report.smoke.same_prompts is True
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
