import json

import pytest

from tests.differential import samples
from tests.support import zoo

FLAG = "--enable-mixed-moe-lora-format"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return {
        (name, each.name): each.adapter
        for name in ("qwen3_moe", "gpt_oss", "mixtral")
        for each in samples.make(zoo.save(name, folder / name / "base"), folder / name, samples.MIXTURE)
    }


def test_the_other_layout_gets_the_flag_and_the_request_s_field(made):
    argv = made["qwen3_moe", "fused"].report().serve.argv
    assert FLAG in argv
    assert json.loads(argv[-1])["is_3d_lora_weight"] is True
    assert made["qwen3_moe", "fused"].outcome(vllm_args="--enable-lora") == ("unservable", "missing-flag")


@pytest.mark.parametrize("sample", [("qwen3_moe", "per expert"), ("gpt_oss", "fused")])
def test_the_model_s_own_layout_needs_neither(made, sample):
    argv = made[sample].report().serve.argv
    assert argv[3:] == ("--enable-lora", "--lora-modules", f"{made[sample].path.name}={made[sample].path}")


def test_a_server_that_mixes_layouts_is_told_of_a_fused_adapter(made):
    argv = made["gpt_oss", "fused"].report(vllm_args=f"--enable-lora {FLAG}").serve.argv
    assert json.loads(argv[-1])["is_3d_lora_weight"]


@pytest.mark.parametrize(
    ("sample", "version", "rule"),
    [
        (("qwen3_moe", "fused"), "0.19.1", "expert-layout"),
        (("qwen3_moe", "fused, down alone"), "0.35", "partial-experts"),
        (("qwen3_moe", "per expert, one missing"), "0.35", "partial-experts"),
        (("qwen3_moe", "per expert, no up"), "0.35", "partial-experts"),
        (("qwen3_moe", "fused, patterns"), "0.31", "needs-conversion"),
        (("mixtral", "fused"), "0.35", "unmatched-module"),
    ],
)
def test_one_cause_gives_one_finding(made, sample, version, rule):
    assert made[sample].outcome(vllm=version) == ("unservable", rule)


def test_a_release_with_transformers_4_has_a_second_cause_in_the_base_model_s_config(made):
    assert made["gpt_oss", "fused"].outcome(vllm="0.13.0") == ("unservable", "expert-layout", "newer-config")


def test_per_expert_scales(made, tmp_path):
    adapter = made["qwen3_moe", "per expert"].copy(tmp_path / "a").configure(use_rslora=True)
    assert adapter.outcome(vllm="0.26") == ("unservable", "expert-scale")
    assert adapter.outcome(vllm="0.30") == ("servable",)
    assert adapter.configure(alpha_pattern={"experts.1.up_proj": 3}).outcome() == ("unservable", "expert-scale")


def test_fused_factors_with_their_roles_swapped(made, tmp_path):
    adapter = made["qwen3_moe", "fused"].copy(tmp_path / "a")
    other = {"A": "B", "B": "A"}
    tensors = adapter.tensors
    adapter.put({k: tensors[f"{k[:-8]}{other[k[-8]]}.weight"].T for k in tensors if ".experts." in k})
    assert adapter.outcome() == ("unservable", "shape-mismatch")
    assert "swapped the input and output" in adapter.report().findings[0].message


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        ("--max-expert-lora-rank 4", "missing-flag"),
        ("-tp 2 --fully-sharded-loras", "uneven-sharding"),
        ("--lora-target-modules qkv_proj o_proj", "excluded-module"),
    ],
)
def test_a_server_s_limits_on_experts(made, flags, rule):
    assert made["qwen3_moe", "per expert"].outcome(vllm_args=f"--enable-lora {flags}") == ("unservable", rule)
