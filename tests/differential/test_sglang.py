"""The verdicts and repairs for SGLang, held against a real server."""

import json
import os
import shutil
import urllib.error

import pytest
import torch
from safetensors.torch import save_file

from servable_lora import fix, verify
from servable_lora.artifacts.base_model import read_folder
from servable_lora.engines.sglang import records
from servable_lora.engines.sglang.behaviour import Sglang
from tests.differential import samples
from tests.support import forward, sglang, tiny, zoo
from tests.support.adapters import as_if_trained, save_adapter

pytestmark = pytest.mark.slow

VERSION = os.environ.get("SGLANG_VERSION", sglang.VERSION)
TOLERANCE = 0.01
INDEX = json.dumps({"weight_map": {"lm_head.weight": "model-1.safetensors"}})


def only(*endings):
    return {"targets": lambda name: name.endswith(endings)}, None


def with_file(name, write):
    def add(adapter):
        write(adapter.path / name)
        return adapter

    return add


def with_unused_token(adapter):
    tiny.save_tokenizer(adapter.path, ["<image>"])
    (adapter.path / "added_tokens.json").write_text(json.dumps({"<image>": tiny.VOCAB_SIZE}))
    return adapter


OWN_KINDS = {
    "q": only("q_proj"),
    "q and v": only("q_proj", "v_proj"),
    "q and k": only("q_proj", "k_proj"),
    "k and v": only("k_proj", "v_proj", "o_proj"),
    "gate": only("gate_proj"),
    "up": only("up_proj", "o_proj"),
    "alpha pattern": ({"alpha_pattern": {"down_proj": 40}}, None),
    "rank pattern": ({"rank_pattern": {"q_proj": 3}}, None),
    "expression": ({}, lambda a: a.configure(target_modules=".*_proj")),
    "all-linear": ({}, lambda a: a.configure(target_modules="all-linear")),
    "spare target": ({}, lambda a: a.configure(target_modules=[*a.config["target_modules"], "fc1"])),
    "unlisted head": ({"also": "lm_head"}, lambda a: a.configure(target_modules=a.config["target_modules"][:-1])),
    "no peft_type": ({}, lambda a: a.configure(peft_type=None)),
    "other parent": ({}, lambda a: a.rename("self_attn", "attention")),
    "uneven prefix": ({}, lambda a: a.rename("base_model.model.model.layers.0.mlp.up", "model.layers.0.mlp.up")),
    "uneven adapter's name": (
        {},
        lambda a: a.rename("v_proj.lora_A", "v_proj.lora_A.x").rename("v_proj.lora_B", "v_proj.lora_B.x"),
    ),
    "left-over index": ({}, with_file("model.safetensors.index.json", lambda p: p.write_text(INDEX))),
    "only added_tokens.json": ({}, with_file("added_tokens.json", lambda p: p.write_text('{"<x>": 9000}'))),
    "head saved unchanged": ({"modules_to_save": ["lm_head"]}, None),
    "shadowed pickle": (
        {},
        lambda a: with_file("x.safetensors", lambda p: save_file({"x": torch.ones(1)}, p))(a.pickle()),
    ),
}
FEW_KINDS = ["plain", "embedding", "head", "rslora", "one layer", "fused", "per expert", "per expert, no up"]
SAMPLE = ["plain", "rslora", "q", "k and v", "rank pattern", "expression", "adapter's name", "stale rank"]
SAMPLE += ["saved norm"]
CANNOT_BE_FIXED = {"dora", "past the end", "stale rank", "zero alpha", "extra dimension", "empty", "unpaired"}
CANNOT_BE_FIXED |= {"integers", "narrow"}


def listed(adapter):
    """The samples have a regular expression in `target_modules`."""
    names = {key.split(".lora_")[0].removeprefix("base_model.model.") for key in adapter.tensors if ".lora_" in key}
    names = (name for name in names if not name.endswith(("experts", "base_layer")))
    return adapter.configure(target_modules=sorted(names, key=lambda name: name == "lm_head"))


def after_listing(kinds):
    def both(damage):
        return lambda adapter: damage(listed(adapter)) if damage else listed(adapter)

    return {kind: (settings, both(damage)) for kind, (settings, damage) in kinds.items()}


def compare(serve, name, kinds, folder):
    """For each adapter, and for what `fix` makes of it: the verdict, and what the server did."""
    base = forward.save(name, folder / "base")
    results = {}
    found = read_folder(base, name)
    untrained = tiny.log_probabilities(zoo.load(base))
    layout = records.layouts(Sglang.releases.nearest(records.Version(VERSION)))[found.architecture]
    targets = layout.targets if layout.fails_with_all else ["all"]
    flags = [
        "--enable-lora",
        "--max-lora-rank",
        "32",
        "--lora-target-modules",
        *targets,
        "--disable-shared-experts-fusion",
    ]
    server = {"sglang": VERSION, "sglang_args": " ".join(flags)}
    kinds = {kind: how for kind, how in kinds.items() if found.experts or kind not in samples.MIXTURE}
    with serve(sglang.command(base, *flags)) as engine:

        def seen(path, sample):
            if isinstance(got := engine.outcome(path), str):
                return got
            error = (got - sample.log_probabilities).norm() / (sample.log_probabilities - untrained).norm()
            return "matches" if error < TOLERANCE else "differs"

        for sample in samples.make(base, folder, after_listing(kinds)):
            path = sample.adapter.path
            out = folder / f"fixed {sample.name}"
            results[sample.name] = verify(path, **server).verdict, seen(path, sample)
            if results[sample.name][0] != "servable" and fix(path, out=out, **server).verdict == "servable":
                results[f"{sample.name}, fixed"] = "servable", seen(out, sample)
    print(*(f"{name}, {kind}: {verdict}, {outcome}" for kind, (verdict, outcome) in results.items()), sep="\n")
    return results


def disagreements(results):
    agreeing = {("servable", "matches"), *(("unservable", seen) for seen in ("differs", "rejected", "crashes"))}
    return {kind: result for kind, result in results.items() if result not in agreeing}


def unfixed(results):
    broken = (kind for kind, (verdict, _) in results.items() if verdict != "servable")
    return {kind for kind in broken if f"{kind}, fixed" not in results}


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_llama(sglang_servers, tmp_path, whole):
    kinds = samples.kinds_for("llama", engine=True) | OWN_KINDS
    results = compare(sglang_servers, "llama", kinds if whole else {kind: kinds[kind] for kind in SAMPLE}, tmp_path)
    assert disagreements(results) == {}
    assert unfixed(results) == CANNOT_BE_FIXED & results.keys()
    assert {seen for _, seen in results.values()} == {"matches", "differs", "rejected", "crashes"}


@pytest.mark.sweep
def test_a_token_that_the_model_lacks_in_the_base_s_own_tokenizer(sglang_servers, adapter, tmp_path):
    base = tiny.save_base(tmp_path / "base")
    tiny.save_tokenizer(base, ["<image>"])
    options = {"base": base, "sglang": VERSION}
    assert with_unused_token(adapter).outcome(**options) == ("unservable", "added-tokens-file")
    assert fix(adapter.path, out=tmp_path / "fixed", **options).verdict == "servable"
    with sglang_servers(sglang.command(base)) as engine:
        assert engine.outcome(adapter.path) == "rejected"
        odd = shutil.copytree(tmp_path / "fixed", tmp_path / "run[1]")
        assert verify(odd, **options).adapters[0].findings[0].rule == "pattern-in-path"
        assert engine.outcome(odd) == "rejected"
        assert not torch.allclose(engine.outcome(tmp_path / "fixed"), engine.log_probabilities())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "settings", "outcome"),
    [
        ("mistral", {"sliding_window": 8}, ("unservable", "ignored-window")),
        ("llama", {"mlp_bias": True}, ("inconclusive", "ignored-bias")),
    ],
)
def test_a_setting_of_the_base_that_sglang_ignores(sglang_servers, tmp_path, family, settings, outcome):
    model = tiny.load(base := tiny.save_base(tmp_path / "base", family, **settings))
    for name, parameter in model.named_parameters():
        parameter.data += 0.5 * name.endswith("bias")
    model.save_pretrained(base)
    assert save_adapter(base, tmp_path / "adapter").outcome(sglang=VERSION, sglang_args="--enable-lora") == outcome
    with sglang_servers(sglang.command(base)) as engine:
        errors = (engine.log_probabilities() - tiny.log_probabilities(model)).abs()
    assert errors.max() > 0.1
    assert (errors[:8].max() < 1e-3) == ("sliding_window" in settings)


def test_the_printed_command_answers_as_trained_within_a_window_and_refuses_more(sglang_servers, tmp_path):
    base = tiny.save_base(tmp_path / "base", "mistral", sliding_window=48)
    model = as_if_trained(tiny.lora_model(base))
    model.save_pretrained(tmp_path / "adapter")
    with sglang_servers(verify(tmp_path / "adapter", sglang=VERSION).adapters[0].serve.argv) as engine:
        assert torch.allclose(engine.log_probabilities("adapter"), tiny.log_probabilities(model), atol=1e-3)
        with pytest.raises(urllib.error.HTTPError, match="400"):
            engine.generate("adapter")  # whose prompt is longer than the window


def only_where_applied(layout):
    """Some architectures get LoRA on few layers, or on their head alone."""

    def is_applied(name):
        return layout.support(layout.served_name(name)) == "applied"

    if "applied" in layout.modules:
        return {"targets": is_applied}, None
    return {"targets": lambda name: name == "lm_head", "also": "lm_head"}, None


@pytest.mark.sweep
def test_every_recorded_architecture(sglang_servers, tmp_path):
    kinds = samples.ANY_MODEL | samples.MIXTURE
    recorded = records.layouts(Sglang.releases.nearest(records.Version(VERSION)))
    compared = {}
    wrong = {}
    for name in forward.NAMES:
        base = read_folder(forward.save(name, tmp_path / name / "base"), name)
        if base.architecture in recorded.keys() - compared.keys():
            # PEFT takes the names of a shared expert's layers to mean all experts, so those cannot be split.
            has_shared = any("shared_expert" in module for module in base.modules)
            chosen = {kind: kinds[kind] for kind in FEW_KINDS if not (has_shared and kind.startswith("per expert"))}
            if not any(".1.self_attn" in module for module in base.modules):
                del chosen["one layer"]
            chosen["only where applied"] = only_where_applied(recorded[base.architecture])
            results = compare(sglang_servers, name, chosen, tmp_path / name)
            wrong |= {(name, kind): result for kind, result in disagreements(results).items()}
            if any(seen == "matches" for _, seen in results.values()):
                compared[base.architecture] = results.get("fused, fixed") == ("servable", "matches")
    # GPT-NeoX's files call the head `embed_out`, so the adapter's copy of `lm_head` cannot be compared with it.
    assert wrong == {("gpt_neox", "only where applied"): ("inconclusive", "matches")}
    assert compared.keys() == recorded.keys()
    print(f"{len(compared)} architectures, {sum(compared.values())} of them with LoRA on their experts.")
