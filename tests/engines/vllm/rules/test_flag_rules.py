import pytest
import torch

from tests.support.adapters import Q_B, save_adapter


def flags(adapter, **options):
    return " ".join(adapter.report(**options).serve.argv[3:-2])


def test_a_high_rank_needs_a_flag(base, tmp_path):
    adapter = save_adapter(base, tmp_path, rank_pattern={"up_proj": 33})
    assert flags(adapter) == "--enable-lora --max-lora-rank 64"
    assert adapter.outcome(vllm_args="--enable-lora --max-lora-rank 32") == ("unservable", "missing-flag")
    assert flags(adapter, vllm_args="--enable-lora --max_lora_rank=128") == "--enable-lora --max-lora-rank 128"


def test_no_flag_helps_above_512(base, tmp_path):
    assert save_adapter(base, tmp_path, r=513, target_modules=["q_proj"]).outcome() == ("unservable", "rank-too-high")


@pytest.mark.parametrize("server", ["", "--max-lora-rank 64", "--enable-lora --no-enable-lora"])
def test_a_server_without_lora(adapter, server):
    assert adapter.outcome(vllm_args=server) == ("unservable", "missing-flag")


def test_embedding_lora_needs_a_flag_from_0_35(base, tmp_path):
    adapter = save_adapter(base, tmp_path, target_modules=["embed_tokens"])
    assert flags(adapter, vllm="0.34") == "--enable-lora"
    assert flags(adapter, vllm="0.35") == "--enable-lora --enable-lora-embedding-modules"
    assert adapter.outcome(vllm="0.35", vllm_args="--enable-lora") == ("unservable", "missing-flag")


def test_values_that_overflow_float16_once_scaled(adapter):
    adapter.put({Q_B: torch.full((64, 7), 40_000.0)})
    assert adapter.outcome(vllm_args="--enable-lora") == ("servable",)
    assert adapter.outcome(vllm_args="--enable-lora --dtype half") == ("unservable", "missing-flag")


def test_the_server_s_target_modules(base, tmp_path):
    adapter = save_adapter(base, tmp_path, target_modules=["q_proj", "v_proj"])
    outcomes = [
        adapter.outcome(vllm=version, vllm_args=f"--enable-lora --lora-target-modules {names}")[-1]
        for version, names in [("0.35", "o_proj"), ("0.35", "k_proj"), ("0.19.1", "k_proj"), ("0.19.1", "qkv_proj")]
    ]
    assert outcomes == ["excluded-module", "servable", "excluded-module", "servable"]


@pytest.mark.parametrize(("rank", "last"), [(8, "servable"), (1, "uneven-sharding")])
def test_fully_sharded_lora(even_base, tmp_path, rank, last):
    adapter = save_adapter(even_base, tmp_path, r=1)
    flags = f"--enable-lora -tp 2 --max-lora-rank {rank}"
    assert adapter.outcome(vllm_args=flags) == ("servable",)
    assert adapter.outcome(vllm_args=f"{flags} --fully-sharded-loras")[-1] == last
