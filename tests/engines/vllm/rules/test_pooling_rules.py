import json
import os
import shutil

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

from servable_lora import fix
from tests.support import pooling, tiny
from tests.support.adapters import Folder
from tests.support.pooling import HEAD

CLASSIFY = "--enable-lora --runner pooling --convert classify"
EMBED = "--enable-lora --runner pooling"
MEAN = """--pooler-config '{"pooling_type": "MEAN"}'"""


def flags_of(adapter, **options):
    argv = adapter.report(**options).serve.argv
    return " ".join(argv[4 : argv.index("--lora-modules")])


@pytest.fixture
def reward(base, tmp_path):
    return pooling.classifier(base, tmp_path / "reward")


@pytest.fixture
def embedder(base, tmp_path):
    return pooling.embedder(base, tmp_path / "embedder")


def test_a_reward_model_is_served_without_an_activation(reward):
    assert reward.outcome() == reward.outcome(vllm="0.31") == ("servable",)
    assert flags_of(reward) == '--runner pooling --convert classify --pooler-config {"use_activation": false}'
    assert reward.outcome(vllm="0.30")[:2] == ("unservable", "saved-module")
    assert reward.outcome(vllm_args=CLASSIFY) == ("unservable", "pooling-activation")
    assert reward.outcome(vllm_args=f"{CLASSIFY} --pooler-config.use_activation false") == ("servable",)
    assert "unchecked-flag" in reward.outcome(vllm_args=f"{CLASSIFY} {MEAN}")


@pytest.mark.parametrize("flags", ["--enable-lora", EMBED])
def test_a_server_with_another_task_has_no_place_for_the_head(reward, flags):
    assert reward.outcome(vllm_args=flags) == ("unservable", "classification-head")


def test_more_labels_than_the_base_model_has_need_a_flag(base, tmp_path):
    adapter = pooling.classifier(base, tmp_path, labels=5)
    assert flags_of(adapter) == "--runner pooling --convert classify --max-lora-cls-labels 5"
    assert adapter.outcome(vllm_args=CLASSIFY) == ("unservable", "classification-head")
    for flag in ("--max-lora-cls-labels 8", "--hf-overrides.num_labels 5"):
        assert adapter.outcome(vllm_args=f"{CLASSIFY} {flag}") == ("servable",)


@pytest.mark.parametrize(
    "tensors",
    [
        {HEAD: None},
        {HEAD: torch.ones(1, 32)},
        {HEAD: torch.ones(64)},
        {HEAD.replace("weight", "bias"): torch.ones(2)},
        {HEAD.replace("score", "classifier"): torch.ones(1, 64)},
        {HEAD: None, HEAD.replace("score", "classifier"): torch.ones(1, 64)},
    ],
)
def test_a_head_that_is_lost_or_does_not_fit(reward, tensors):
    assert reward.put(tensors).outcome() == ("unservable", "classification-head")


def test_a_head_that_the_config_does_not_list_needs_0_34(reward):
    assert reward.configure(modules_to_save=None).outcome(vllm="0.34") == ("servable",)
    assert reward.outcome(vllm="0.33") == ("unservable", "classification-head")


def test_a_base_that_classifies_already_is_not_converted(base, tmp_path):
    own = shutil.copytree(base, tmp_path / "base")
    transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3).save_pretrained(own)
    adapter = pooling.classifier(own, tmp_path / "adapter", labels=3)
    assert flags_of(adapter) == "--runner pooling"
    assert adapter.outcome(vllm_args="--enable-lora") == ("servable",)


def test_an_adapter_without_a_head_on_a_reward_model(base, tmp_path):
    own = shutil.copytree(base, tmp_path / "base")
    transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(own)
    adapter = pooling.classifier(own, tmp_path / "adapter").put({HEAD: None}).configure(modules_to_save=None)
    assert flags_of(adapter) == '--runner pooling --pooler-config {"use_activation": false}'


def test_a_model_that_generates_has_no_head_to_lose(adapter):
    assert adapter.configure(modules_to_save=["score"]).outcome() == ("servable",)
    assert adapter.configure(task_type=None).outcome() == ("unservable", "classification-head")


def test_a_head_of_integers(reward):
    assert reward.put({HEAD: torch.ones(1, 64, dtype=torch.int8)}).outcome() == ("unservable", "integer-tensor")


def test_attention_that_vllm_would_make_causal(tmp_path):
    base = tiny.save_base(tmp_path / "base", "gemma3_text", use_bidirectional_attention=True)
    assert pooling.embedder(base, tmp_path / "adapter").outcome() == ("inconclusive", "pooling-task")


def test_files_that_an_earlier_run_has_left(adapter):
    pooling.with_steps(adapter.path, "mean")
    assert pooling.with_value_head(adapter, {"loss": 0.7, "rewards/chosen": 1.0}).outcome() == ("servable",)
    os.utime(pooling.with_value_head(adapter, {"loss": 0.7}).path / "value_head.safetensors", (0, 0))
    assert adapter.outcome() == ("inconclusive", "pooling-task")


def test_the_modules_of_a_pooling_model_are_checked_too(reward, embedder):
    for adapter in (reward, embedder):
        assert adapter.rename("layers.1.", "layers.7.").outcome() == ("unservable", "unmatched-module")


def test_an_embedding_adapter_is_served_with_the_pooling_of_training(embedder):
    assert flags_of(embedder).endswith('embed --pooler-config {"pooling_type": "MEAN", "use_activation": true}')
    assert embedder.outcome(vllm_args=f"{EMBED} {MEAN}") == ("servable",)
    assert embedder.outcome(vllm_args=EMBED) == ("unservable", "missing-pooling-flag")
    assert embedder.outcome(vllm_args="--enable-lora") == ("unservable", "missing-pooling-flag")
    assert embedder.outcome(vllm="0.30") == ("inconclusive", "unchecked-pooling")
    pooling.with_steps(embedder.path, None, ("Transformer", "Pooling"), pooling_mode_mean_tokens=True)
    assert embedder.outcome(vllm_args=f"{EMBED} {MEAN}") == ("unservable", "pooling-activation")


def test_without_a_file_the_pooling_is_the_base_models_or_unknown(base, tmp_path):
    adapter = pooling.embedder(base, tmp_path / "adapter", mode=None)
    assert adapter.outcome() == ("inconclusive", "unknown-pooling")
    assert adapter.outcome(vllm_args=f"{EMBED} {MEAN}") == ("servable",)
    own = pooling.with_steps(shutil.copytree(base, tmp_path / "base"), "lasttoken")
    assert adapter.outcome(base=own) == adapter.outcome(base=own, vllm_args="--enable-lora") == ("servable",)


def test_generating_on_an_embedding_models_folder_needs_a_flag(base, adapter, tmp_path):
    own = pooling.with_steps(shutil.copytree(base, tmp_path / "base"), "lasttoken")
    assert flags_of(adapter, base=own) == "--runner generate"
    assert adapter.outcome(base=own, vllm_args="--enable-lora") == ("unservable", "missing-pooling-flag")


@pytest.mark.parametrize(
    "steps",
    [
        {"mode": "max"},
        {"mode": ["mean", "cls"]},
        {"mode": "mean", "include_prompt": False},
        {"mode": "mean", "steps": ("Transformer", "Pooling", "Dense")},
        {"mode": None, "steps": ("Transformer", "Dense")},
        {"mode": None, "steps": ("MLMTransformer", "SpladePooling")},
    ],
)
def test_other_ways_of_pooling_are_not_passed(embedder, steps):
    pooling.with_steps(embedder.path, **steps)
    assert embedder.outcome() == ("inconclusive", "pooling-task")


@pytest.mark.parametrize("content", ["", "{}", "[1]", "[" * 5000])
@pytest.mark.parametrize("name", ["modules.json", "1_Pooling/config.json"])
def test_a_damaged_file_of_sentence_transformers_is_not_passed(embedder, name, content):
    (embedder.path / name).write_text(content)
    assert embedder.outcome() == ("inconclusive", "pooling-task")


def test_an_adapter_without_a_task_on_a_base_that_does_not_generate(base, tmp_path):
    tiny.load(base).model.save_pretrained(own := tmp_path / "base")
    adapter = pooling.embedder(own, tmp_path / "adapter", mode=None).configure(task_type=None)
    assert adapter.outcome() == ("inconclusive", "pooling-task")


def test_a_repair_keeps_the_pooling_and_does_not_merge(embedder, tmp_path):
    embedder.configure(task_type=None).rename("layers.", "_orig_mod.layers.")
    assert fix(embedder.path, out=tmp_path / "merged", merge=True).verdict == "unservable"
    assert fix(embedder.path, out=tmp_path / "out").verdict == "servable"
    assert '"MEAN"' in flags_of(Folder(tmp_path / "out"))


def test_fix_makes_a_value_head_a_classification_head(adapter, tmp_path):
    pooling.with_value_head(adapter, {"loss": 0.7})
    assert adapter.outcome() == ("unservable", "value-head")
    assert fix(adapter.path, out=tmp_path / "old", vllm="0.30").verdict == "unservable"
    assert fix(adapter.path, out=tmp_path / "out").verdict == "servable"
    fixed = Folder(tmp_path / "out")
    assert fixed.config["task_type"] == "SEQ_CLS"
    assert fixed.config["modules_to_save"] == ["score"]
    assert fixed.tensors[HEAD].tolist() == [list(range(64))]
    assert fixed.tensors[HEAD.replace("weight", "bias")].item() == 0.5
    assert "--convert classify" in flags_of(fixed)


def test_the_log_tells_a_reward_model_from_ppo(adapter, tmp_path):
    checkpoint = pooling.with_value_head(adapter).copy(tmp_path / "run/checkpoint-2")
    assert checkpoint.outcome() == ("inconclusive", "pooling-task")
    (tmp_path / "run/trainer_log.jsonl").write_text(json.dumps({"loss": 0.7, "reward": 1.0}))
    assert checkpoint.outcome() == ("servable",)
    assert adapter.configure(task_type="SEQ_CLS").outcome() == ("unservable", "value-head")


def test_the_printed_request_is_for_the_task(base, adapter, reward, embedder, tmp_path):
    assert adapter.report().request.route == "/v1/chat/completions"
    assert reward.report().request.route == "/classify"
    assert embedder.report().request.body == {"model": "embedder", "input": "Hello"}
    labels = pooling.classifier(base, tmp_path / "labels", labels=3)
    assert labels.report().request.body["use_activation"] is False  # no manifest shows which loss it had


def test_a_base_without_a_chat_template_gets_a_completions_request(base, adapter, tmp_path):
    plain = shutil.copytree(base, tmp_path / "plain", ignore=shutil.ignore_patterns("*.jinja"))
    assert adapter.report(base=plain).request.route == "/v1/completions"


def test_a_tokenizer_that_adds_the_eos_that_training_passed_over(base, reward):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, pad_token="</s>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    tokenizer.save_pretrained(own := shutil.copytree(base, reward.path.with_name("own")))
    tokenizer.save_pretrained(reward.path)
    assert reward.outcome(base=own) == ("unservable", "score-before-eos")
