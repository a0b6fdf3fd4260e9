"""Parity on models and faults that its limits were not set on. `make sweep` prints the figures in the docs."""

import copy

import msgspec
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from servable_lora.artifacts.evidence import Probe, Reference
from servable_lora.comparison import parity
from servable_lora.engines import registry
from servable_lora.engines.vllm.client import VllmClient
from servable_lora.smoke.scripts import probe
from servable_lora.smoke.server_test import ServerTest
from tests.support import hub, pooling, vllm, zoo
from tests.support.adapters import Folder
from tests.support.checks import check_of

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

CLASSES = {
    "generate": (transformers.AutoModelForCausalLM, "CAUSAL_LM"),
    "classify": (transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
    "embed": (transformers.AutoModel, "FEATURE_EXTRACTION"),
}
CASES = [
    ("phi", "generate", "float32"),
    ("granite", "generate", "bfloat16"),
    ("olmo2", "generate", "bfloat16"),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", "generate", "bfloat16"),
    ("qwen2", "classify", "bfloat16"),
    ("mistral", "embed", "bfloat16"),
    ("sentence-transformers/all-MiniLM-L6-v2", "embed", "float32"),
]
ALWAYS_CAUGHT = {"float32": 0.1, "bfloat16": 0.3}
"""The size of a fault is how far it moves the output, as a share of the adapter's whole effect."""


def factors(model):
    return [parameter.data for name, parameter in model.named_parameters() if "lora_B" in name]


def lost(every):
    return lambda found: [factor.zero_() for factor in found[len(found) // 2 :: every]]


def noisy(share):
    return lambda found: [factor.add_(share * factor.std() * torch.randn_like(factor)) for factor in found]


def exchanged(found):
    other = next(factor for factor in found[1:] if factor.shape == found[0].shape)
    first = found[0].clone()
    found[0].copy_(other), other.copy_(first)


FAULTS = {
    **{f"noise {share}": noisy(share) for share in (0.02, 0.04, 0.08, 0.16, 0.32)},
    **{f"scale {by}": lambda found, by=by: [factor.mul_(by) for factor in found] for by in (1.03, 1.07, 1.15, 0.9)},
    "one module lost": lost(10**6),
    "some modules lost": lost(3),
    "two modules exchanged": exchanged,
    "one module's rows rotated": lambda found: found[-1].copy_(found[-1].roll(1, 0)),
    "one rank lost": lambda found: [factor[:, 0].zero_() for factor in found],
}


def with_update(base, task):
    torch.manual_seed(0)
    model_class, task_type = CLASSES[task]
    network = model_class.from_pretrained(base, dtype=torch.float32)
    targets = ["query", "value", "output.dense"] if network.config.model_type == "bert" else "all-linear"
    model = get_peft_model(network, LoraConfig(task_type=task_type, target_modules=targets)).eval()
    for factor in factors(model):
        factor.normal_(std=0.003)
    return model


def saved(model, task, folder):
    model.save_pretrained(folder)
    if task == "embed":
        pooling.with_steps(folder, "mean")
    return Folder(folder).configure(modules_to_save=["score"] if task == "classify" else None)


@pytest.mark.parametrize(("name", "task", "dtype"), CASES)
def test_the_sound_adapter_passes_and_every_large_fault_is_caught(name, task, dtype, tmp_path):
    base = hub.download(name) if "/" in name else zoo.save(name, tmp_path / "base")
    model = with_update(base, task)
    sound = check_of(saved(model, task, tmp_path / "sound").path, vllm=vllm.VERSION)
    flags = [*registry.launcher_for(sound.engine).required_flags([sound]), "--dtype", dtype]
    with vllm.engine(["vllm", "serve", str(base), *flags], tmp_path) as engine:
        trial = ServerTest(VllmClient(engine.url, None, lambda: 300, is_shared=False), tmp_path, dtype == "float32")
        ids = trial.probe_ids()
        options = {"task": task, "lengths": parity.beginnings(ids), "pooling": "MEAN"}

        def output():
            return probe.outputs(model, ids, "cpu", **options)

        trained = output()
        values = [factor.clone() for factor in factors(model)]
        recorded = probe.record(copy.deepcopy(model).to(getattr(torch, dtype)), "default", ids, "cpu", **options)
        reference = Reference(msgspec.convert(recorded, Probe))
        result = trial.run(sound, reference)
        assert result.outcome == "passed"
        assert result.evidence == "parity"

        sizes = {True: {}, False: {}}
        effect = None
        for fault, damage in {"all lost": lambda found: [factor.zero_() for factor in found], **FAULTS}.items():
            damage(factors(model))
            moved = (output() - trained).norm().item()
            effect = effect or moved
            check = check_of(saved(model, task, tmp_path / fault).path, vllm=vllm.VERSION)
            sizes[trial.run(check, reference).outcome != "passed"][fault] = moved / effect
            for factor, value in zip(factors(model), values, strict=True):
                factor.copy_(value)
    caught = sizes[True]
    missed = sizes[False]
    print(f"| {name} | {task} | {dtype} | {min(caught.values()):.0%} | {max(missed.values(), default=0):.0%} |", missed)
    assert {fault: size for fault, size in missed.items() if size > ALWAYS_CAUGHT[dtype]} == {}
