"""What both engines need of their flags."""

import pytest

from examples import cpu_vllm
from tests.support import sglang, tiny, vllm
from tests.support.adapters import save_adapter

# What differs from a model that can be split in three, what we say of it, and what vLLM's log says.
UNEVEN = {
    "heads": ({"num_attention_heads": 2, "num_key_value_heads": 1}, "2 attention heads", "must be divisible by tensor"),
    "shared heads": ({"num_key_value_heads": 2}, "2 key and value heads", "total_num_kv_heads"),
    "width": ({"intermediate_size": 128}, "intermediate size of 128", "AssertionError"),
    "vocabulary": ({"vocab_size": 300}, "padded to 320", "320 is not divisible by 3"),
}
EVEN = {"num_attention_heads": 6, "num_key_value_heads": 6, "intermediate_size": 96, "vocab_size": 384}


def adapter_on(folder, changes):
    return save_adapter(tiny.save_base(folder / "base", hidden_size=96, **EVEN | changes), folder / "adapter")


@pytest.mark.parametrize("case", UNEVEN)
@pytest.mark.parametrize(("argument", "flag"), [("vllm_args", "-tp"), ("sglang_args", "--tp-size")])
def test_a_model_that_cannot_be_split_between_the_gpus(tmp_path, argument, flag, case):
    changes, words, _ = UNEVEN[case]
    adapter = adapter_on(tmp_path, changes)
    assert adapter.outcome(**{argument: f"--enable-lora {flag} 2"}) == ("servable",)
    findings = adapter.report(**{argument: f"--enable-lora {flag} 3"}).findings
    if (argument, case) == ("sglang_args", "vocabulary"):  # SGLang pads it further
        assert findings == ()
    else:
        assert [(finding.rule, words in finding.message) for finding in findings] == [("invalid-flag", True)]


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("case", UNEVEN)
def test_vllm_does_not_start_with_such_a_model(tmp_path, case):
    changes, _, logged = UNEVEN[case]
    adapter_on(tmp_path, changes)
    command = ["vllm", "serve", str(tmp_path / "base"), "--enable-lora", "-tp", "3"]
    with pytest.raises(cpu_vllm.NotStartedError), vllm.engine(command, tmp_path):
        pass
    assert logged in (tmp_path / "vllm.log").read_text()


def test_the_printed_command_for_sglang_keeps_to_a_window_that_it_ignores(tmp_path):
    adapter = save_adapter(tiny.save_base(tmp_path / "base", "mistral", sliding_window=64), tmp_path / "adapter")
    argv = adapter.report(sglang=sglang.VERSION).serve.argv
    assert argv[argv.index("--context-length") + 1] == "64"
    assert adapter.outcome(sglang_args="--enable-lora --context-length 64") == ("servable",)
    assert adapter.outcome(sglang_args="--enable-lora --context-length 65") == ("unservable", "ignored-window")
    assert adapter.outcome(sglang_args="--enable-lora") == ("unservable", "ignored-window")


def test_a_release_of_sglang_between_two_records_passes_only_if_both_do(adapter):
    flags = "--enable-lora --tool-call-parser qwen25"  # 1.0 has dropped that name
    assert adapter.outcome(sglang="0.5.23", sglang_args=flags) == ("servable",)
    assert adapter.outcome(sglang="0.5.99", sglang_args=flags)[:2] == ("inconclusive", "unrecorded-version")
    assert adapter.outcome(sglang="0.5.99") == ("servable", "newer-version")
