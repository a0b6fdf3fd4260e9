"""Does LoRA on the experts of a mixture-of-experts model have a layout that vLLM supports?

There are two layouts. *Per expert*, each projection of each expert has its own lora_A and lora_B. *Fused*, as PEFT's
`target_parameters` writes it, `experts.base_layer` holds gate and up for all experts, and `experts` holds down.
"""

from collections import defaultdict

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import keys_of
from servable_lora.engines.vllm.behaviour import VllmTarget
from servable_lora.rules import CheckInput, Conversion, Fix, Problem, Problems, Remedy, RuleGroup
from servable_lora.text import some

rules = RuleGroup("Experts in vLLM")

_OTHER_CAUSES = ("unmatched-module", "unpaired-tensor", "empty-tensor", "flat-tensor", "shape-mismatch")


def _keys(check: CheckInput[VllmTarget]) -> list[str]:
    return keys_of(placed.pair for placed in check.layers.on_experts)


@rules.rule("error")
def expert_layout(check: CheckInput[VllmTarget]) -> Problems:
    """The LoRA weights of the experts have a layout that this version of vLLM does not support for this architecture.

    They are either *fused*, with one tensor for all experts of a layer, or stored *per expert*. From 0.22,
    `--enable-mixed-moe-lora-format` lets most models take either, and the serve command includes it. Up to 0.13, vLLM
    splits a fused `lora_B` among the experts in another order than PEFT does.
    """
    layers, target = check.layers, check.target
    if (layout := layers.expert_layout) is None:
        return
    if layers.has_fused_experts and not target.splits_fused_experts:
        yield Problem(
            f"The LoRA weights of the experts are fused. {target} rejects them, or gives each expert a wrong part.",
            Remedy("vLLM 0.22 and later support this layout.", Fix(Conversion.EXPERT_LAYOUT, merge=True)),
            _keys(check),
        )
    elif layers.has_other_expert_layout and not (target.mixes_expert_layouts and layout.parts):
        ours, theirs = ("fused", "stored per expert") if layers.has_fused_experts else ("stored per expert", "fused")
        yield Problem(
            f"The LoRA weights of the experts are {ours}, and {target} rejects them unless they are {theirs}.",
            Remedy(fix=Fix(Conversion.EXPERT_LAYOUT)),
            _keys(check),
        )


@rules.rule("error", unless=[*_OTHER_CAUSES, "expert-layout"])
def partial_experts(check: CheckInput[VllmTarget]) -> Problems:
    """A layer has LoRA on only some of its experts or projections. vLLM fails with an `AssertionError`."""
    layout = check.layers.expert_layout
    groups, missing = defaultdict(list), []
    for placed in check.layers.on_experts:
        groups[keys.expert_layer(placed.served_name) or ""].append(placed)
    for layer, group in groups.items():
        if group[0].fused:
            wanted = [f"{layer}.base_layer", layer]
        elif layout and (experts := group[0].experts):
            wanted = [f"{layer}.{number}.{part}" for number in range(experts.count) for part in layout.parts]
        else:
            continue
        found = {placed.served_name for placed in group}
        missing += [".".join(keys.fused_experts(name) or [name]) for name in wanted if name not in found]
    if missing:
        yield Problem(
            f"There are no LoRA weights for {some(missing)}. vLLM needs them for every projection of a layer's "
            "experts, and fails when it loads the adapter.",
            Remedy(fix=Fix(Conversion.FILL_EXPERTS)),
        )


@rules.rule("error", unless=["needs-conversion", "expert-layout", "rank-mismatch"])
def expert_scale(check: CheckInput[VllmTarget]) -> Problems:
    """vLLM gives per-expert LoRA another scale than training did.

    It uses the rank and scale of a layer's first expert for all of them. From 0.12 to 0.29 it also ignores rsLoRA.
    """
    config, remedy = check.config, Remedy(fix=Fix(Conversion.FOLD_SCALES))
    settings = defaultdict(set)
    for placed in (placed for placed in check.layers.on_experts if not placed.fused):
        layer, part = keys.expert_layer(placed.served_name), placed.served_name.rpartition(".")[2]
        settings[f"{layer}.*.{part}"].add((config.rank(placed.pair.module), config.scale(placed.pair.module)))
    if settings and config.use_rslora and config.r > 1 and not check.target.scales_experts_for_rslora:
        yield Problem(f"{check.target} ignores use_rslora on experts, and applies a wrong scale.", remedy, _keys(check))
    elif uneven := [name for name, values in settings.items() if len(values) > 1]:
        yield Problem(
            f"The rank or alpha differs between the experts in {some(uneven)}. vLLM uses the first expert's for all.",
            remedy,
            _keys(check),
        )


@rules.rule("warning")
def quantized_experts(check: CheckInput[VllmTarget]) -> Problems:
    """The base model has quantized experts. Depending on the GPU, vLLM's kernel for them may not support LoRA."""
    if check.base and check.base.quantization and check.base.experts:
        yield Problem(
            f"The experts of the base model are quantized ({check.base.quantization}). Not every vLLM kernel for that "
            "supports LoRA.",
            Remedy("If vLLM does not start with --enable-lora, choose another --moe-backend or the unquantized model."),
        )
