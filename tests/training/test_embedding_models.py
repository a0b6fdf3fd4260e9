"""sentence-transformers' trainer."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses, modules

from servable_lora import ServableLoRA, verify
from tests.support import pooling, saved, tiny, vllm
from tests.support.reports import assert_switches_and_passes_an_audit

TEXT = "The sky is blue."


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """The run's folder, and its model's vector for a text."""
    output = tmp_path_factory.mktemp("embedding")
    network = modules.Transformer(str(base), model_kwargs={"dtype": "float32"})
    model = SentenceTransformer(modules=[network, modules.Pooling(64, "mean"), modules.Normalize()], device="cpu")
    model.add_adapter(LoraConfig(target_modules=["q_proj", "down_proj"]))
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(**tiny.settings(output, use_cpu=True)),
        train_dataset=Dataset.from_dict({"anchor": ["sky", "grass"] * 4, "positive": ["blue", "green"] * 4}),
        loss=losses.MultipleNegativesRankingLoss(model),
        callbacks=[ServableLoRA(export_dir=output / "export")],
    )
    trainer.train()
    trainer.save_model()
    return output, model.encode(TEXT, convert_to_tensor=True)


@pytest.mark.parametrize("place", ["checkpoint-2", ".", "export/latest"])
def test_every_save_and_export_is_served_with_the_pooling_of_training(trained, place):
    manifest = saved.manifest(trained[0] / place)
    assert manifest["verdict"] == "servable"
    assert manifest["findings"][0]["rule"] == "prompt-flag"
    assert '{"pooling_type": "MEAN", "use_activation": true}' in manifest["serve"]["argv"]
    assert "input" in verify(trained[0] / place).adapters[-1].request.body


def test_without_the_manifest_the_printed_request_is_a_chat(trained, tmp_path):
    folder = shutil.copytree(
        trained[0] / "checkpoint-4", tmp_path / "plain", ignore=shutil.ignore_patterns("servable*")
    )
    (report,) = verify(folder).adapters
    assert "embedded-as-chat" in [finding.rule for finding in report.findings]
    assert "messages" in report.request.body


@pytest.mark.sweep
def test_the_smoke_test_shows_parity(trained):
    (report,) = verify(trained[0] / "checkpoint-4", smoke=pooling.engine()).adapters
    assert report.verdict == "servable"
    assert report.evidence == "parity"
    print(report.smoke.parity.in_words())


@pytest.mark.sweep
def test_the_serve_command_gives_the_trained_vector(trained, tmp_path):
    output, vector = trained
    with vllm.engine(verify(output / "checkpoint-4", vllm=vllm.VERSION).adapters[0].serve.argv, tmp_path) as engine:

        def error(model, **text):
            reply = json.loads(engine.server.request("/v1/embeddings", model=model, **text))
            return (torch.tensor(reply["data"][0]["embedding"]) - vector).norm()

        chat = [{"role": "user", "content": TEXT}]
        assert error("checkpoint-4", messages=chat) < 1e-3 * error(engine.base, messages=chat)
        assert error("checkpoint-4", input=TEXT) < 1e-3 * error(engine.base, input=TEXT)
        assert_switches_and_passes_an_audit(output / "checkpoint-4", engine, "checkpoint-4", tmp_path)
