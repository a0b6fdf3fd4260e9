import pytest
from packaging.version import Version

from servable_lora import UsageError
from servable_lora.artifacts.manifest import EngineRecord
from servable_lora.artifacts.versions import parse_version
from servable_lora.engines.choice import EngineChoice
from servable_lora.engines.vllm import records


def test_the_target_is_the_given_the_smoke_test_s_the_manifest_s_the_installed_or_the_newest(monkeypatch, tmp_path):
    given = Version("0.30.0")
    smoked = Version("0.31.0")
    recorded = EngineRecord("0.32.0", "given", None)
    assert EngineChoice("vllm").engine().version == records.KNOWN_VERSIONS[-1]
    for name, content in [("vllm/__init__.py", ""), ("vllm-0.dist-info/METADATA", "Version: 0.33.1+cu130")]:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(content)
    monkeypatch.syspath_prepend(tmp_path)
    assert str(EngineChoice("vllm").engine().version) == "0.33.1+cu130"
    assert EngineChoice("vllm").engine(recorded).version == Version("0.32.0")
    assert EngineChoice("vllm", smoke_version=smoked).engine(recorded).version == smoked
    assert EngineChoice("vllm", version=given, smoke_version=smoked).engine(recorded).version == given


@pytest.mark.parametrize("text", ["latest", "", "35", 0.3])
def test_a_bad_version(text):
    with pytest.raises(UsageError, match="not a version of vLLM"):
        parse_version(text, "vLLM")
