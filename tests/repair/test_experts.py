"""These compare dense updates and PEFT's forward pass. `differential/test_kernels.py` gives the results to vLLM."""

import pytest
import torch
from peft import PeftModel

from tests.differential import samples
from tests.support import tiny, zoo
from tests.support.repairs import dense_updates, fixed, refusal


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: zoo.save(name, tmp_path_factory.mktemp(name)) for name in ("qwen3_moe", "mixtral", "gpt_oss")}


def sample(base, folder, kind):
    return next(samples.make(base, folder, {kind: samples.MIXTURE[kind]}))


def peft_s_updates(base, adapter):
    """What merging with PEFT adds to each layer's fused weights."""
    before = dict(zoo.load(base).named_parameters())
    merged = PeftModel.from_pretrained(zoo.load(base), adapter.path).merge_and_unload()
    return {name: (weight - before[name]).data for name, weight in merged.named_parameters() if name.endswith("_proj")}


@pytest.mark.parametrize("kind", ["fused", "fused, down alone", "fused, gate and up alone", "fused, patterns"])
@pytest.mark.parametrize(
    ("name", "parts"), [("qwen3_moe", ["gate_proj", "up_proj", "down_proj"]), ("mixtral", ["w1", "w3", "w2"])]
)
def test_fused_to_per_expert(bases, tmp_path, name, parts, kind):
    adapter = sample(bases[name], tmp_path, kind).adapter
    result, repairs = fixed(adapter.path, tmp_path / "out")
    assert "expert-layout" in repairs
    assert result.outcome(vllm_args="--enable-lora")[0] == "servable"
    ours = dense_updates(result)
    theirs = peft_s_updates(bases[name], adapter)
    block = "block_sparse_moe" if name == "mixtral" else "mlp"
    for layer in (0, 1):
        gate, up, down = (
            torch.stack([ours[f"base_model.model.model.layers.{layer}.{block}.experts.{n}.{part}"] for n in range(4)])
            for part in parts
        )
        for got, fused in [(torch.cat([gate, up], 1), "gate_up_proj"), (down, "down_proj")]:
            assert torch.allclose(got.float(), theirs[f"model.layers.{layer}.mlp.experts.{fused}"], atol=1e-6)
    assert fixed(result.path, tmp_path / "again")[1] == []


def test_per_expert_to_fused_where_gate_and_up_interleave(bases, tmp_path):
    made = sample(bases["gpt_oss"], tmp_path, "per expert")
    adapter = made.adapter
    original = made.adapter.tensors
    for gate in (name for name in original if name.endswith("gate_proj.lora_B.weight")):
        up = gate.replace("gate_proj", "up_proj")
        both = torch.cat([original[gate], original[up]])
        up_a = up.replace("lora_B", "lora_A")
        adapter.put({gate: both[::2], up: both[1::2] / 2, up_a: original[up_a] * 2})  # so that they share no A
    result, repairs = fixed(adapter.path, tmp_path / "out")
    assert repairs == ["expert-layout"]
    assert result.config["r"] == 14
    served = PeftModel.from_pretrained(zoo.load(bases["gpt_oss"]), result.path)
    assert torch.allclose(tiny.log_probabilities(served), made.log_probabilities, atol=1e-4)


def test_missing_experts_become_zeros(bases, tmp_path):
    adapter = sample(bases["qwen3_moe"], tmp_path, "per expert, one missing").adapter
    before = dense_updates(adapter)
    after = dense_updates(fixed(adapter.path, tmp_path / "out")[0])
    assert len(after) == len(before) + 6
    torch.testing.assert_close(after, {name: before.get(name, 0 * update) for name, update in after.items()})


def test_experts_that_the_config_targets_were_lost_and_do_not_become_zeros(bases, tmp_path):
    adapter = sample(bases["qwen3_moe"], tmp_path, "per expert, one missing").adapter
    adapter.configure(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"], target_parameters=None)
    assert "missing-module" in adapter.outcome()
    assert "experts.2.down_proj" in refusal(adapter.path, tmp_path / "out")


def test_factors_whose_roles_an_older_peft_swapped(bases, tmp_path):
    adapter = sample(bases["qwen3_moe"], tmp_path, "fused").adapter
    want = dense_updates(fixed(adapter.path, tmp_path / "want")[0])
    tensors = adapter.tensors
    for a in (name for name in tensors if ".experts." in name and "lora_A" in name):
        b = a.replace("lora_A", "lora_B")
        by_expert = tensors[b].unflatten(1, (7, 4)).permute(2, 1, 0), tensors[a].unflatten(0, (4, 7)).permute(2, 1, 0)
        adapter.put({a: by_expert[0].flatten(0, 1), b: by_expert[1].flatten(1, 2)})
    torch.testing.assert_close(dense_updates(fixed(adapter.path, tmp_path / "got")[0]), want)
