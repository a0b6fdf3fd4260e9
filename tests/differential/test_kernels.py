"""The verdicts and repairs, held against a forward pass through the official vLLM's GPU LoRA kernels."""

import json

import pytest
import torch

from servable_lora import fix
from tests.differential import samples
from tests.support import systems, tiny, zoo

pytestmark = pytest.mark.slow

VERSION = "0.35"
SCRIPT = systems.ROOT / "tests/support/kernels.py"
SERVER = "--enable-lora --max-lora-rank 16 --enable-lora-embedding-modules"
KINDS = ["plain", "embedding", "head", "patterns", "compiled", "text names", *samples.MIXTURE, *samples.ROUTER]
SAMPLE = {"olmoe": ["router", "per expert", "fused, gate and up alone"]}
TOLERANCE = 0.02
"""Of the adapter's effect. In float16, rounding can change a router's choice, so experts get five times that."""


def compare(kinds_by_architecture, folder):
    """For each adapter, and for what `fix` makes of it: the verdict, and how far vLLM is from the trained model."""
    jobs, expected = [], []
    for name, wanted in kinds_by_architecture.items():
        base, rows = zoo.save(name, folder / name / "base"), []
        server = {"vllm": VERSION, "vllm_args": SERVER + " --language-model-only" * (name in zoo.MULTIMODAL)}
        kinds = {kind: how for kind, how in samples.kinds_for(name, engine=True).items() if kind in wanted}
        if name == "gpt_oss":  # the samples split gate and up into halves, and this model interleaves them
            kinds = {kind: how for kind, how in kinds.items() if not kind.startswith("per expert")}
        for sample in samples.make(base, folder / name, kinds):
            path, out = sample.adapter.path, folder / name / f"fixed {sample.name}"
            rows.append((sample.name, path, verdict := sample.adapter.report(**server).verdict, sample))
            if verdict != "servable" and fix(path, out=out, **server).verdict == "servable":
                rows.append((f"{sample.name}, fixed", out, "servable", sample))
        options = {"enable_lora_embedding_modules": True, "language_model_only": name in zoo.MULTIMODAL}
        adapters = [{"path": str(row[1])} for row in rows]
        jobs.append({"model": str(base), "options": options, "tokens": tiny.PROBE, "adapters": adapters})
        expected.append((name, tiny.log_probabilities(zoo.load(base)), rows))
    (folder / "request").write_text(json.dumps(jobs))
    command = [systems.python_of("official"), SCRIPT, folder / "request", folder / "reply"]
    systems.finish(systems.start(command, folder / "log"), folder / "log")

    results = {}
    for (name, untrained, rows), reply in zip(expected, json.loads((folder / "reply").read_text()), strict=True):
        assert isinstance(reply, list), reply
        base, *served = (torch.tensor(each.get("log_probabilities", torch.inf)) for each in reply)
        assert (base - untrained).abs().mean() < 0.01, f"the two base models of {name} differ"
        for (kind, _, verdict, sample), got in zip(rows, served, strict=True):
            error = (got - sample.log_probabilities).norm() / (sample.log_probabilities - untrained).norm()
            results[name, kind] = verdict, error.item()
    return results


def disagreements(results):
    return {
        (name, kind): (verdict, error)
        for (name, kind), (verdict, error) in results.items()
        if verdict != ("servable" if error < TOLERANCE * (5 if name in zoo.MIXTURES else 1) else "unservable")
    }


def test_a_sample(tmp_path):
    results = compare(SAMPLE, tmp_path)
    assert disagreements(results) == {}
    assert [kind for (_, kind), (verdict, _) in results.items() if verdict == "servable"] == [
        "fused, gate and up alone, fixed",
        "per expert",
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(5))  # so that each process stays within its time limit
def test_every_architecture(tmp_path, part):
    results = compare(dict.fromkeys([*zoo.NAMES, *zoo.WITH_SHARED_EXPERTS][part::5], KINDS), tmp_path)
    print(*(f"{name}, {kind}: {verdict}, {error:.4f}" for (name, kind), (verdict, error) in results.items()), sep="\n")
    assert disagreements(results) == {}
    assert "servable" in {verdict for verdict, _ in results.values()}
