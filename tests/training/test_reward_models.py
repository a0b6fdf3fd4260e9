"""PEFT adds `pre_classifier` to the config of every SEQ_CLS adapter, and vLLM rejects that name."""

import json
import urllib.error

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import RewardConfig, RewardTrainer

from servable_lora import ServableLoRA, fix
from tests.support import saved, tiny, vllm
from tests.support.adapters import Folder

HEAD = "base_model.model.score.weight"


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """The run's folder, and the score that its model gives the probe."""
    output = tmp_path_factory.mktemp("reward")
    trainer = RewardTrainer(
        str(base),
        RewardConfig(**tiny.settings(output, use_cpu=True, bf16=False, model_init_kwargs={"dtype": "float32"})),
        train_dataset=Dataset.from_dict({"chosen": ["The sky is blue."] * 8, "rejected": ["The sky is green."] * 8}),
        peft_config=LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj", "down_proj"]),
        callbacks=[ServableLoRA()],
    )
    trainer.train()
    trainer.save_model()
    with torch.no_grad():
        return output, trainer.model.eval()(input_ids=torch.tensor([tiny.PROBE])).logits.item()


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
        assert [finding["rule"] for finding in manifest["findings"]] == ["pooling-task"]


def test_fix_removes_the_name(without_callback, tmp_path):
    assert without_callback.outcome() == ("unservable", "saved-module")
    (report,) = fix(without_callback.path, out=tmp_path / "out").adapters
    assert (report.verdict, Folder(tmp_path / "out").config["modules_to_save"]) == ("inconclusive", ["score"])


def test_fix_does_not_hide_that_the_head_was_lost(without_callback, tmp_path):
    assert fix(without_callback.put({HEAD: None}).path, out=tmp_path / "out").verdict == "unservable"


@pytest.mark.sweep
def test_vllm_rejects_what_peft_saved_and_gives_the_trained_score_for_the_copy(base, trained, tmp_path):
    output, score = trained
    flags = ["--enable-lora", "--runner", "pooling", "--convert", "classify"]
    with vllm.engine(["vllm", "serve", str(base), *flags], tmp_path) as engine:
        with pytest.raises(urllib.error.HTTPError):
            engine.load(output)
        name = engine.load(output / "servable/default")
        reply = json.loads(engine.server.request("/classify", model=name, input=tiny.PROBE, use_activation=False))
    assert reply["data"][0]["probs"] == pytest.approx([score], abs=1e-3)
