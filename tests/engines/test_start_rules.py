"""What both engines need of their flags."""

import pytest

from examples import cpu_vllm
from tests.support import sglang, tiny, vllm
from tests.support.adapters import save_adapter

UNEVEN = [(2, 1, 3, "2 attention heads"), (6, 2, 3, "2 key and value heads")]


def adapter_on(folder, heads, shared):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": shared, "hidden_size": 96, "intermediate_size": 96}
    return save_adapter(tiny.save_base(folder / "base", **sizes), folder / "adapter")


@pytest.mark.parametrize(("heads", "shared", "gpus", "words"), UNEVEN)
@pytest.mark.parametrize(("argument", "flag"), [("vllm_args", "-tp"), ("sglang_args", "--tp-size")])
def test_heads_that_cannot_be_split_between_the_gpus(tmp_path, argument, flag, heads, shared, gpus, words):
    adapter = adapter_on(tmp_path, heads, shared)
    assert adapter.outcome(**{argument: f"--enable-lora {flag} 2"}) == ("servable",)
    (finding,) = adapter.report(**{argument: f"--enable-lora {flag} {gpus}"}).findings
    assert finding.rule == "invalid-flag"
    assert words in finding.message


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("heads", "shared", "gpus", "_"), UNEVEN)
def test_vllm_does_not_start_with_them(tmp_path, heads, shared, gpus, _):
    adapter_on(tmp_path, heads, shared)
    command = ["vllm", "serve", str(tmp_path / "base"), "--enable-lora", "-tp", str(gpus)]
    with pytest.raises(cpu_vllm.NotStartedError), vllm.engine(command, tmp_path):
        pass
    log = (tmp_path / "vllm.log").read_text()
    assert "must be divisible by tensor parallel size" in log or "total_num_kv_heads" in log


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
