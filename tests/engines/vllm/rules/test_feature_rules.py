import pytest

from tests.support.adapters import save_adapter


@pytest.mark.parametrize(
    ("lora", "rule"),
    [
        ({"use_dora": True}, "unsupported-feature"),
        ({"lora_bias": True}, "unsupported-feature"),
        ({"bias": "all"}, "unsupported-feature"),
        ({"alora_invocation_tokens": [5, 6]}, "unsupported-feature"),
        ({"init_lora_weights": "pissa"}, "needs-conversion"),
        ({"init_lora_weights": "olora"}, "needs-conversion"),
        ({"trainable_token_indices": [4]}, "needs-conversion"),
        ({"modules_to_save": ["lm_head"]}, "saved-module"),
    ],
)
def test_what_peft_saves_gives_one_finding(base, tmp_path, lora, rule):
    assert save_adapter(base, tmp_path, **lora).outcome() == ("unservable", rule)


@pytest.mark.parametrize("lora", [{"use_rslora": True}, {"init_lora_weights": "gaussian"}, {"layers_to_transform": 1}])
def test_harmless_settings(base, tmp_path, lora):
    assert save_adapter(base, tmp_path, target_modules=["q_proj"], **lora).outcome() == ("servable",)


def test_patterns_need_0_32_unless_they_keep_the_scale(base, tmp_path):
    adapter = save_adapter(base, tmp_path, rank_pattern={"q_proj": 4})
    assert adapter.outcome(vllm="0.32") == ("servable",)
    assert adapter.outcome(vllm="0.31") == ("unservable", "needs-conversion")
    assert adapter.configure(alpha_pattern={"q_proj": 8}).outcome(vllm="0.31") == ("servable",)


def test_an_init_that_vllm_does_not_know_is_rejected_from_0_32(adapter):
    adapter.configure(init_lora_weights="nora")
    assert adapter.outcome(vllm="0.31") == ("servable",)
    assert adapter.outcome(vllm="0.32") == ("unservable", "needs-conversion")


@pytest.mark.parametrize(
    ("fields", "rule"),
    [({"use_something_new": True}, "unknown-feature"), ({"task_type": "SEQ_CLS"}, "pooling-task")],
)
def test_what_is_not_checked_is_not_passed(adapter, fields, rule):
    assert adapter.configure(**fields).outcome() == ("inconclusive", rule)


@pytest.mark.parametrize(
    ("init", "version", "effect"),
    [("pissa", "0.31", "wrong answers"), ("pissa", "0.32", "rejects it"), ("lora_ga", "0.32", "wrong answers")],
)
def test_the_finding_says_what_this_version_does_with_a_changed_base(adapter, init, version, effect):
    assert effect in adapter.configure(init_lora_weights=init).report(vllm=version).findings[0].message


@pytest.mark.parametrize("engine", [{"vllm": "0.31"}, {"sglang": "1.0.1"}])
def test_an_init_that_nobody_knows_may_have_changed_the_base(adapter, engine):
    assert adapter.configure(init_lora_weights="svd_next").outcome(**engine) == (
        "inconclusive",
        "unknown-initialization",
    )
