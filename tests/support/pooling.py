"""Adapters for models that classify or embed."""

import json

import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from servable_lora import Smoke
from tests.support import systems
from tests.support.adapters import Folder, as_if_trained

HEAD = "base_model.model.score.weight"


def engine():
    return Smoke("engine", python=systems.python_of("vllm"))


def _save(network, task, folder, targets):
    as_if_trained(get_peft_model(network, LoraConfig(task_type=task, target_modules=targets))).save_pretrained(folder)
    return Folder(folder)


def classifier(base, folder, labels=1, targets=("q_proj", "down_proj")):
    torch.manual_seed(0)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels)
    return _save(network, "SEQ_CLS", folder, list(targets)).configure(modules_to_save=["classifier", "score"])


def embedder(base, folder, mode="mean", targets=("q_proj", "down_proj")):
    adapter = _save(transformers.AutoModel.from_pretrained(base), "FEATURE_EXTRACTION", folder, list(targets))
    return Folder(with_steps(folder, mode)) if mode else adapter


def with_steps(folder, mode, steps=("Transformer", "Pooling", "Normalize"), **config):
    """As sentence-transformers saves them."""
    paths = ["", *(f"{n}_{step}" for n, step in enumerate(steps[1:], 1))]
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{s}"} for path, s in zip(paths, steps, strict=True)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": mode, **config}))
    return folder


def with_value_head(adapter, log=None):
    """As LLaMA-Factory saves it."""
    head = {"v_head.summary.weight": torch.arange(64.0)[None], "v_head.summary.bias": torch.tensor([0.5])}
    save_file(head, adapter.path / "value_head.safetensors")
    if log:
        (adapter.path / "trainer_state.json").write_text(json.dumps({"log_history": [log]}))
    return adapter
