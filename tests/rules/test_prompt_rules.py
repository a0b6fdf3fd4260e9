"""What the files alone show. `tests/training/test_prompt.py` covers the callback's record."""

import json

import pytest
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.adapters import save_adapter


@pytest.fixture
def chat(tmp_path):
    base = tiny.save_base(tmp_path / "base", specials=["<end>"])
    return base, save_adapter(base, tmp_path / "adapter"), transformers.AutoTokenizer.from_pretrained(base)


def test_the_base_s_own_tokenizer_is_no_drift(chat):
    _, adapter, tokenizer = chat
    tokenizer.save_pretrained(adapter.path)
    template = adapter.path / "chat_template.jinja"
    template.write_bytes(template.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert adapter.outcome() == ("servable",)


@pytest.mark.parametrize(
    ("in_file", "flag", "path"), [(1, "--chat-template", "chat_template.jinja"), (0, "--tokenizer", "")]
)
def test_another_template_goes_into_the_command(chat, in_file, flag, path):
    _, adapter, tokenizer = chat
    tokenizer.chat_template = "{{ messages[0]['content'] }}"
    tokenizer.save_pretrained(adapter.path, save_jinja_files=bool(in_file))
    assert adapter.outcome() == ("servable", "tokenizer-drift")
    assert adapter.report().serve.argv[4:6] == (flag, str(adapter.path / path))
    assert adapter.outcome(vllm_args="--enable-lora") == ("servable", "missing-prompt-flag")
    assert adapter.outcome(vllm_args=f"--enable-lora {flag} x") == ("servable",)


def test_another_end_token_matters_unless_the_base_stops_there_too(chat):
    base, adapter, tokenizer = chat
    tokenizer.eos_token = "<end>"
    tokenizer.save_pretrained(adapter.path)
    assert adapter.outcome() == ("servable", "tokenizer-drift")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, tokenizer.eos_token_id]}))
    assert adapter.outcome() == ("servable",)


def test_an_end_token_that_the_base_never_learned(chat):
    base, adapter, tokenizer = chat
    tokenizer.eos_token = "<end>"
    tokenizer.save_pretrained(adapter.path)
    weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][tokenizer.eos_token_id] = 1e-21
    save_file(weights, base / "model.safetensors")
    assert adapter.outcome() == ("servable", "tokenizer-drift", "untrained-stop-token")
