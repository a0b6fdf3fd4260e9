"""Find the layers for which an adapter should have tensors, and has none."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from servable_lora.artifacts import keys
from servable_lora.artifacts.lora_config import LoraConfig
from servable_lora.artifacts.patterns import matching
from servable_lora.rules import Check
from servable_lora.rules.placement import LayerMap, Placement

_NUMBER = re.compile(r"(?<=\.)(\d{1,9})(?=\.|$)")
_ROUTERS = (".gate", ".router", ".router.layer")  # in transformers 5, these are not linear layers

Shape = tuple[int, int]


def missing_modules(layers: LayerMap, new_names: Mapping[str, str] = {}) -> list[str]:
    """Return the targeted modules that have no tensors, by the names that they had in the trained model.

    `new_names` maps each misnamed module to the name under which it reaches its layer.

    Raises `UncheckedError` if a regular expression of the config cannot be matched.
    """
    if layers.base is None:
        return []

    config = layers.adapter.lora
    reached = _reached_layers(layers, new_names)
    if not reached.keys() <= {*layers.base_modules, *layers.base_experts}:  # other rules say why
        return []

    absent = [name for name in _absent(layers, reached) if _is_built(name, layers.base.settings)]
    absent.extend(_absent_experts(layers))
    return sorted(set(_targeted(config, absent)))


def _reached_layers(layers: LayerMap, new_names: Mapping[str, str]) -> dict[str, str]:
    """Map the engine's name of each layer that has LoRA to the adapter's module. One expert stands for its layer."""
    expert_layers = {placed.pair.module: placed.expert_layer for placed in layers.on_experts}
    modules = {}
    for pair in layers.adapter.pairs:
        layer = expert_layers.get(pair.module) or keys.expert_layer(pair.module)
        modules[layer or pair.module] = pair.module

    reached = {}
    for module in modules.values():
        served = layers.served_name(new_names.get(module, module))
        reached[keys.expert_layer(served) or served] = module
    return reached


def _is_built(name: str, settings: Mapping[str, object]) -> bool:
    """Whether the model has this layer of its checkpoint.

    A checkpoint can hold more than the model: layers for speculative decoding, and keys and values that are shared.
    """
    depth = settings.get("num_hidden_layers")
    if not isinstance(depth, int) or keys.is_tower(name):
        return True

    number = _NUMBER.search(name)
    if number is None:
        return True

    shared = settings.get("num_kv_shared_layers")
    if isinstance(shared, int) and name.endswith(("k_proj", "v_proj")):
        depth -= shared
    return int(number[0]) < depth


def _absent_experts(layers: LayerMap) -> Iterator[str]:
    """Yield the projections that some experts have and others lack, in layers with LoRA weights for each expert."""
    if layers.adapter.lora.target_modules == "all-linear":
        return

    present = defaultdict(set)
    counts = {}
    projections = set()
    for placed in layers.placements:
        if not placed.experts:
            continue
        expert = keys.split_expert(placed.pair.module)
        if expert:
            layer, number, projection = expert
            present[layer].add((number, projection))
            counts[layer] = placed.experts.count
            projections.add(projection)

    for layer, count in counts.items():
        for number, projection in itertools.product(range(count), projections):
            if (number, projection) not in present[layer]:
                yield f"{layer}.{number}.{projection}"


def _absent(layers: LayerMap, reached: dict[str, str]) -> Iterator[str]:
    """Yield the base model's layers that have no LoRA, by their names in the trained model.

    Those names follow from the names of the adapter's modules.
    """
    similar_modules = {keys.any_layer(served): module for served, module in reached.items()}
    stacks = _stack_prefixes(reached)
    text_stack = _text_stack(stacks.values())
    targets_by_name = layers.adapter.lora.target_modules != "all-linear"  # tools differ in what that includes

    for served in (*layers.base_modules, *layers.base_experts):
        if served in reached:
            continue

        start, *rest = _NUMBER.split(served)
        pieces = _NUMBER.split(similar_modules.get(keys.any_layer(served), ""))
        if rest and len(pieces) > len(rest):
            # Take the name of the similar module, and put this layer's numbers into it.
            pieces[1 : len(rest) : 2] = rest[::2]
            yield "".join(pieces)
        elif targets_by_name and layers.layout and not served.endswith(_ROUTERS):
            support = layers.layout.support(served)
            leaf = served.rpartition(".")[2]
            if support == "applied" and start in stacks:
                yield "".join([stacks[start], *rest])
            elif support == "embedding" and text_stack:
                if leaf == "lm_head":
                    yield leaf
                else:
                    yield text_stack.removesuffix("layers.") + leaf


def _stack_prefixes(reached: dict[str, str]) -> dict[str, str]:
    """Map the engine's prefix of each stack of numbered layers, such as `model.layers.`, to the trained model's."""
    prefixes = {}
    for served, module in reached.items():
        if _NUMBER.search(served):
            prefixes[_NUMBER.split(served)[0]] = _NUMBER.split(module)[0]
    return prefixes


def _text_stack(prefixes: Iterable[str]) -> str | None:
    """Return the prefix of the language model's layers."""
    for prefix in prefixes:
        if prefix.endswith("layers.") and not keys.is_tower(prefix):
            return prefix
    return None


def _targeted(config: LoraConfig, names: list[str]) -> Iterator[str]:
    """Yield the names that the config targets, as PEFT's `check_target_module_exists` decides."""
    targets = config.target_modules
    included = set(names) if targets == "all-linear" else _matches(targets, names)
    chosen = included - _matches(config.exclude_modules, names)

    wanted_layers = config.layers_to_transform
    if isinstance(wanted_layers, int):
        wanted_layers = [wanted_layers]

    for name in names:
        fused = keys.fused_experts(config.full_name(name))
        if fused:
            if _matches(config.target_parameters, [".".join(fused)]):
                yield name
        elif name in chosen and not _is_saved_whole(config, name):
            is_named = isinstance(targets, str) or name in (targets or ())
            if is_named or not wanted_layers or _layer_number(config, name) in wanted_layers:
                yield name


def _is_saved_whole(config: LoraConfig, name: str) -> bool:
    return any(f".{saved}." in f".{name}." for saved in config.modules_to_save or ())


def _matches(targets: list[str] | str | None, names: list[str]) -> set[str]:
    if isinstance(targets, str):
        return matching(targets, names)
    endings = tuple(f".{target}" for target in targets or ())
    return {name for name in names if f".{name}".endswith(endings)}


def _layer_number(config: LoraConfig, name: str) -> int | None:
    patterns = config.layers_pattern
    if isinstance(patterns, str):
        patterns = [patterns]

    for number in _NUMBER.finditer(name):
        parent = name[: number.start() - 1]
        if not patterns or _matches(patterns, [parent]):
            return int(number[0])
    return None


def missing_projections(check: Check) -> dict[str, Shape | None]:
    """Return the projections that the engine needs and the adapter lacks, by the names that it would give them.

    Each has the shape of its weight, if the base model shows that.
    """
    layers = check.layers
    missing = {}
    for parent, present in _blocks(layers).items():
        sibling = next(iter(present.values())).pair
        prefix = sibling.module.rpartition(".")[0]
        for part in check.engine.absent_projections(layers, parent, present):
            name = f"{prefix}.{part}"
            size = layers.place(msgspec.structs.replace(sibling, module=name, embedding=False)).size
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
