"""Projections that an engine joins into one layer, and for which it needs LoRA weights together."""

from collections import defaultdict

from servable_lora.rules import CheckInput, Target
from servable_lora.rules.conventions import conventions
from servable_lora.rules.placement import Placement

Shape = tuple[int, int]


def missing_projections(check: CheckInput[Target]) -> dict[str, Shape | None]:
    """By the names that the adapter would give them, each with its weight's shape if the base model shows that."""
    engine, layers = conventions(check.target), check.layers
    blocks: dict[str, dict[str, Placement]] = defaultdict(dict)
    for placed in (each for each in layers.placements if each.support not in ("ignored", "rejected")):
        parent, _, leaf = placed.served_name.rpartition(".")
        blocks[parent][leaf] = placed
    missing = {}
    for parent, found in blocks.items():
        for first, *others in engine.joined_projections:
            if first in found:
                absent = [part for part in others if part not in found and part not in engine.optional_projections]
            elif found.keys() & others and _may_have(check, parent, first):
                absent = [first, *(p for p in others if p not in found and p not in engine.optional_projections)]
            else:
                continue
            beside = next(found[part].pair for part in (first, *others) if part in found)
            for name in (f"{beside.module.rpartition('.')[0]}.{part}" for part in absent):
                size = layers.place(beside._replace(module=name)).size
                missing[name] = size if isinstance(size, tuple) else None
    return missing


def _may_have(check: CheckInput[Target], parent: str, first: str) -> bool:
    """An MLP without a gate has an up_proj that stands alone."""
    layers = check.layers
    return first != "gate_proj" or ".experts." in parent or f"{parent}.{first}" in layers.base_modules
