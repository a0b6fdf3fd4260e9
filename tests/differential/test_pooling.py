"""Verdicts on reward, classification and embedding adapters, held against the official vLLM's model and loader."""

import pytest
import torch
import transformers

from servable_lora import Smoke, verify
from servable_lora.engines import registry
from servable_lora.smoke import loader_test
from tests.support import pooling, systems, tiny, zoo
from tests.support.checks import check_of
from tests.support.pooling import HEAD

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

DAMAGE = {
    "narrow head": {HEAD: torch.ones(1, 32)},
    "other head": {HEAD: None, HEAD.replace("score", "classifier"): torch.ones(1, 64)},
    "wrong bias": {HEAD.replace("weight", "bias"): torch.ones(3)},
}


@pytest.mark.parametrize("name", ["llama", "qwen3"])  # on the Transformers back end, and vLLM's own
def test_the_loader_takes_a_head_where_the_verdict_is_servable(name, tmp_path):
    reward = pooling.classifier(base := zoo.save(name, tmp_path / "base"), tmp_path / "reward")
    adapters = [
        reward,
        pooling.classifier(base, tmp_path / "labels", labels=5),
        reward.copy(tmp_path / "bias").put({HEAD.replace("weight", "bias"): torch.ones(1)}),
        reward.copy(tmp_path / "unlisted").configure(modules_to_save=None),
        *(reward.copy(tmp_path / fault).put(tensors) for fault, tensors in DAMAGE.items()),
    ]
    checks = [check_of(each.path, vllm="0.36") for each in adapters]
    engine = checks[0].engine
    engine = engine.with_args(registry.launcher_for(engine).smoke_flags(checks))
    outcomes = [each.outcome for each in loader_test.run(engine, str(systems.python_of("official")), checks, 600)]
    assert outcomes == ["passed"] * 4 + ["rejected"] * 3
    assert [each.report(vllm="0.36").verdict for each in adapters] == ["servable"] * 4 + ["unservable"] * 3


def test_the_loader_uses_every_tensor_on_each_kind_of_base(base, tmp_path):
    qwen3 = zoo.save("qwen3", tmp_path / "qwen3")
    bert = transformers.BertConfig(**tiny.SIZES)
    tiny.load(qwen3).model.save_pretrained(tmp_path / "headless")
    transformers.AutoModelForSequenceClassification.from_pretrained(base).save_pretrained(tmp_path / "classifier")
    transformers.BertModel(bert).save_pretrained(tmp_path / "bert")
    transformers.BertForSequenceClassification(bert).save_pretrained(tmp_path / "bert-classifier")
    adapters = [
        *(pooling.embedder(each, tmp_path / f"on {each.name}") for each in (base, qwen3, tmp_path / "headless")),
        pooling.embedder(tmp_path / "bert", tmp_path / "on bert", targets=["query"]),
        pooling.classifier(tmp_path / "classifier", tmp_path / "on classifier", labels=2),
        pooling.classifier(tmp_path / "bert-classifier", tmp_path / "on bert-classifier", 2, ["query"]),
    ]
    report = verify([each.path for each in adapters], smoke=Smoke("loader", python=systems.python_of("official")))
    assert [(each.verdict, each.evidence) for each in report.adapters] == [("servable", "loader")] * 6, report
