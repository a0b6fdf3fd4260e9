import pytest

from servable_lora.engines.vllm import records


@pytest.mark.parametrize("version", records.KNOWN_VERSIONS, ids=str)
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Qwen3Moe"])
def test_every_recorded_version_knows_the_common_architectures(version, family):
    layout = records.architecture(version, f"{family}ForCausalLM").layout
    assert layout.support(layout.served_name("model.layers.11.self_attn.k_proj")) == "applied"


def test_the_newest_record_covers_nine_in_ten_architectures():
    version = records.KNOWN_VERSIONS[-1]
    found = {name: records.architecture(version, name) for name in records.release(version).architectures}
    with_lora = {name: each for name, each in found.items() if each.lora is not False and not each.draft}
    unknown = [name for name, each in with_lora.items() if each.layout is None]
    known_to_have_it = [name for name in with_lora if found[name].lora]
    assert len({*unknown} & {*known_to_have_it}) <= 0.1 * len(known_to_have_it)


@pytest.mark.parametrize("version", records.KNOWN_VERSIONS[-5:], ids=str)
def test_kv_b_proj_takes_lora_only_where_the_model_calls_it(version):
    for name, support in [("MiniCPM3ForCausalLM", "applied"), ("DeepseekV32ForCausalLM", "ignored")]:
        assert records.architecture(version, name).layout.support("model.layers.0.self_attn.kv_b_proj") == support
