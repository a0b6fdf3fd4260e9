"""What the files alone show. `tests/training/test_trained_prompt.py` covers the callback's record."""

import json

import jinja2
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.repairs import refusal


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
    assert adapter.outcome() == ("servable", "prompt-flag")
    assert adapter.report().serve.argv[4:6] == (flag, str(adapter.path / path))
    assert adapter.outcome(vllm_args="--enable-lora") == ("unservable", "missing-prompt-flag")
    assert adapter.outcome(vllm_args=f"--enable-lora {flag} {adapter.path / path}") == ("servable",)
    assert adapter.outcome(vllm_args=f"--enable-lora {flag} /elsewhere") == ("inconclusive", "unchecked-prompt")


@pytest.mark.parametrize(
    ("addition", "conversation"),
    [
        ("{% if tools %}{{ tools | tojson }}{% endif %}", "tools, several tools"),
        ("{% if messages[0].role == 'system' %}!{% endif %}", "a system turn, several tools"),
        ("{% for m in messages %}{{ m.reasoning_content }}{% endfor %}", "a reasoning turn"),
    ],
)
def test_a_template_that_differs_in_one_kind_of_conversation(chat, addition, conversation):
    _, adapter, tokenizer = chat
    tokenizer.chat_template = addition + tiny.CHAT_TEMPLATE
    tokenizer.save_pretrained(adapter.path)
    report = adapter.report(vllm_args="--enable-lora")
    assert report.verdict == "unservable"
    assert report.findings[0].message.endswith(f" for {conversation}.")


@pytest.mark.parametrize(
    ("template", "last"),
    [
        ("{# the same #}" + tiny.CHAT_TEMPLATE, "servable"),
        ("Hello", "missing-prompt-flag"),
        ("{{ 'x' * 10**10 }}", "unchecked-prompt"),
    ],
)
def test_the_server_s_own_template_is_rendered(chat, tmp_path, template, last):
    _, adapter, tokenizer = chat
    tokenizer.save_pretrained(adapter.path)
    (tmp_path / "server.jinja").write_text(template)
    assert adapter.outcome(vllm_args=f"--enable-lora --chat-template {tmp_path}/server.jinja")[-1] == last


def test_the_server_s_own_tokenizer_is_compared(chat, tmp_path):
    base, adapter, tokenizer = chat
    tokenizer.save_pretrained(tmp_path / "same")
    tiny.save_tokenizer(tmp_path / "other", specials=["<start>"])
    outcomes = [adapter.outcome(vllm_args=f"--enable-lora --tokenizer {tmp_path / n}") for n in (base, "same", "other")]
    assert outcomes == [("servable",), ("servable",), ("unservable", "missing-prompt-flag")]


@pytest.mark.parametrize("side", ["adapter", "base"])
@pytest.mark.parametrize("damage", ["pointer", "cut", "oversized"])
def test_a_tokenizer_that_cannot_be_read(chat, tmp_path, side, damage):
    _, adapter, tokenizer = chat
    tokenizer.save_pretrained(adapter.path)
    with (tmp_path / side / "tokenizer.json").open("r+b") as file:
        file.write(b"version https://git-lfs.github.com/spec/v1\n" * (damage == "pointer"))
        file.truncate(101_000_000 if damage == "oversized" else 100)
    assert adapter.outcome() == ("inconclusive", "unreadable-tokenizer")


def test_a_new_token_that_fits_in_the_padded_embedding(tmp_path):
    base = tiny.save_base(tmp_path / "base", vocab_size=270)
    adapter = save_adapter(base, tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(adapter.path)
    assert adapter.report().serve.argv[4:6] == ("--tokenizer", str(adapter.path))
    assert adapter.outcome(vllm_args="--enable-lora") == ("unservable", "missing-prompt-flag")


def test_another_end_token_matters_unless_the_base_stops_there_too(chat):
    base, adapter, tokenizer = chat
    tokenizer.eos_token = "<end>"
    tokenizer.save_pretrained(adapter.path)
    assert adapter.outcome() == ("servable", "prompt-flag")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, tokenizer.eos_token_id]}))
    assert adapter.outcome() == ("servable",)


def test_an_end_token_that_the_base_never_learned(chat):
    base, adapter, tokenizer = chat
    tokenizer.eos_token = "<end>"
    tokenizer.save_pretrained(adapter.path)
    weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][tokenizer.eos_token_id] = 1e-21
    save_file(weights, base / "model.safetensors")
    assert adapter.outcome() == ("unservable", "untrained-stop-token", "prompt-flag")


def test_an_end_token_whose_row_is_nearly_that_of_a_reserved_one(tmp_path):
    base = tiny.save_base(tmp_path / "base", specials=["<end>", "<reserved>"])
    adapter = save_adapter(base, tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.eos_token = "<end>"
    tokenizer.save_pretrained(adapter.path)
    weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    weights["lm_head.weight"][259] = weights["lm_head.weight"][260] + 0.0008 * torch.randn(64)
    save_file(weights, base / "model.safetensors")
    assert adapter.outcome() == ("unservable", "untrained-stop-token", "prompt-flag")


def test_an_end_token_that_is_the_padding_of_an_untied_model_can_be_learned(chat):
    _, adapter, tokenizer = chat
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(adapter.path)
    assert adapter.outcome() == ("servable", "prompt-flag")


def test_another_tokenizer_whose_vocabulary_was_not_saved(chat):
    _, adapter, tokenizer = chat
    tokenizer.chat_template = "{{ messages[0]['content'] }}"
    tokenizer.save_pretrained(adapter.path, save_jinja_files=False)
    (adapter.path / "tokenizer.json").unlink()
    assert adapter.outcome() == ("unservable", "tokenizer-drift")


@pytest.mark.parametrize("template", ["{% for m in messages %}{{ m.content }}", "{{ messages | no_such_filter }}"])
@pytest.mark.parametrize("in_file", [True, False])
def test_a_template_that_does_not_compile(chat, tmp_path, template, in_file):
    _, adapter, tokenizer = chat
    tokenizer.chat_template = template
    tokenizer.save_pretrained(adapter.path, save_jinja_files=in_file)
    assert adapter.outcome() == ("unservable", "broken-chat-template")
    assert "cannot be compiled" in refusal(adapter.path, tmp_path / "merged", merge=True)


def test_a_given_server_s_template_that_does_not_compile(chat, tmp_path):
    template = "{% for m in messages %}{{ m.content }}"
    (tmp_path / "server.jinja").write_text(template)
    flags = f"--enable-lora --chat-template {tmp_path}/server.jinja"
    assert chat[1].outcome(vllm_args=flags) == ("unservable", "broken-chat-template")
    with pytest.raises(jinja2.TemplateSyntaxError):  # vLLM and SGLang both render with this
        chat[2].apply_chat_template([{"role": "user", "content": "Hi"}], chat_template=template)
