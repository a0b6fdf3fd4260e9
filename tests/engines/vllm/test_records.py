import pytest

from servable_lora.engines.vllm import records
from tests.support import systems


@pytest.mark.parametrize("version", records.KNOWN_VERSIONS, ids=str)
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Qwen3Moe"])
def test_every_recorded_version_knows_the_common_architectures(version, family):
    layout = records.architecture(version, f"{family}ForCausalLM").layout
    assert layout.support(layout.served_name("model.layers.11.self_attn.k_proj")) == "applied"


def test_the_newest_record_covers_nine_in_ten_architectures_and_the_docs_name_the_rest():
    version, page = records.KNOWN_VERSIONS[-1], (systems.ROOT / "docs/support.md").read_text()
    found = {name: records.architecture(version, name) for name in records.release(version).architectures}
    with_lora = {name: each for name, each in found.items() if each.lora is not False and not each.draft}
    unknown = [name for name, each in with_lora.items() if each.layout is None]
    assert len(unknown) <= 0.1 * len(with_lora)
    assert [name for name in unknown if f"`{name}`" not in page] == []
