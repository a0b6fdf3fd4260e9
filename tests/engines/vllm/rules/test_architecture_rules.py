import json
import shutil

import transformers

from tests.differential import samples
from tests.support import tiny, wider_zoo, zoo
from tests.support.adapters import Q_A, save_adapter


def test_an_architecture_without_lora(tmp_path):
    adapter = save_adapter(tiny.save_base(tmp_path / "base", "bloom"), tmp_path / "adapter")
    assert adapter.outcome() == ("unservable", "unsupported-architecture")


def test_an_unknown_architecture(adapter, base, tmp_path):
    other = shutil.copytree(base, tmp_path / "base")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"architectures": ["NovelForCausalLM"]}))
    assert adapter.outcome(base=other) == ("inconclusive", "unknown-architecture")
    assert adapter.rename("model.layers", "model._orig_mod.layers").outcome(base=other)[1] == "unmatched-module"


def test_keys_that_are_also_values(tmp_path):
    base = zoo.save("gemma4_text", tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter")
    assert adapter.outcome(vllm="0.33") == ("unservable", "shared-key-value")
    assert adapter.outcome(vllm="0.34") == ("servable",)
    assert save_adapter(base, tmp_path / "sliding", layers_to_transform=[0], target_modules=["k_proj"]).outcome(
        vllm="0.33"
    ) == ("servable",)


def test_a_version_before_the_records(adapter):
    assert adapter.outcome(vllm="0.8.5") == ("inconclusive", "unknown-architecture")


def test_a_real_four_bit_base(adapter, base, tmp_path):
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    tiny.load(base, quantization_config=four_bits, device_map="cpu").save_pretrained(tmp_path / "nf4")
    assert adapter.outcome(base=tmp_path / "nf4", vllm="0.26") == ("servable",)
    assert adapter.outcome(base=tmp_path / "nf4", vllm="0.35") == ("inconclusive", "unknown-quantization")
    adapter.put({Q_A: adapter.tensors[Q_A][:, :32]})
    assert adapter.outcome(base=tmp_path / "nf4", vllm="0.26") == ("unservable", "shape-mismatch")


def test_a_vocabulary_too_large_for_lora_on_the_head(tmp_path):
    sizes = {"vocab_size": 260_000, "hidden_size": 4, "num_attention_heads": 1, "tie_word_embeddings": True}
    adapter = save_adapter(tiny.save_base(tmp_path / "base", **sizes), tmp_path / "adapter")
    assert adapter.outcome(vllm="0.34") == ("unservable", "large-vocabulary")
    assert adapter.outcome(vllm="0.35") == ("servable",)


def test_a_tower_needs_a_flag_unless_its_update_is_zero(tmp_path):
    kinds = samples.NEEDS_IMAGES
    multimodal = next(samples.make(zoo.save("smolvlm", tmp_path / "base"), tmp_path, kinds)).adapter
    assert multimodal.outcome() == ("servable", "tower-lora")
    assert "--enable-tower-connector-lora" in multimodal.report().serve.argv
    assert multimodal.outcome(vllm_args="--enable-lora") == ("unservable", "missing-flag")
    multimodal.put({name: tensor * 0 for name, tensor in multimodal.tensors.items() if samples.TOWER.search(name)})
    assert multimodal.outcome(vllm_args="--enable-lora") == ("servable", "zero-tensor")
    assert multimodal.outcome(vllm_args="--enable-lora --language-model-only")[:2] == ("unservable", "missing-flag")


def test_llama_4_s_queries_and_keys(tmp_path):
    base = wider_zoo.save("llama4_text", tmp_path / "base")
    assert save_adapter(base, tmp_path / "q", target_modules=["q_proj"]).outcome()[:2] == (
        "unservable",
        "reordered-rows",
    )
    assert save_adapter(base, tmp_path / "v", target_modules=["v_proj"]).outcome() == ("servable",)


def test_a_latent_size_for_which_vllm_has_no_kernel(tmp_path):
    base = tiny.save_base(tmp_path / "base", "youtu", **wider_zoo.TEXT["youtu"] | {"kv_lora_rank": 32})
    assert save_adapter(base, tmp_path / "o", target_modules=["o_proj"]).outcome() == (
        "inconclusive",
        "unusual-latent-size",
    )
