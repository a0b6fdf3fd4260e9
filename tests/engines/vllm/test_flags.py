import codecs

import pytest

from servable_lora import UsageError
from servable_lora.engines.choice import EngineChoices
from servable_lora.engines.vllm import records
from servable_lora.engines.vllm.flag_classes import CLASSES, HARMLESS_VALUES


def argv(text):
    return " ".join(EngineChoices.of(vllm="0.35", vllm_args=text).first_engine().args)


def test_every_recorded_flag_has_a_class_and_no_other_has():
    recorded = {flag for version in records.KNOWN_VERSIONS for flag in records.flags(version)}
    assert sorted(recorded ^ CLASSES.keys()) == []
    assert HARMLESS_VALUES.keys() <= recorded


@pytest.mark.parametrize(
    "text", ["--max-lora-rank 12", "--max-lora-rank", "--x 'open", "vllm serve m", "--model m", "--config=a.yaml"]
)
def test_bad_flags(text):
    with pytest.raises(UsageError):
        argv(text)


def test_keys_and_tokens_are_dropped():
    assert argv("--api-key one two --enable-lora --hf_token=three --api four -tp 2") == "--enable-lora -tp 2"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--lora-target-module o_proj", "--lora-target-modules o_proj"),
        ("--max_lora_r=8", "--max-lora-rank 8"),
        ("--hf-override {}", "--hf-overrides {}"),
        ("--enable-lora --disable-lora", "--enable-lora --no-enable-lora"),
        ("--enable_lora --language-model --max-loras 2", "--enable-lora --language-model-only --max-loras 2"),
    ],
)
def test_the_other_spellings_that_vllm_takes(typed, meant):
    assert argv(typed) == meant


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
def test_a_config_file_is_read_as_flags_and_the_command_line_wins(adapter, tmp_path, start):
    config = tmp_path / "vllm.yaml"
    config.write_bytes(start + b"enable_lora: true\r\nmax-lora-rank: 1\r\napi-key: hush\r\nenforce-eager: false\r\n")
    assert argv(f"--config {config}") == "--enable-lora --max-lora-rank 1"
    assert adapter.outcome(vllm_args=f"--config {config}") == ("unservable", "missing-flag")
    assert adapter.outcome(vllm_args=f"--max-lora-rank 8 --config {config}") == ("servable",)
    assert adapter.outcome(vllm_args="--config /elsewhere/vllm.yaml") == ("inconclusive", "unchecked-flag")


@pytest.mark.parametrize("content", [b"api-key: hush: [", b"- a", b"\xff\xfe", b"a: 1\n" * 30_000])
def test_a_config_file_that_vllm_could_not_read_is_named_and_not_quoted(tmp_path, content):
    (tmp_path / "vllm.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=r"vllm\.yaml cannot be used") as error:
        argv(f"--config {tmp_path}/vllm.yaml")
    assert "hush" not in str(error.value)
