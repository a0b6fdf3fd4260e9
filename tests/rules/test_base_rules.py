import json
import shutil

import pytest
import transformers

from tests.support import tiny
from tests.support.adapters import Folder, as_if_trained, save_adapter

COPY = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.mark.parametrize("name", [None, "/on/another/machine", "acme/not-in-the-cache"])
def test_without_the_base_there_is_no_verdict(adapter, base, name):
    adapter.configure(base_model_name_or_path=name)
    assert adapter.outcome() == ("inconclusive", "unknown-base")
    assert adapter.outcome(base=base) == ("servable",)


def test_a_broken_adapter_is_broken_without_the_base_too(adapter):
    adapter.configure(base_model_name_or_path=None, lora_alpha=0)
    assert adapter.outcome() == ("unservable", "zero-update", "unknown-base")


def test_resized_embeddings(base, tmp_path):
    model = as_if_trained(tiny.lora_model(base))
    model.resize_token_embeddings(264, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert Folder(tmp_path).outcome() == ("unservable", "new-vocabulary")


def test_new_tokens_whose_embeddings_were_dropped(adapter, base):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.save_pretrained(adapter.path)
    assert adapter.outcome() == ("servable",)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(adapter.path)
    assert adapter.outcome() == ("unservable", "new-vocabulary")


@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_copy_must_equal_the_base_s(tmp_path, tied):
    base = tiny.save_base(tmp_path / "base", tie_word_embeddings=tied)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=["embed_tokens", "lm_head"])
    assert adapter.outcome() == ("servable",)
    assert adapter.put({COPY: adapter.tensors[COPY] * 1.1}).outcome() == ("unservable", "changed-embedding")


def test_a_base_whose_config_alone_is_quantized(adapter, base, tmp_path):
    config = shutil.copytree(base, tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    assert adapter.outcome(base=config.parent) == ("inconclusive", "unquantized-base")


def test_a_base_whose_config_has_another_vocabulary_size(adapter, base, tmp_path):
    config = shutil.copytree(base, tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 258}))
    assert adapter.outcome(base=config.parent) == ("inconclusive", "base-vocab-size")


def test_an_adapter_given_as_the_base(adapter):
    assert adapter.outcome(base=adapter.path) == ("unservable", "adapter-as-base")


def test_vllm_s_old_file_of_new_tokens(adapter):
    (adapter.path / "new_embeddings.safetensors").touch()
    assert adapter.outcome() == ("unservable", "new-vocabulary")


@pytest.mark.parametrize("ending", ["-bnb-4bit", "-unsloth-bnb-4bit"])
def test_a_4_bit_copy_as_the_base(adapter, base, ending):
    adapter.configure(base_model_name_or_path=f"unsloth/Tiny-1B{ending}")
    (finding,) = (each for each in adapter.report().findings if each.rule == "four-bit-base")
    assert "--base unsloth/Tiny-1B," in finding.remedy
    assert adapter.outcome(base=base) == ("servable", "quantized-training")
