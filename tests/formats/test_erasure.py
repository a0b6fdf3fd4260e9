"""Weights files of which a part has become zero bytes, and sound ones that have zeros."""

import pytest
import torch

from servable_lora import fix
from tests.support import pooling, tiny
from tests.support.adapters import WEIGHTS, Folder, as_if_trained, save_adapter
from tests.support.repairs import refusal

LAST = "base_model.model.model.layers.1.self_attn.v_proj"


def erase(adapter, start, end=None):
    content = bytearray((adapter.path / WEIGHTS).read_bytes())
    content[start:end] = bytes(len(content[start:end]))
    (adapter.path / WEIGHTS).write_bytes(content)
    return adapter


def size_of(adapter):
    return (adapter.path / WEIGHTS).stat().st_size


@pytest.mark.parametrize("lora", [{}, {"r": 4, "target_modules": ["q_proj", "v_proj"]}, {"r": 64}])
@pytest.mark.parametrize("share", [0.5, 0.31, 0.15])
def test_a_lost_end(base, tmp_path, lora, share):
    adapter = save_adapter(base, tmp_path, **lora)
    assert erase(adapter, int(size_of(adapter) * (1 - share))).outcome() == ("unservable", "erased-tensor")


def test_a_lost_end_that_begins_with_a_layer(adapter):
    adapter.put({key: torch.zeros_like(tensor) for key, tensor in adapter.tensors.items() if ".layers.1." in key})
    assert adapter.outcome() == ("unservable", "erased-tensor")


def test_a_lost_end_within_the_last_tensor(base, tmp_path):
    adapter = save_adapter(base, tmp_path, r=64)
    assert erase(adapter, size_of(adapter) // 4096 * 4096 - 4096).outcome() == ("unservable", "erased-tensor")


def test_a_hole_that_a_download_in_parts_has_left(adapter):
    assert erase(adapter, 4 * 4096, 7 * 4096).outcome() == ("unservable", "erased-tensor")


@pytest.mark.parametrize("step", [1, 512])
def test_a_hole_across_several_modules(adapter, step):
    start, end = (size_of(adapter) * quarters // 4 // step * step for quarters in (1, 3))
    assert erase(adapter, start, end).outcome() == ("unservable", "erased-tensor")


@pytest.mark.parametrize("merge", [False, True])
def test_fix_does_not_hide_it(adapter, tmp_path, merge):
    assert refusal(erase(adapter, size_of(adapter) // 2).path, tmp_path / "out", merge=merge)


def test_an_untrained_last_module_is_sound(adapter):
    adapter.put({f"{LAST}.lora_B.weight": torch.zeros(32, 7)})
    assert adapter.outcome() == ("servable", "zero-tensor")


def test_rows_that_were_never_trained_are_sound(adapter):
    b = adapter.tensors[f"{LAST}.lora_B.weight"]
    b[2:] = 0
    assert adapter.put({f"{LAST}.lora_B.weight": b}).outcome() == ("servable",)


def test_the_zeros_that_fix_adds_for_sglang_are_sound(base, tmp_path):
    adapter = save_adapter(
        base, tmp_path / "adapter", target_modules=["k_proj"], rank_pattern={"1.self_attn.k_proj": 3}
    )
    assert fix(adapter.path, out=tmp_path / "out", sglang="1.0.1").verdict == "servable"
    assert Folder(tmp_path / "out").report().verdict == "servable"


@pytest.mark.slow
def test_vllm_loads_such_a_file_and_answers_wrongly(base, engine, tmp_path):
    model = as_if_trained(tiny.lora_model(base))
    model.save_pretrained(tmp_path)
    erase(Folder(tmp_path), size_of(Folder(tmp_path)) // 2)
    assert engine.error(engine.load(tmp_path), tiny.log_probabilities(model)) > 0.1


def test_a_head_does_not_excuse_lora_weights_that_are_all_zero(base, tmp_path):
    reward = pooling.classifier(base, tmp_path)
    reward.put({key: torch.zeros_like(tensor) for key, tensor in reward.tensors.items() if ".lora_" in key})
    assert reward.outcome() == ("unservable", "zero-update")
