"""Does each of the adapter's modules reach a layer of the base model?

vLLM checks only the last part of a name, but attaches tensors by their full path and checks no shapes.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import LoraPair, keys_of
from servable_lora.errors import UncheckedError
from servable_lora.rules import MERGE, CheckInput, Conversion, Fix, Problem, Problems, Remedy, RuleGroup, Target
from servable_lora.rules.coverage import missing_modules
from servable_lora.rules.placement import Placement
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import count, some

rules = RuleGroup("Modules")

NO_TEXT_LORA = ("unsupported-architecture", "pooling-task")
"""Where one of these rules reports, the layers of the text generation model do not matter."""

_CHECK_BASE = "Check that training used this base model and the same model class. If not, pass that model with --base."


def _select(check: CheckInput[Target], test: Callable[[Placement], object]) -> list[LoraPair]:
    return [placed.pair for placed in check.layers.placements if test(placed)]


def among_modules(check: CheckInput[Target], pairs: list[LoraPair]) -> str:
    return f"{len(pairs)} of {len(check.adapter.pairs)} modules ({some([pair.module for pair in pairs])})"


def _is_wrapped(placed: Placement) -> bool:
    return placed.support is None and keys.without_wrappers(placed.pair.module) != placed.pair.module


@rules.rule("error", unless=NO_TEXT_LORA)
def unmatched_module(check: CheckInput[Target]) -> Problems:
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

    if pairs := _select(check, is_unmatched):
        cause = _cause_of_unmatched(check, pairs[0])
        yield Problem(
            f"{among_modules(check, pairs)} match no layer of the model in {check.target.name}. {cause}".strip(),
            Remedy(
                "" if cause else f"That helps only if the start of the names is wrong. {_CHECK_BASE}",
                Fix(Conversion.RENAME),
            ),
            keys_of(pairs),
            f"vLLM {_effect_of_unmatched(check, pairs)}",
        )


def _effect_of_unmatched(check: CheckInput[Target], pairs: list[LoraPair]) -> str:
    layout = check.layers.layout
    known = {name.rpartition(".")[2] for name in layout.modules.get("applied", ())} if layout else set()
    if all(pair.module.rpartition(".")[2] in known and not keys.is_expert(pair.module) for pair in pairs):
        return "ignores these modules, without an error."
    return "rejects the adapter if it does not know the last part of a name. Otherwise it ignores these modules."


def _cause_of_unmatched(check: CheckInput[Target], pair: LoraPair) -> str:
    layers = check.layers
    if _select(check, _is_wrapped):
        return "The adapter was saved from a wrapper (DDP, FSDP, torch.compile or activation checkpointing). "
    if keys.is_expert(pair.module) and layers.base_experts:
        return f"The experts of the base model are named {keys.any_layer(next(iter(layers.base_experts)))}. "
    multimodal = any("language_model" in name or "text_model" in name for name in layers.base_modules)
    if multimodal != ("language_model" in pair.module or "text_model" in pair.module):
        trained, served = ("text-only", "multimodal") if multimodal else ("multimodal", "text-only")
        return f"The adapter was trained on the model's {trained} class, and the base model is {served}. "
    return ""


@rules.rule("error", unless=NO_TEXT_LORA)
def duplicate_module(check: CheckInput[Target]) -> Problems:
    """Two modules with different names mean the same layer to the server, which keeps only one."""
    uses = Counter(placed.served_name for placed in check.layers.placements)
    if pairs := _select(check, lambda placed: uses[placed.served_name] > 1):
        yield Problem(
            f"{among_modules(check, pairs)} are for the same layer as another module. "
            f"{check.target.name} keeps only one of them.",
            Remedy("Save each adapter to its own file, with save_pretrained()."),
            keys_of(pairs),
        )


@rules.rule("error", unless=[*NO_TEXT_LORA, "needs-conversion", "new-vocabulary"])
def shape_mismatch(check: CheckInput[Target]) -> Problems:
    """A module's LoRA weights do not have the shape of its layer, so the adapter is for another base model.

    vLLM rejects a tensor that is too wide. One that is too narrow it silently copies into a corner of the layer.
    """

    def fits(placed: Placement) -> bool:
        size, shape = placed.size, placed.pair.weight_shape
        is_conv1d = placed.support is None and size == shape[::-1]  # as GPT-2 stores weights
        return size in (None, shape, math.prod(shape)) or is_conv1d or not placed.in_base

    def is_too_large(placed: Placement) -> bool:
        size, shape = placed.size, placed.pair.weight_shape
        return any(map(operator.gt, shape, size)) if isinstance(size, tuple) else math.prod(shape) > (size or 0)

    if wrong := [placed for placed in check.layers.placements if not fits(placed)]:
        first, pairs = wrong[0], [placed.pair for placed in wrong]
        swapped = first.fused and first.size == first.pair.weight_shape[::-1]
        if any(map(is_too_large, wrong)):
            effect = "cannot apply a tensor that is larger than its layer."
        else:
            effect = "can load a tensor that is smaller than its layer without an error, and then gives wrong answers."
        yield Problem(
            f"{among_modules(check, pairs)} do not fit the base model. The first of them expects a weight of "
            f"shape {first.pair.weight_shape}. In the base model, that weight has {first.size}"
            f"{' values' * isinstance(first.size, int)}."
            f"{' PEFT swapped the input and output dimensions of these experts.' * swapped}",
            Remedy(fix=Fix(Conversion.EXPERT_LAYOUT)) if swapped else Remedy(_CHECK_BASE),
            keys_of(pairs),
            f"vLLM {effect}",
        )


def lost_modules(check: CheckInput[Target], new_names: Mapping[str, str] = {}) -> list[str] | UncheckedError:
    training = check.training
    if training and len(check.adapter.pairs) >= (training.lora_modules or 0):  # the live model had no more than these
        return []
    try:
        return missing_modules(check.layers, new_names)
    except UncheckedError as error:
        return error


@rules.rule("error", unless=[*NO_TEXT_LORA, "unpaired-tensor", "extra-tensor", "unsupported-feature", "shape-mismatch"])
def missing_module(check: CheckInput[Target]) -> Problems:
    """The config targets a layer of the base model, and the weights file has no tensors for it.

    They were lost when the adapter was saved or filtered, or the adapter is for a model with fewer layers. The server
    loads it without any message.
    """
    if isinstance(names := lost_modules(check), list) and names:
        yield Problem(
            f"The config targets {count(len(names), 'module')} for which the file has no tensors ({some(names)}). "
            f"{check.target.name} serves those layers as in the base model.",
            Remedy(
                "Use a complete save, or rebuild it with `servable-lora fix --shards CHECKPOINT`. If you removed "
                "them on purpose, list them in exclude_modules in the config."
            ),
        )


@rules.rule("unchecked", unless=NO_TEXT_LORA)
def unchecked_targets(check: CheckInput[Target]) -> Problems:
    """A regular expression in `target_modules` or `exclude_modules` is past the limits in docs/security.md."""
    has_expression = str in (type(check.config.target_modules), type(check.config.exclude_modules))
    if has_expression and isinstance(error := lost_modules(check), UncheckedError):
        yield Problem(
            f"{error}, so it is not known whether every targeted layer has its tensors.",
            Remedy("List the modules by name in the config."),
        )


@rules.rule("error", unless=NO_TEXT_LORA, stops_preflight=True)
def rejected_module(check: CheckInput[Target]) -> Problems:
    """The layer exists, but this version of the server does not support LoRA on it, and rejects the adapter."""
    if pairs := _select(check, lambda placed: placed.support == "rejected"):
        yield Problem(
            f"{check.target} does not support LoRA on {among_modules(check, pairs)}.",
            Remedy("To serve an adapter, train again without these modules in target_modules.", MERGE),
            keys_of(pairs),
            "It rejects the adapter.",
        )


@rules.rule("error", unless=NO_TEXT_LORA, stops_preflight=True)
def ignored_module(check: CheckInput[Target]) -> Problems:
    """The layer exists, but this version of the server cannot apply LoRA to it. It applies the rest of the adapter.

    In vLLM 0.35, Phi-3's `qkv_proj` is one such layer. Another is the router (`mlp.gate`) of Qwen3-MoE and of several
    other mixtures of experts, which `target_modules="all-linear"` includes.
    """

    def is_ignored(placed: Placement) -> bool:
        misnamed_experts = bool(check.layers.expert_layout and placed.experts) and placed.support is None
        return not placed.zero and (placed.support == "ignored" or misnamed_experts)

    if pairs := _select(check, is_ignored):
        yield Problem(
            f"{check.target} loads the adapter but ignores {among_modules(check, pairs)}.",
            Remedy(
                f"To serve an adapter, train again {_without(check, pairs)}, or try another version of "
                f"{check.target.name}.",
                MERGE,
            ),
            keys_of(pairs),
        )


def _without(check: CheckInput[Target], pairs: list[LoraPair]) -> str:
    """PEFT moves a router from `target_modules` to `target_parameters`, which `exclude_modules` does not affect."""
    modules, parameters = check.config.target_modules, check.config.target_parameters or []
    kept = sorted(name for name in parameters if not any(f".{p.module}.weight".endswith(f".{name}") for p in pairs))
    if len(kept) == len(parameters) or not isinstance(modules, list) or not (modules or kept):
        return "without these modules in target_modules"
    return f"with target_modules={sorted(modules)} and target_parameters={kept}"


@rules.rule("unchecked", unless=[*NO_TEXT_LORA, "unmatched-module", "ignored-module"], settled_by_parity=True)
def unchecked_module(check: CheckInput[Target]) -> Problems:
    """What the server does with a module is not known, or the base model's files do not show the module's shape."""

    def is_unchecked(placed: Placement) -> bool:
        harmless = placed.zero and placed.support == "tower"
        return placed.support is None or (
            placed.size is None and placed.support not in ("ignored", "rejected") and not harmless
        )

    if check.layers.layout and (pairs := _select(check, is_unchecked)):
        yield Problem(
            f"{among_modules(check, pairs)} could not be compared with the layers that {check.target} applies LoRA to.",
            Remedy(f"If the base model is quantized, pass the unquantized one with --base. {RUN_SMOKE_TEST}"),
            keys_of(pairs),
        )
