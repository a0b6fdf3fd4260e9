"""Does LoRA on the experts of a mixture-of-experts model have a layout that vLLM supports?

There are two layouts. *Per expert*, each projection of each expert has its own lora_A and lora_B. *Fused*, as PEFT's
`target_parameters` writes it, `experts.base_layer` holds gate and up for all experts, and `experts` holds down.
"""

from collections import defaultdict

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import keys_of
from servable_lora.artifacts.layout import ExpertLayout
from servable_lora.engines.vllm.behaviour import Vllm
from servable_lora.rules import (
    CheckOn,
    Conversion,
    Fix,
    Problem,
    Problems,
    Remedy,
    RuleGroup,
    Topic,
    module_rules,
)
from servable_lora.rules.placement import Placement
from servable_lora.text import some

rules = RuleGroup("Experts in vLLM", Topic.MODULES)

_OTHER_CAUSES = ("unmatched-module", "unpaired-tensor", "empty-tensor", "flat-tensor", "shape-mismatch")


def _expert_keys(check: CheckOn[Vllm]) -> list[str]:
    return keys_of(placed.pair for placed in check.layers.on_experts)


@rules.part_of(module_rules.expert_layout)
def expert_layout(check: CheckOn[Vllm]) -> Problems:
    """Which one vLLM takes depends on its version and on the architecture. From 0.22,
    `--enable-mixed-moe-lora-format` lets most models take either, and the serve command includes it. Up to 0.13, vLLM
    splits a fused `lora_B` among the experts in another order than PEFT does.
    """
    layers = check.layers
    engine = check.engine
    layout = layers.expert_layout
    if layout is None:
        return

    takes_either_layout = engine.mixes_expert_layouts and bool(layout.parts)
    if layers.has_fused_experts and not engine.splits_fused_experts:
        yield Problem(
            f"The LoRA weights of the experts are fused. {engine} rejects them, or gives each expert a wrong part.",
            Remedy("vLLM 0.22 and later support this layout.", Fix(Conversion.EXPERT_LAYOUT, merge=True)),
            _expert_keys(check),
        )
    elif layers.has_other_expert_layout and not takes_either_layout:
        if layers.has_fused_experts:
            saved = "fused"
            accepted = "stored per expert"
        else:
            saved = "stored per expert"
            accepted = "fused"
        yield Problem(
            f"The LoRA weights of the experts are {saved}, and {engine} rejects them unless they are {accepted}.",
            Remedy(fix=Fix(Conversion.EXPERT_LAYOUT)),
            _expert_keys(check),
        )


@rules.rule("error", unless=[*_OTHER_CAUSES, "expert-layout"])
def partial_experts(check: CheckOn[Vllm]) -> Problems:
    """A layer has LoRA on only some of its experts or projections. vLLM fails with an `AssertionError`."""
    layout = check.layers.expert_layout
    missing = []
    for layer, placements in check.layers.by_expert_layer.items():
        present = {placed.served_name for placed in placements}
        for name in _needed_modules(layer, placements[0], layout):
            if name not in present:
                missing.append(".".join(keys.fused_experts(name) or [name]))

    if missing:
        yield Problem(
            f"There are no LoRA weights for {some(missing)}. vLLM needs them for every projection of a layer's "
            "experts, and fails when it loads the adapter.",
            Remedy(fix=Fix(Conversion.FILL_EXPERTS)),
        )


def _needed_modules(layer: str, example: Placement, layout: ExpertLayout | None) -> list[str]:
    """Return all the modules of this layer's experts that need LoRA, if they are stored in the way of `example`."""
    if example.fused:
        return [f"{layer}.base_layer", layer]
    if not layout or not example.experts:
        return []

    names = []
    for number in range(example.experts.count):
        names += [f"{layer}.{number}.{part}" for part in layout.parts]
    return names


@rules.rule("error", unless=["needs-conversion", "expert-layout", "rank-mismatch"])
def expert_scale(check: CheckOn[Vllm]) -> Problems:
    """vLLM gives per-expert LoRA another scale than training did.

    It uses the rank and scale of a layer's first expert for all of them. From 0.12 to 0.29 it also ignores rsLoRA.
    """
    config = check.config
    per_expert = [placed for placed in check.layers.on_experts if not placed.fused]
    if not per_expert:
        return

    remedy = Remedy(fix=Fix(Conversion.FOLD_SCALES))
    if config.use_rslora and config.r > 1 and not check.engine.scales_experts_for_rslora:
        message = f"{check.engine} ignores use_rslora on experts, and applies a wrong scale."
        yield Problem(message, remedy, _expert_keys(check))
        return
    if not config.has_patterns:
        return

    settings = defaultdict(set)
    for placed in per_expert:
        part = placed.served_name.rpartition(".")[2]
        module = placed.pair.module
        settings[f"{placed.expert_layer}.*.{part}"].add((config.rank(module), config.scale(module)))
    uneven = [name for name, values in settings.items() if len(values) > 1]
    if uneven:
        yield Problem(
            f"The rank or alpha differs between the experts in {some(uneven)}. vLLM uses the first expert's for all.",
            remedy,
            _expert_keys(check),
        )


@rules.rule("warning")
def quantized_experts(check: CheckOn[Vllm]) -> Problems:
    """The base model has quantized experts. Depending on the GPU, vLLM's kernel for them may not support LoRA."""
    if check.base and check.base.quantization and check.base.experts:
        yield Problem(
            f"The experts of the base model are quantized ({check.base.quantization}). Not every vLLM kernel for that "
            "supports LoRA.",
            Remedy("If vLLM does not start with --enable-lora, choose another --moe-backend or the unquantized model."),
        )
