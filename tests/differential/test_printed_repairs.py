"""Every kind of broken adapter on every architecture: the repair command that `verify` prints must work."""

import pytest

from servable_lora import fix, verify
from tests.differential import samples
from tests.support import zoo
from tests.support.repairs import printed_repair, run_printed_repair

pytestmark = pytest.mark.slow

SAMPLE = ["llama", "qwen3-tied", "gemma3", "qwen3_moe"]
ARCHITECTURES = [pytest.param(name, marks=[pytest.mark.sweep] * (name not in SAMPLE)) for name in zoo.NAMES]


@pytest.mark.parametrize("version", ["0.35", pytest.param("0.31", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_command_is_printed_exactly_where_fix_can_help_and_its_result_is_servable(
    architecture, version, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    base = zoo.save(architecture, tmp_path / "base")
    kinds = samples.kinds_for(architecture, engine=True) | samples.kinds_for(architecture, engine=False)
    kinds["pissa of another base"] = ({"init_lora_weights": "pissa"}, None)
    repaired = set()
    missed = set()
    for sample in samples.make(base, tmp_path, kinds):
        call = (sample.adapter.path, "--vllm", version)
        if sample.adapter.report(vllm=version).verdict != "unservable":
            assert printed_repair(*call) is None
        elif printed_repair(*call):
            assert verify(run_printed_repair(*call)[1]).verdict == "servable", sample.name
            repaired.add(sample.name)
        elif fix(sample.adapter.path, out=tmp_path / f"tried {sample.name}", vllm=version).verdict == "servable":
            missed.add(sample.name)
    assert missed == set()
    assert {"compiled", "adapter's name", "dora", "saved norm", "pissa"} <= repaired
