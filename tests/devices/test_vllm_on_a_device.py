"""vLLM's kernels and its engine on one GPU, and the same under Triton's interpreter and in the CPU build."""

import pytest
import torch
from peft.tuners.lora import LoraLayer

from servable_lora import Smoke, verify
from servable_lora.smoke import host_checks
from tests.differential import samples
from tests.support import devices, systems, tiny, zoo
from tests.support.adapters import as_if_trained

pytestmark = pytest.mark.slow

TWIN = pytest.param("cpu", marks=pytest.mark.sweep)


@pytest.mark.parametrize("device", [TWIN, devices.GPU])
def test_the_kernels_add_what_peft_adds(base, device, tmp_path):
    python = devices.vllm_python(device, "official")
    dtype = torch.float16 if device == "cpu" else torch.bfloat16  # the interpreter has no bfloat16
    model = as_if_trained(tiny.lora_model(base, r=8, use_rslora=True)).eval()
    model.save_pretrained(tmp_path / "adapter")
    layers = {name: layer for name, layer in model.base_model.model.named_modules() if isinstance(layer, LoraLayer)}
    inputs = {name: torch.randn(6, layer.in_features).to(dtype) for name, layer in layers.items()}
    torch.save(inputs, tmp_path / "inputs")
    command = [
        python,
        systems.ROOT / "tests/devices/lora_kernels.py",
        *(tmp_path / n for n in ("adapter", "inputs", "out")),
    ]
    systems.finish(systems.start(command, tmp_path / "log", **devices.variables(device)), tmp_path / "log")

    for name, got in torch.load(tmp_path / "out").items():
        want = layers[name](inputs[name].float()) - layers[name].base_layer(inputs[name].float())
        assert (got - want)[1::2].norm() < 0.02 * want[1::2].norm(), name
        assert not got[::2].any(), name


@pytest.mark.parametrize(
    ("device", "architecture", "kinds"),
    [
        pytest.param("cpu", "llama", ["plain"], marks=pytest.mark.sweep),
        pytest.param("cuda", "llama", ["plain", "head"], marks=pytest.mark.gpu),
        pytest.param("cuda", "olmoe", ["per expert"], marks=pytest.mark.gpu),  # the CPU build has no LoRA on experts
    ],
)
def test_the_host_is_sound_and_the_engine_shows_parity(device, architecture, kinds, tmp_path, monkeypatch):
    python = str(devices.vllm_python(device, "vllm"))
    base = zoo.save(architecture, tmp_path / "base")
    known = samples.ANY_MODEL | samples.MIXTURE
    paths = [each.adapter.path for each in samples.make(base, tmp_path, {kind: known[kind] for kind in kinds})]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices.variables(device).get("CUDA_VISIBLE_DEVICES", ""))
    assert not [check for check in host_checks.examine(python) if check.status == "problem"]
    report = verify(paths, smoke=Smoke("engine", python=python))
    assert [(each.verdict, each.evidence) for each in report.adapters] == [("servable", "parity")] * len(kinds), report
