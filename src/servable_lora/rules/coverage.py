"""Which layers of the base model the config targets, although the adapter has no tensors for them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from servable_lora.artifacts import keys
from servable_lora.artifacts.lora_config import LoraConfig
from servable_lora.artifacts.patterns import matching
from servable_lora.rules.placement import LayerMap

_NUMBER = re.compile(r"(?<=\.)(\d{1,9})(?=\.|$)")
_ROUTERS = (".gate", ".router", ".router.layer")  # which are no linear layers in transformers 5


def missing_modules(layers: LayerMap, new_names: Mapping[str, str] = {}) -> list[str]:
    """By the names that the trained model had. `new_names` are those under which misnamed modules reach their layer.

    Raises `UncheckedError` if a regular expression of the config cannot be matched.
    """
    if layers.base is None:
        return []
    config, settings = layers.adapter.lora, layers.base.settings
    modules = {keys.expert_layer(pair.module) or pair.module: pair.module for pair in layers.adapter.pairs}
    reached = {
        keys.expert_layer(served := layers.served_name(new_names.get(module, module))) or served: module
        for module in modules.values()
    }
    if not reached.keys() <= {*layers.base_modules, *layers.base_experts}:  # other rules say why
        return []
    # A checkpoint can hold more than the model: layers for speculative decoding, and keys and values that are shared.
    depth, shared = (settings.get(name) for name in ("num_hidden_layers", "num_kv_shared_layers"))

    def is_built(name: str) -> bool:
        if not isinstance(depth, int) or keys.is_tower(name) or (number := _NUMBER.search(name)) is None:
            return True
        return int(number[0]) < depth - (
            shared if isinstance(shared, int) and name.endswith(("k_proj", "v_proj")) else 0
        )

    absent = [*filter(is_built, _absent(layers, reached)), *_absent_experts(layers)]
    return sorted(set(_targeted(config, absent)))


def _absent_experts(layers: LayerMap) -> Iterator[str]:
    """In layers that have LoRA weights for each expert, the experts that lack a projection that others have."""
    if layers.adapter.lora.target_modules == "all-linear":
        return
    found, counts = defaultdict(set), {}
    for placed in layers.placements:
        if placed.experts and (expert := keys.split_expert(placed.pair.module)):
            found[expert[0]].add(expert[1:])
            counts[expert[0]] = placed.experts.count
    parts = {part for present in found.values() for _, part in present}
    for layer, present in found.items():
        yield from (f"{layer}.{n}.{part}" for n in range(counts[layer]) for part in parts if (n, part) not in present)


def _absent(layers: LayerMap, reached: dict[str, str]) -> Iterator[str]:
    """The base model's other layers. Their names in the trained model follow from those of the adapter's modules."""
    alike = {keys.any_layer(served): module for served, module in reached.items()}
    stacks = {_NUMBER.split(s)[0]: _NUMBER.split(m)[0] for s, m in reached.items() if _NUMBER.search(s)}
    text = next((stack for stack in stacks.values() if stack.endswith("layers.") and not keys.is_tower(stack)), None)
    by_name = layers.adapter.lora.target_modules != "all-linear"  # tools differ in what that includes
    for served in (name for name in (*layers.base_modules, *layers.base_experts) if name not in reached):
        start, *rest = _NUMBER.split(served)
        if len(pieces := _NUMBER.split(alike.get(keys.any_layer(served), ""))) > len(rest) > 0:
            pieces[1 : len(rest) : 2] = rest[::2]
            yield "".join(pieces)
        elif by_name and layers.layout and not served.endswith(_ROUTERS):
            support, leaf = layers.layout.support(served), served.rpartition(".")[2]
            if support == "applied" and start in stacks:
                yield "".join([stacks[start], *rest])
            elif support == "embedding" and text:
                yield leaf if leaf == "lm_head" else text.removesuffix("layers.") + leaf


def _targeted(config: LoraConfig, names: list[str]) -> Iterator[str]:
    """As PEFT's `check_target_module_exists` decides."""
    targets, wanted = config.target_modules, config.layers_to_transform
    chosen = (set(names) if targets == "all-linear" else _matches(targets, names)) - _matches(
        config.exclude_modules, names
    )
    wanted = [wanted] if isinstance(wanted, int) else wanted
    for name in names:
        if fused := keys.fused_experts(config.full_name(name)):
            yield from [name] * bool(_matches(config.target_parameters, [".".join(fused)]))
        elif name in chosen and not any(f".{saved}." in f".{name}." for saved in config.modules_to_save or ()):
            is_named = isinstance(targets, str) or name in (targets or ())
            yield from [name] * (is_named or not wanted or _layer_number(config, name) in wanted)


def _matches(targets: list[str] | str | None, names: list[str]) -> set[str]:
    if isinstance(targets, str):
        return matching(targets, names)
    endings = tuple(f".{target}" for target in targets or ())
    return {name for name in names if f".{name}".endswith(endings)}


def _layer_number(config: LoraConfig, name: str) -> int | None:
    patterns = [config.layers_pattern] if isinstance(config.layers_pattern, str) else config.layers_pattern
    numbers = (n for n in _NUMBER.finditer(name) if not patterns or _matches(patterns, [name[: n.start() - 1]]))
    return next((int(number[0]) for number in numbers), None)
