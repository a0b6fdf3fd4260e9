import pytest

from servable_lora.engines.vllm import records


@pytest.mark.parametrize("version", records.KNOWN_VERSIONS, ids=str)
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Qwen3Moe"])
def test_every_recorded_version_knows_the_common_architectures(version, family):
    layout = records.architecture(version, f"{family}ForCausalLM").layout
    assert layout.support(layout.served_name("model.layers.11.self_attn.k_proj")) == "applied"
