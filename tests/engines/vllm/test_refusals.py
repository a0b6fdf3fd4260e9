"""The flags that a release refuses with LoRA, and those that 0.36 has begun to take."""

import json

import pytest
import torch
from peft import get_peft_model

from servable_lora import Smoke
from tests.support import systems, tiny, zoo
from tests.support.adapters import Folder, as_if_trained, save_adapter

SAMPLING = "-tp 2 --enable-batch-sharded-sampling"
TOWERS = "--enable-tower-connector-lora"


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return save_adapter(zoo.save("qwen3_moe", folder / "base"), folder / "adapter", target_modules=["o_proj"])


def rules(adapter, flags, version="0.36"):
    return adapter.outcome(vllm=version, vllm_args=flags)[1:]


@pytest.mark.parametrize(
    ("flags", "is_refused"),
    [
        (SAMPLING, False),
        (f"{SAMPLING} --lora-target-modules lm_head", True),
        (f"{SAMPLING} --enable-lora-embedding-modules", True),
        (f"{TOWERS} -cc.cudagraph_mm_encoder=true", True),
        (f"""{TOWERS} --compilation-config '{{"cudagraph_mm_encoder": true}}'""", True),
        (f"""{TOWERS} --compilation-config '{{"cudagraph_mm_encoder": false}}'""", False),
        ("-cc.cudagraph_mm_encoder=true", False),
        ("-dp 2 --data-parallel-rank 0", False),
        ("-tp 2 --enable-expert-parallel", True),
        ("""--lora-modules '["a=/adapters/a"]'""", True),
    ],
)
def test_on_a_model_without_experts(even_adapter, flags, is_refused):
    assert ("invalid-flag" in rules(even_adapter, f"--enable-lora {flags}")) == is_refused


@pytest.mark.parametrize(
    ("flags", "is_refused"),
    [
        ("-dp 2", False),
        ("-dp 2 --data-parallel-rank 0", True),
        ("-dp 2 --data-parallel-hybrid-lb --data-parallel-size-local 1", True),
        ("-dp 2 --max-loras 2 --max-cpu-loras 4", True),
        ("-dp 2 --max-loras 4 --max-cpu-loras 4", False),
        ("--max-loras 2 --max-cpu-loras 4", False),
    ],
)
def test_experts_with_data_parallelism(experts, flags, is_refused):
    assert ("invalid-flag" in rules(experts, f"--enable-lora {flags}")) == is_refused
    assert "invalid-flag" not in rules(experts, f"--enable-lora {flags}", "0.35")


def test_the_tower_flag_alone_switches_lora_on_from_0_36(adapter):
    assert rules(adapter, TOWERS) == ()
    assert rules(adapter, TOWERS, "0.35") == ("missing-flag",)
    assert rules(adapter, f"{TOWERS} --no-enable-lora") == ("invalid-flag",)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ({"vllm_args": "--enable-lora --lora-path a"}, "In vLLM, use --lora-modules."),
        ({"vllm_args": "--enable-lora --mem-fraction-static 0.8"}, "In vLLM, use --gpu-memory-utilization."),
        ({"sglang_args": "--enable-lora --lora-modules a=b"}, "In SGLang, use --lora-paths."),
        ({"sglang_args": "--enable-lora --max-model-len 8"}, "In SGLang, use --context-length."),
    ],
)
def test_the_other_engine_s_flag_gets_its_counterpart(adapter, arguments, hint):
    assert hint in adapter.report(**arguments).findings[0].message


@pytest.fixture
def shrunk(tmp_path):
    """An adapter for a base model with 61 rows of padding, which training has dropped."""
    base = tiny.save_base(tmp_path / "base", vocab_size=tiny.VOCAB_SIZE + 61)
    model = tiny.load(base, torch.bfloat16)
    model.resize_token_embeddings(tiny.VOCAB_SIZE)
    lora = tiny.lora_config(target_modules=["embed_tokens", "lm_head", "o_proj"])
    as_if_trained(get_peft_model(model, lora)).save_pretrained(tmp_path / "adapter")
    return Folder(tmp_path / "adapter")


def test_an_embedding_with_fewer_rows_needs_0_36(shrunk):
    assert shrunk.outcome(vllm="0.36") == ("servable",)
    assert shrunk.outcome(vllm="0.35") == ("unservable", "new-vocabulary")


@pytest.mark.slow
@pytest.mark.sweep
def test_vllm_s_own_checks_and_loader_agree(shrunk, even_adapter):
    """The loader test asks the argument checks themselves, and so also finds what no record has."""
    smoke = Smoke("loader", python=systems.python_of("official"))
    assert shrunk.report(smoke=smoke).smoke.outcome == "passed"

    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 8, "prompt_lookup_max": 2})
    flags = f"--enable-lora --max-num-seqs 64 --max-num-batched-tokens 256 --speculative-config '{drafts}'"
    assert rules(even_adapter, flags) == ()
    report = even_adapter.report(smoke=smoke, vllm_args=flags)
    assert report.verdict == "unservable"
    assert "Its own check says: Consider increasing max_num_batched_tokens" in report.findings[0].message
