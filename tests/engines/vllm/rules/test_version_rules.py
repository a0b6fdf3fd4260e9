import pytest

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


def test_embedding_copies_need_0_13(base, tmp_path):
    adapter = save_adapter(base, tmp_path, target_modules=["embed_tokens"])
    assert adapter.outcome(vllm="0.11.2") == ("unservable", "old-version")
    assert adapter.outcome(vllm="0.13.0") == ("servable",)


def test_a_later_version_is_judged_as_the_newest_known(adapter):
    assert adapter.outcome(vllm="0.99") == ("servable", "newer-version")
    assert adapter.outcome(vllm="0.35.2rc1") == ("servable",)


def test_a_version_between_the_records_is_judged_as_the_one_before(adapter):
    assert adapter.outcome(vllm="0.22") == ("servable", "newer-version")
    assert "checked for 0.19.1" in adapter.report(vllm="0.22").findings[0].message
