import pytest

from servable_lora.engines.vllm.records import KNOWN_VERSIONS
from tests.support.adapters import save_adapter


@pytest.mark.parametrize(
    ("lora", "prefix", "last", "later"),
    [
        ({"use_rslora": True}, "base_model.model.", "0.6.3", "0.8.5"),
        ({}, "", "0.6.3", "0.8.5"),
        ({}, "base_model.model." * 2, "0.6.3", "0.8.5"),
        ({"r": 128}, "base_model.model.", "0.4.2", "0.6.3"),
        ({"target_modules": ".*q_proj"}, "base_model.model.", "0.4.2", "0.6.3"),
    ],
)
def test_a_known_failure_is_named_and_the_rest_is_inconclusive(base, tmp_path, lora, prefix, last, later):
    adapter = save_adapter(base, tmp_path, **lora).rename("base_model.model.", prefix)
    assert adapter.outcome(vllm=last) == ("unservable", "old-version", "unknown-architecture")
    assert adapter.outcome(vllm=later) == ("inconclusive", "unknown-architecture")


def test_embedding_copies_need_0_12(base, tmp_path):
    adapter = save_adapter(base, tmp_path, target_modules=["embed_tokens"])
    assert adapter.outcome(vllm="0.11.2") == ("unservable", "old-version")
    assert adapter.outcome(vllm="0.12.0") == ("servable",)


def test_a_later_version_is_judged_as_the_newest_known(adapter):
    assert adapter.outcome(vllm="0.99") == ("servable", "newer-version")
    assert adapter.outcome(vllm="0.35.2rc1") == ("servable",)


def test_every_minor_release_has_a_record():
    assert [version.minor for version in KNOWN_VERSIONS] == list(range(11, KNOWN_VERSIONS[-1].minor + 1))


def test_a_version_between_two_records_passes_only_if_both_agree(base, tmp_path):
    adapter = save_adapter(base, tmp_path, target_modules=["q_proj"])
    assert adapter.outcome(vllm="0.20.0") == ("servable",)
    server = {"vllm_args": "--enable-lora --lora-target-modules q_proj"}  # which selects qkv_proj from 0.20.2 on
    outcomes = [adapter.outcome(vllm=version, **server)[-1] for version in ("0.19.1", "0.20.0", "0.20.2")]
    assert outcomes == ["excluded-module", "unrecorded-version", "servable"]
