"""The verdicts, held against what a real vLLM engine does with the same files."""

import urllib.error

import pytest
import torch

from tests.support import tiny, vllm
from tests.support.adapters import Q_A, Q_B, Folder, as_if_trained

pytestmark = pytest.mark.slow

CASES = {
    "plain": ({}, None, True),
    "rslora": ({"use_rslora": True}, None, True),
    "patterns": ({"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"up_proj": 40}}, None, True),
    "embeddings": ({"target_modules": ["embed_tokens", "lm_head"]}, None, True),
    "no prefix": ({}, lambda a: a.rename("base_model.model.", ""), True),
    "rank 32": ({"r": 32}, None, False),
    "dora": ({"use_dora": True}, None, False),
    "pissa": ({"init_lora_weights": "pissa"}, None, False),
    "saved head": ({"modules_to_save": ["lm_head"]}, None, False),
    "compiled": ({}, lambda a: a.rename("model.layers", "model._orig_mod.layers"), False),
    "past the end": ({}, lambda a: a.rename("layers.1.", "layers.2."), False),
    "stale rank": ({}, lambda a: a.configure(r=14), False),
    "zero alpha": ({}, lambda a: a.configure(lora_alpha=0), False),
    "narrow": ({}, lambda a: a.put({Q_A: a.tensors[Q_A][:, :32]}), False),
    "empty": ({}, lambda a: a.put({Q_B: torch.empty(0)}), False),
    "unpaired": ({}, lambda a: a.put({Q_B: None}), False),
}


@pytest.mark.parametrize(("lora", "damage", "servable"), CASES.values(), ids=CASES)
def test_servable_means_that_vllm_reproduces_the_model(base, engine, tmp_path, lora, damage, servable):
    model = as_if_trained(tiny.lora_model(base, **lora))
    model.save_pretrained(tmp_path)
    adapter = damage(Folder(tmp_path)) if damage else Folder(tmp_path)
    try:
        reproduced = engine.error(engine.load(tmp_path), tiny.log_probabilities(model)) < 1e-3
    except urllib.error.HTTPError:
        reproduced = False
    assert reproduced == servable
    assert adapter.report(vllm=vllm.VERSION, vllm_args="--enable-lora").verdict == (
        "servable" if servable else "unservable"
    )
