"""Does each of the adapter's modules reach a layer of the base model?

vLLM checks only the last part of a name, but attaches tensors by their full path and checks no shapes.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import LoraPair, keys_of
from servable_lora.errors import UncheckedError
from servable_lora.rules import (
    MERGE,
    Check,
    Conversion,
    Fix,
    Problem,
    Problems,
    Remedy,
    RuleGroup,
    Topic,
)
from servable_lora.rules.coverage import Shape, missing_modules
from servable_lora.rules.placement import Placement
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import count, some

rules = RuleGroup("Modules", Topic.MODULES)

NO_TEXT_LORA = ("unsupported-architecture", "pooling-task")
"""Where one of these rules reports, the layers of the text generation model do not matter."""

_CHECK_BASE = "Check that training used this base model and the same model class. If not, pass that model with --base."


def _select(check: Check, test: Callable[[Placement], object]) -> list[LoraPair]:
    return [placed.pair for placed in check.layers.placements if test(placed)]


def among_modules(check: Check, pairs: list[LoraPair]) -> str:
    """Return the words for a message that count these modules and name some of them."""
    return f"{len(pairs)} of {len(check.adapter.pairs)} modules ({some([pair.module for pair in pairs])})"


def _is_wrapped(placed: Placement) -> bool:
    return placed.support is None and keys.without_wrappers(placed.pair.module) != placed.pair.module


@rules.rule("error", unless=NO_TEXT_LORA)
def unmatched_module(check: Check) -> Problems:
    """A module's full path names no layer of the base model.

    If vLLM knows the last part of the path, it loads the adapter, logs nothing, and leaves those tensors unused.
    Common causes are a wrapper's name in the path (`module.`, `_orig_mod.`), a mix-up of a model's text-only and
    multimodal classes, and a base model with fewer layers. From 0.33, vLLM accepts text-only names on a multimodal
    model.
    """
    layers = check.layers
    kinds = {keys.any_layer(name) for name in (*layers.base_modules, *layers.base_experts)}

    def is_unmatched(placed: Placement) -> bool:
        if placed.in_base:
            return False
        if layers.layout is None:
            return _is_wrapped(placed)
        name = keys.expert_layer(placed.served_name) or placed.served_name
        return placed.support is None or keys.any_layer(name) in kinds

    pairs = _select(check, is_unmatched)
    if not pairs:
        return

    cause = _cause_of_unmatched(check, pairs[0])
    advice = ""
    if not cause:
        advice = f"That helps only if the start of the names is wrong. {_CHECK_BASE}"

    yield Problem(
        f"{among_modules(check, pairs)} match no layer of the model in {check.engine.name}. {cause}".strip(),
        Remedy(advice, Fix(Conversion.RENAME)),
        keys_of(pairs),
        f"{check.engine.name} {_effect_of_unmatched(check, pairs)}",
    )


def _effect_of_unmatched(check: Check, pairs: list[LoraPair]) -> str:
    layout = check.layers.layout
    applied = layout.modules.get("applied", ()) if layout else ()
    known_leaves = {name.rpartition(".")[2] for name in applied}

    def is_known(module: str) -> bool:
        return module.rpartition(".")[2] in known_leaves and not keys.is_expert(module)

    if all(is_known(pair.module) for pair in pairs):
        return "ignores these modules, without an error."
    return "rejects the adapter if it does not know the last part of a name. Otherwise it ignores these modules."


def _cause_of_unmatched(check: Check, pair: LoraPair) -> str:
    layers = check.layers
    if _select(check, _is_wrapped):
        return "The adapter was saved from a wrapper (DDP, FSDP, torch.compile or activation checkpointing). "
    if keys.is_expert(pair.module) and layers.base_experts:
        first_layer = next(iter(layers.base_experts))
        return f"The experts of the base model are named {keys.any_layer(first_layer)}. "

    base_is_multimodal = any(_is_multimodal_name(name) for name in layers.base_modules)
    adapter_is_multimodal = _is_multimodal_name(pair.module)
    if base_is_multimodal and not adapter_is_multimodal:
        return "The adapter was trained on the model's text-only class, and the base model is multimodal. "
    if adapter_is_multimodal and not base_is_multimodal:
        return "The adapter was trained on the model's multimodal class, and the base model is text-only. "
    return ""


def _is_multimodal_name(module: str) -> bool:
    return "language_model" in module or "text_model" in module


@rules.rule("error", unless=NO_TEXT_LORA)
def duplicate_module(check: Check) -> Problems:
    """Two modules with different names mean the same layer to the server, which keeps only one."""
    uses = Counter([placed.served_name for placed in check.layers.placements])
    if len(uses) == len(check.layers.placements):
        return
    pairs = _select(check, lambda placed: uses[placed.served_name] > 1)
    if pairs:
        yield Problem(
            f"{among_modules(check, pairs)} are for the same layer as another module. "
            f"{check.engine.name} keeps only one of them.",
            Remedy("Save each adapter to its own file, with save_pretrained()."),
            keys_of(pairs),
        )


@rules.rule("error", unless=[*NO_TEXT_LORA, "needs-conversion", "new-vocabulary"])
def shape_mismatch(check: Check) -> Problems:
    """A module's LoRA weights do not have the shape of its layer, so the adapter is for another base model.

    vLLM rejects a tensor that is too wide. One that is too narrow it silently copies into a corner of the layer.
    """
    misfits = [placed for placed in check.layers.placements if not _fits(check, placed)]
    if not misfits:
        return

    first = misfits[0]
    pairs = [placed.pair for placed in misfits]
    unit = " values" if isinstance(first.size, int) else ""
    message = (
        f"{among_modules(check, pairs)} do not fit the base model. The first of them expects a weight of "
        f"shape {first.pair.weight_shape}. In the base model, that weight has {first.size}{unit}."
    )

    if first.fused and first.size == first.pair.weight_shape[::-1]:
        message += " PEFT swapped the input and output dimensions of these experts."
        remedy = Remedy(fix=Fix(Conversion.EXPERT_LAYOUT))
    else:
        remedy = Remedy(_CHECK_BASE)

    if any(_is_too_large(placed) for placed in misfits):
        effect = "cannot apply a tensor that is larger than its layer."
    else:
        effect = "can load a tensor that is smaller than its layer without an error, and then gives wrong answers."
    yield Problem(message, remedy, keys_of(pairs), f"{check.engine.name} {effect}")


def _fits(check: Check, placed: Placement) -> bool:
    """Whether the module has the shape of its layer, or there is no shape to compare it with."""
    shape = placed.pair.weight_shape
    if placed.size == shape or placed.size is None or not placed.in_base:
        return True
    if placed.support == "embedding" and check.base and isinstance(placed.size, tuple) and placed.size[1] == shape[1]:
        return check.engine.serves_embedding_rows(check.base, shape[0])
    is_conv1d = placed.support is None and placed.size == shape[::-1]  # as GPT-2 stores weights
    return is_conv1d or placed.size == math.prod(shape)


def _is_too_large(placed: Placement) -> bool:
    shape = placed.pair.weight_shape
    if isinstance(placed.size, tuple):
        return any(length > limit for length, limit in zip(shape, placed.size, strict=False))
    return math.prod(shape) > (placed.size or 0)


def lost_modules(check: Check, new_names: Mapping[str, str] = {}) -> list[str] | UncheckedError:
    """Return the targeted modules that have no tensors, or the error that prevented the search for them."""
    training = check.facts.training
    live_modules = training.lora_modules if training else None
    if live_modules is not None and len(check.adapter.pairs) >= live_modules:
        return []
    try:
        return missing_modules(check.layers, new_names)
    except UncheckedError as error:
        return error


@rules.rule("error", unless=[*NO_TEXT_LORA, "unpaired-tensor", "extra-tensor", "unsupported-feature", "shape-mismatch"])
def missing_module(check: Check) -> Problems:
    """The config targets a layer of the base model, and the weights file has no tensors for it.

    They were lost when the adapter was saved or filtered, or the adapter is for a model with fewer layers. The server
    loads it without any message.
    """
    names = lost_modules(check)
    if isinstance(names, list) and names:
        yield Problem(
            f"The config targets {count(len(names), 'module')} for which the file has no tensors ({some(names)}). "
            f"{check.engine.name} serves those layers as in the base model.",
            Remedy(
                "Use a complete save, or rebuild it with `servable-lora fix --shards CHECKPOINT`. If you removed "
                "them on purpose, list them in exclude_modules in the config."
            ),
        )


@rules.rule("unchecked", unless=NO_TEXT_LORA)
def unchecked_targets(check: Check) -> Problems:
    """A regular expression in `target_modules` or `exclude_modules` is past the limits in docs/security.md."""
    targets = check.config.target_modules
    has_expression = isinstance(check.config.exclude_modules, str) or (
        isinstance(targets, str) and targets != "all-linear"
    )
    if not has_expression:
        return

    error = lost_modules(check)
    if isinstance(error, UncheckedError):
        yield Problem(
            f"{error}, so it is not known whether every targeted layer has its tensors.",
            Remedy("List the modules by name in the config."),
        )


@rules.rule("error", unless=NO_TEXT_LORA, stops_preflight=True)
def rejected_module(check: Check) -> Problems:
    """The layer exists, but this version of the server does not support LoRA on it, and rejects the adapter."""
    pairs = [placed.pair for placed in check.layers.with_support("rejected")]
    if pairs:
        yield Problem(
            f"{check.engine} does not support LoRA on {among_modules(check, pairs)}.",
            Remedy("To serve an adapter, train again without these modules in target_modules.", MERGE),
            keys_of(pairs),
            "It rejects the adapter.",
        )


@rules.rule("error", unless=NO_TEXT_LORA, stops_preflight=True)
def ignored_module(check: Check) -> Problems:
    """The layer exists, but this version of the server cannot apply LoRA to it. It applies the rest of the adapter.

    In vLLM 0.35, Phi-3's `qkv_proj` is one such layer. Another is the router (`mlp.gate`) of Qwen3-MoE and of several
    other mixtures of experts, which `target_modules="all-linear"` includes.
    """

    def is_ignored(placed: Placement) -> bool:
        misnamed_experts = bool(check.layers.expert_layout and placed.experts) and placed.support is None
        return not placed.zero and (placed.support == "ignored" or misnamed_experts)

    pairs = _select(check, is_ignored)
    if pairs:
        yield Problem(
            f"{check.engine} loads the adapter but ignores {among_modules(check, pairs)}.",
            Remedy(
                f"To serve an adapter, train again {_without(check, pairs)}, or try another version of "
                f"{check.engine.name}.",
                MERGE,
            ),
            keys_of(pairs),
        )


def _without(check: Check, pairs: list[LoraPair]) -> str:
    """Return the words that say how to train without these modules.

    PEFT moves a router from `target_modules` to `target_parameters`, which `exclude_modules` does not affect.
    """

    def is_among_pairs(parameter: str) -> bool:
        return any(f".{pair.module}.weight".endswith(f".{parameter}") for pair in pairs)

    modules = check.config.target_modules
    parameters = check.config.target_parameters or []
    kept = sorted(name for name in parameters if not is_among_pairs(name))

    keeps_all_parameters = len(kept) == len(parameters)
    leaves_no_target = not (modules or kept)
    if keeps_all_parameters or leaves_no_target or not isinstance(modules, list):
        return "without these modules in target_modules"
    return f"with target_modules={sorted(modules)} and target_parameters={kept}"


@rules.rule("unchecked", unless=[*NO_TEXT_LORA, "unmatched-module", "ignored-module"], settled_by_parity=True)
def unchecked_module(check: Check) -> Problems:
    """What the server does with a module is not known, or the base model's files do not show the module's shape."""

    def is_unchecked(placed: Placement) -> bool:
        if placed.support is None:
            return True
        if placed.support in ("ignored", "rejected"):
            return False
        is_harmless = placed.zero and placed.support == "tower"
        return placed.size is None and not is_harmless

    if not check.layers.layout:
        return

    pairs = _select(check, is_unchecked)
    if pairs:
        yield Problem(
            f"{among_modules(check, pairs)} could not be compared with the layers that {check.engine} applies LoRA to.",
            Remedy(f"If the base model is quantized, pass the unquantized one with --base. {RUN_SMOKE_TEST}"),
            keys_of(pairs),
        )


@rules.per_engine("error")
def expert_layout() -> None:
    """The LoRA weights of the experts have a layout that the engine does not support.

    They are either *fused*, with one tensor for all experts of a layer, or stored *per expert*.
    """


@rules.per_engine(
    "error",
    unless=[*NO_TEXT_LORA, "unmatched-module", "unpaired-tensor", "empty-tensor", "flat-tensor", "cannot-start"],
)
def missing_projection() -> None:
    """The engine joins several projections into one layer, and needs LoRA on more of them than the adapter has."""


def lacking_projections(check: Check, missing: Mapping[str, Shape | None], effect: str) -> Problem:
    has_unknown_shape = None in missing.values()
    return Problem(
        f"There are no LoRA weights for {some(list(missing))}. {check.engine} joins such projections into one layer, "
        f"and {effect}.",
        Remedy(fix=Fix(Conversion.FILL_PROJECTIONS, merge=has_unknown_shape)),
    )
