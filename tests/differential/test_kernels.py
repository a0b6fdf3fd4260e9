"""The verdicts and repairs, held against a forward pass through the official vLLM's GPU LoRA kernels."""

import pytest
import torch

from servable_lora import fix
from servable_lora.artifacts.base_model import read_folder
from servable_lora.engines.vllm import records
from tests.differential import samples
from tests.support import forward, tiny, wider_zoo, zoo

pytestmark = pytest.mark.slow

VERSION = "0.36"
SERVER = "--enable-lora --max-lora-rank 16 --enable-lora-embedding-modules"
KINDS = ["plain", "embedding", "head", "patterns", "compiled", "text names", *samples.MIXTURE, *samples.ROUTER]
FEW_KINDS = ["plain", "embedding", "head", "fused", "router"]
SAMPLE = ["router", "per expert", "fused, gate and up alone"]
TOLERANCE = 0.02
"""Of the adapter's effect. In float16, rounding can change a router's choice, so experts get five times that."""


INCONCLUSIVE = {("hy_v3", "router")}  # the base model's files have it under another name


def kinds_for(name):
    if name == "llama4_text":
        return {
            "plain": ({}, None),
            "without q and k": ({"targets": lambda n: n[-6:] not in ("q_proj", "k_proj")}, None),
        }
    if name in wider_zoo.NAMES:
        return {kind: (samples.ANY_MODEL | samples.MIXTURE | samples.ROUTER)[kind] for kind in FEW_KINDS}
    kinds = {kind: how for kind, how in samples.kinds_for(name, engine=True).items() if kind in KINDS}
    if name == "gpt_oss":  # the samples split gate and up into halves, and this model interleaves them
        kinds = {kind: how for kind, how in kinds.items() if not kind.startswith("per expert")}
    return kinds


def compare(kinds_by_architecture, folder):
    """For each adapter, and for what `fix` makes of it: the verdict, and how far vLLM is from the trained model."""
    jobs = []
    expected = []
    for name, kinds in kinds_by_architecture.items():
        base = forward.save(name, folder / name / "base")
        rows = []
        server = {"vllm": VERSION, "vllm_args": SERVER + " --language-model-only" * (name in forward.MULTIMODAL)}
        has_experts = bool(read_folder(base, name).experts)
        kinds = {k: how for k, how in kinds.items() if has_experts or k not in samples.MIXTURE | samples.ROUTER}
        for sample in samples.make(base, folder / name, kinds):
            path = sample.adapter.path
            out = folder / name / f"fixed {sample.name}"
            rows.append((sample.name, path, verdict := sample.adapter.report(**server).verdict, sample))
            if verdict != "servable" and fix(path, out=out, **server).verdict == "servable":
                rows.append((f"{sample.name}, fixed", out, "servable", sample))
        jobs.append(forward.job(name, base, [row[1] for row in rows]))
        expected.append((name, tiny.log_probabilities(zoo.load(base)), rows, TOLERANCE * (5 if has_experts else 1)))

    results = {}
    for (name, untrained, rows, limit), reply in zip(expected, forward.run(jobs, folder), strict=True):
        base, *served = (torch.tensor(each.get("log_probabilities", torch.inf)) for each in reply)
        if not (gap := (base - untrained).abs().median().item()) < 0.01:  # rounding may change a router's choice
            results[name, "base model"] = "the same in vLLM", gap, "another"
        for (kind, _, verdict, sample), got in zip(rows, served, strict=True):
            error = (got - sample.log_probabilities).norm() / (sample.log_probabilities - untrained).norm()
            results[name, kind] = verdict, error.item(), "servable" if error < limit else "unservable"
    return results


def disagreements(results):
    wanted = {key: "inconclusive" if key in INCONCLUSIVE else truth for key, (*_, truth) in results.items()}
    return {key: (verdict, error) for key, (verdict, error, _) in results.items() if verdict != wanted[key]}


def test_a_sample(tmp_path):
    results = compare({"olmoe": {kind: kinds_for("olmoe")[kind] for kind in SAMPLE}}, tmp_path)
    assert disagreements(results) == {}
    assert [kind for (_, kind), (verdict, *_) in results.items() if verdict == "servable"] == [
        "per expert",
        "fused, gate and up alone, fixed",
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(8))  # so that each process stays within its time limit
def test_every_architecture(tmp_path, part):
    results = compare({name: kinds_for(name) for name in forward.NAMES[part::8]}, tmp_path)
    print(
        *(f"{name}, {kind}: {verdict}, {error:.4f}" for (name, kind), (verdict, error, _) in results.items()), sep="\n"
    )
    assert disagreements(results) == {}
    assert "servable" in {verdict for verdict, *_ in results.values()}


@pytest.mark.sweep
def test_the_record_claims_a_forward_pass_for_just_these_architectures(tmp_path):
    bases = {name: read_folder(forward.save(name, tmp_path / name), name) for name in forward.NAMES}
    version = records.KNOWN_VERSIONS[-1]
    layouts = {name: records.architecture(version, name).layout for name in records.release(version).architectures}
    compared = {base.architecture for base in bases.values()}
    assert compared == {name for name, layout in layouts.items() if layout and layout.forward_pass}
    with_experts = {base.architecture for base in bases.values() if base.experts}
    multimodal = {bases[name].architecture for name in forward.MULTIMODAL}
    print(f"{len(compared)} architectures, {len(with_experts)} of them with experts and {len(multimodal)} multimodal.")
