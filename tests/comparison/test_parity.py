"""Does parity pass what is right and catch what is wrong? `make sweep` prints the figures in the docs."""

import contextlib

import msgspec
import pytest
import torch
from peft import get_peft_model

from servable_lora.artifacts.evidence import Probe, Reference
from servable_lora.engines.vllm.client import VllmClient
from servable_lora.smoke.scripts import probe
from servable_lora.smoke.server_test import ServerTest
from tests.support import hub, tiny, vllm, zoo
from tests.support.adapters import Folder
from tests.support.checks import check_of

pytestmark = pytest.mark.slow

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EFFECTS = {"weak": 0.03, "strong": 1.5}


def without_odd_layers(adapter):
    return adapter.put({name: None for name in adapter.tensors if int(name.split("layers.")[1].split(".")[0]) % 2})


FAULTS = {
    "no effect": (lambda adapter: adapter.rename(".layers.", "._orig_mod.layers."), "no-effect"),
    "half the layers": (without_odd_layers, "differs"),
    "scale 1.25": (lambda adapter: adapter.configure(lora_alpha=1.25 * adapter.config["lora_alpha"]), "differs"),
    "scale 0.8": (lambda adapter: adapter.configure(lora_alpha=0.8 * adapter.config["lora_alpha"]), "differs"),
}


def trained(network, ids, effect):
    """With a random update, of about this effect on the probe."""
    torch.manual_seed(0)
    model = get_peft_model(network, tiny.lora_config()).eval()
    factors = [parameter.data for name, parameter in model.named_parameters() if "lora_B" in name]
    base = probe.at_tokens(probe.predictions(model, ids, "cpu"), ids)
    for factor in factors:
        factor.normal_(std=0.01)
    for _ in range(4):
        found = (probe.at_tokens(probe.predictions(model, ids, "cpu"), ids) - base).square().mean().sqrt()
        for factor in factors:
            factor *= min(effect / found, 4)
    return model


def with_other_weights(network):
    """As far off as a fine-tuned sibling of the base, and not merely a random one."""
    torch.manual_seed(1)
    for parameter in network.parameters():
        parameter.data += 0.15 * parameter.std() * torch.randn_like(parameter) if parameter.ndim == 2 else 0
    return network


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[] if (name, dtype) == ("llama", "float32") else [pytest.mark.sweep])
        for name in ("llama", "qwen3", "gemma3_text", REAL)
        for dtype in ("float32", "bfloat16")
    ],
)
def test_a_sound_adapter_passes_and_every_fault_is_caught(name, dtype, request, tmp_path):
    with contextlib.ExitStack() as stack:
        if (name, dtype) == ("llama", "float32"):
            base = request.getfixturevalue("base")
            engine = request.getfixturevalue("engine")
        else:
            base = hub.download(name) if name == REAL else zoo.save(name, tmp_path / "base")
            command = ["vllm", "serve", str(base), "--enable-lora", "--dtype", dtype]
            engine = stack.enter_context(vllm.engine(command, tmp_path))
        trial = ServerTest(VllmClient(engine.url, None, lambda: 300, is_shared=False), tmp_path)
        ids = trial.probe_ids()

        def outcome(adapter, model):
            recorded = model if isinstance(model, Probe) else record(model)
            return trial.run(check_of(adapter.path), Reference(recorded))

        def record(model):
            return msgspec.convert(probe.record(model, "default", ids, "cpu"), Probe)

        got = {}
        want = {}
        for strength, effect in EFFECTS.items():
            model = trained(tiny.load(base), ids, effect)
            model.save_pretrained(tmp_path / strength)
            sound = Folder(tmp_path / strength)
            recorded = record(model.to(getattr(torch, dtype)))
            results = {"sound": outcome(sound, recorded)}
            for fault, (damage, _) in FAULTS.items():
                results[fault] = outcome(damage(sound.copy(tmp_path / f"{strength} {fault}")), recorded)
            results["other base"] = outcome(sound, with_other_weights(model))
            got |= {(strength, case): (result.outcome, result.evidence) for case, result in results.items()}
            expected = {"sound": "passed", "other base": "other-base"} | {
                key: value[1] for key, value in FAULTS.items()
            }
            want |= {(strength, case): (result, "parity") for case, result in expected.items()}
            slopes = " | ".join(f"{r.parity.slope:.2f}" if r.parity else r.outcome for r in results.values())
            first = results["sound"].parity
            print(f"| {name} | {dtype} | {strength} | {first.floor:.2g} | {first.gain:.0f} | {slopes} |")
    assert got == want
