"""Projections that an engine joins into one layer, and for which it needs LoRA weights together."""

from collections import defaultdict

import msgspec

from servable_lora.rules import Check
from servable_lora.rules.placement import LayerMap, Placement

Shape = tuple[int, int]


def missing_projections(check: Check) -> dict[str, Shape | None]:
    """Return the projections that the engine needs and the adapter lacks, by the names that it would give them.

    Each has the shape of its weight, if the base model shows that.
    """
    engine = check.engine
    layers = check.layers

    missing = {}
    for parent, present in _blocks(layers).items():
        for first, *others in engine.joined_projections:
            absent = [part for part in others if part not in present and part not in engine.optional_projections]
            if first not in present:
                has_others = any(part in present for part in others)
                if not (has_others and _may_have(check, parent, first)):
                    continue
                absent.insert(0, first)

            sibling = next(present[part].pair for part in (first, *others) if part in present)
            prefix = sibling.module.rpartition(".")[0]
            for part in absent:
                name = f"{prefix}.{part}"
                size = layers.place(msgspec.structs.replace(sibling, module=name)).size
                missing[name] = size if isinstance(size, tuple) else None
    return missing


def _blocks(layers: LayerMap) -> dict[str, dict[str, Placement]]:
    """Group the modules that the engine may apply by their parent, and then by the last part of their name."""
    blocks: dict[str, dict[str, Placement]] = defaultdict(dict)
    for placed in layers.placements:
        if placed.support not in ("ignored", "rejected"):
            parent, _, leaf = placed.served_name.rpartition(".")
            blocks[parent][leaf] = placed
    return blocks


def _may_have(check: Check, parent: str, first: str) -> bool:
    """Whether the block may have this projection. An MLP without a gate has an up_proj that stands alone."""
    layers = check.layers
    return first != "gate_proj" or ".experts." in parent or f"{parent}.{first}" in layers.base_modules
