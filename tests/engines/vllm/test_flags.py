import pytest

from servable_lora import UsageError


@pytest.mark.parametrize("text", ["--max-lora-rank 12", "--max-lora-rank", "--x 'open", "vllm serve m", "--model m"])
def test_bad_flags(text):
    with pytest.raises(UsageError):
        parse_flags(text)


def test_keys_and_tokens_are_dropped():
    flags = parse_flags("--api-key one two --enable-lora --hf_token=three --api four -tp 2")
    assert flags.argv == ("--enable-lora", "-tp", "2")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--lora-target-module o_proj", "--lora-target-modules o_proj"),
        ("--max_lora_r=8", "--max-lora-rank 8"),
        ("--hf-override {}", "--hf-overrides {}"),
        ("--enable-lora --disable-lora", "--enable-lora --no-enable-lora"),
        ("--no-disable-lora --language-model --max-loras 2", "--enable-lora --language-model-only --max-loras 2"),
    ],
)
def test_the_other_spellings_that_vllm_takes(typed, meant):
    assert parse_flags(typed) == parse_flags(meant)
    assert parse_flags(typed).argv == tuple(meant.split())
