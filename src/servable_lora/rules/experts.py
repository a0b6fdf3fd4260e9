"""Does LoRA on a mixture's experts have a layout that vLLM takes?

There are two. *Per expert*, each projection of each expert has a pair. *Fused*, as PEFT's `target_parameters` writes
it, `experts.base_layer` holds gate and up for all experts, and `experts` holds down.
"""

from collections import defaultdict
from collections.abc import Iterator

from servable_lora.model import keys
from servable_lora.rules.case import Case, Placement, keys_of
from servable_lora.rules.core import Family, Problem
from servable_lora.rules.features import FIX, MERGE
from servable_lora.text import some

rules = Family()

_OTHER_CAUSES = ("unmatched-module", "unpaired-tensor", "empty-tensor", "flat-tensor", "shape-mismatch")


def _layers(case: Case) -> dict[str, list[Placement]]:
    layers = defaultdict(list)
    for placed in case.placements:
        if placed.fate == "experts":
            layers[keys.expert_layer(placed.served_name) or ""].append(placed)
    return layers


def _keys(case: Case) -> list[str]:
    return keys_of(placed.pair for placed in case.placements if placed.fate == "experts")


@rules.rule("error")
def expert_layout(case: Case) -> Iterator[Problem]:
    """The experts' LoRA has a layout that this version of vLLM does not take for this architecture.

    From 0.26, `--enable-mixed-moe-lora-format` lets most models take either, and the serve command carries it.
    Up to 0.13, vLLM splits a fused B among the experts in another order than PEFT does.
    """
    needs, target, layout = case.needs, case.target, case.expert_layout
    if layout is None:
        return
    remedy = f"Convert it with {FIX}, serve it with vLLM 0.26 or later, or {MERGE}."
    if needs.fused_experts and not target.splits_fused_experts:
        yield Problem(f"{target} rejects fused expert LoRA, or gives each expert a wrong part.", remedy, _keys(case))
    elif needs.mixed_experts and not (target.mixes_expert_layouts and layout.parts):
        ours, theirs = ("fused", "per expert") if needs.fused_experts else ("per expert", "fused")
        yield Problem(
            f"The experts' LoRA is {ours}, and {target} rejects it unless it is {theirs}.",
            f"{FIX} converts it.",
            _keys(case),
        )


@rules.rule("error", unless=[*_OTHER_CAUSES, "expert-layout"])
def partial_experts(case: Case) -> Iterator[Problem]:
    """A layer has LoRA on some of its experts or projections, and not on all. vLLM fails with a bare assertion."""
    layout = case.expert_layout
    missing = []
    for layer, group in _layers(case).items():
        if group[0].fused:
            wanted = [f"{layer}.base_layer", layer]
        elif layout and (experts := group[0].experts):
            wanted = [f"{layer}.{number}.{part}" for number in range(experts.count) for part in layout.parts]
        else:
            continue
        found = {placed.served_name for placed in group}
        missing += [name for name in wanted if name not in found]
    if missing:
        yield Problem(
            f"vLLM needs LoRA on every projection of a layer's experts, and there is none on {some(missing)}.",
            f"{FIX} fills the gaps with zeros.",
        )


@rules.rule("error", unless=["needs-conversion", "expert-layout", "rank-mismatch"])
def expert_scale(case: Case) -> Iterator[Problem]:
    """vLLM gives per-expert LoRA another scale than training did.

    It takes the rank and scale of a layer's first expert for all of them. From 0.13 to 0.26 it also ignores rsLoRA.
    """
    config = case.config
    single = [placed for placed in case.placements if placed.fate == "experts" and not placed.fused]
    settings = defaultdict(set)
    for placed in single:
        layer, part = keys.expert_layer(placed.served_name), placed.served_name.rpartition(".")[2]
        settings[f"{layer}.*.{part}"].add((config.rank(placed.pair.module), config.scale(placed.pair.module)))
    if single and config.use_rslora and config.r > 1 and not case.target.scales_experts_for_rslora:
        yield Problem(f"{case.target} ignores use_rslora on experts.", f"{FIX} folds it in.", _keys(case))
    elif uneven := [name for name, values in settings.items() if len(values) > 1]:
        yield Problem(
            f"The rank or alpha differs from expert to expert in {some(uneven)}, and vLLM has one for all.",
            f"{FIX} evens them out.",
            _keys(case),
        )


@rules.rule("warning")
def quantized_experts(case: Case) -> Iterator[Problem]:
    """The base is a quantized mixture of experts. Depending on the GPU, vLLM's kernel for it may refuse LoRA."""
    if case.base and case.base.quantization and case.base.experts:
        yield Problem(
            f"The base's experts are quantized ({case.base.quantization}), and not every kernel for that takes LoRA.",
            "If vLLM fails at start-up with --enable-lora, choose another --moe-backend or the unquantized base.",
        )
