"""Does each pair reach a layer of the base?

vLLM checks only the last part of a name, but attaches tensors by their full path and checks no shapes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from servable_lora.model import keys
from servable_lora.model.adapter import Pair
from servable_lora.rules.case import Case, Placement, keys_of
from servable_lora.rules.core import Family, Problem
from servable_lora.rules.features import FIX, MERGE, SMOKE
from servable_lora.text import some

rules = Family()

_MOOT = ("unsupported-architecture", "pooling-task")
_CHECK_BASE = "Check that this is the base, and the model class, that the adapter was trained on."


def _select(case: Case, test: Callable[[Placement], object]) -> list[Pair]:
    return [placed.pair for placed in case.placements if test(placed)]


def _among(case: Case, pairs: list[Pair]) -> str:
    return f"{len(pairs)} of {len(case.adapter.pairs)} modules ({some([pair.module for pair in pairs])})"


def _is_wrapped(placed: Placement) -> bool:
    return placed.fate is None and keys.without_wrappers(placed.pair.module) != placed.pair.module


@rules.rule("error", unless=_MOOT)
def unmatched_module(case: Case) -> Iterator[Problem]:
    """A module's full path names no layer of the base.

    If the last part of the path is one that vLLM knows, it loads the adapter, logs nothing, and leaves those tensors
    unused. Common causes are a wrapper's segment in the path (`module.`, `_orig_mod.`), the text and multimodal
    classes of a model mixed up, and a base with fewer layers.
    """
    kinds = {keys.any_layer(name) for name in (*case.base_modules, *case.base_experts)}

    def is_unmatched(placed: Placement) -> bool:
        if placed.in_base:
            return False
        if case.layout is None:
            return _is_wrapped(placed)
        return (
            placed.fate is None or keys.any_layer(keys.expert_layer(placed.served_name) or placed.served_name) in kinds
        )

    if pairs := _select(case, is_unmatched):
        yield Problem(
            f"{_among(case, pairs)} match no layer of the base. vLLM ignores them or rejects the adapter.",
            _remedy_for_unmatched(case, pairs[0]),
            keys_of(pairs),
        )


def _remedy_for_unmatched(case: Case, pair: Pair) -> str:
    if _select(case, _is_wrapped):
        return f"It was saved from a DDP, FSDP or torch.compile wrapper. {FIX} renames the keys."
    if keys.is_expert(pair.module) and case.base_experts:
        return f"vLLM calls the experts {keys.any_layer(next(iter(case.base_experts)))}. {FIX} renames the keys."
    multimodal = any("language_model" in name or "text_model" in name for name in case.base_modules)
    if multimodal != ("language_model" in pair.module or "text_model" in pair.module):
        trained, served = ("text-only", "multimodal") if multimodal else ("multimodal", "text-only")
        later = (
            " vLLM 0.33 and later find such names by themselves."
            if multimodal and case.layout and not case.layout.text_prefix
            else ""
        )
        return (
            f"It was trained on the model's {trained} class, and the base is {served}. {FIX} renames the keys.{later}"
        )
    return f"{_CHECK_BASE} If only the start of the names is wrong, {FIX} renames them."


@rules.rule("error", unless=_MOOT)
def duplicate_module(case: Case) -> Iterator[Problem]:
    """Two differently named pairs mean the same layer to vLLM, which keeps only one."""
    uses = Counter(placed.served_name for placed in case.placements)
    if pairs := _select(case, lambda placed: uses[placed.served_name] > 1):
        yield Problem(
            f"{_among(case, pairs)} share their layer with another, and vLLM keeps only one.",
            "Save one adapter to a file, with save_pretrained().",
            keys_of(pairs),
        )


@rules.rule("error", unless=[*_MOOT, "needs-conversion", "new-vocabulary"])
def shape_mismatch(case: Case) -> Iterator[Problem]:
    """A pair does not have its layer's shape, so the adapter is for another base.

    vLLM rejects a factor that is too wide. One that is too narrow it silently copies into a corner of the layer.
    """

    def fits(placed: Placement) -> bool:
        size, shape = placed.size, placed.pair.weight_shape
        is_conv1d = placed.fate is None and size == shape[::-1]  # as GPT-2 stores weights
        return size in (None, shape, math.prod(shape)) or is_conv1d or not placed.in_base

    if wrong := [placed for placed in case.placements if not fits(placed)]:
        first, pairs = wrong[0], [placed.pair for placed in wrong]
        swapped = first.fused and first.size == first.pair.weight_shape[::-1]
        yield Problem(
            f"{_among(case, pairs)} do not fit the base. The first is for a weight of shape "
            f"{first.pair.weight_shape}, and the base's has {first.size}{' values' * isinstance(first.size, int)}.",
            f"PEFT took these experts' inputs for their outputs. {FIX} swaps them back." if swapped else _CHECK_BASE,
            keys_of(pairs),
        )


@rules.rule("error", unless=_MOOT, irreparable=True)
def rejected_module(case: Case) -> Iterator[Problem]:
    """The layer exists, but this version of vLLM takes no LoRA on it for this architecture, and rejects the adapter."""
    if pairs := _select(case, lambda placed: placed.fate == "rejected"):
        yield Problem(
            f"{case.target} takes no LoRA on {_among(case, pairs)}, and rejects the adapter.",
            f"Leave them out of target_modules, or {MERGE}.",
            keys_of(pairs),
        )


@rules.rule("error", unless=_MOOT, irreparable=True)
def ignored_module(case: Case) -> Iterator[Problem]:
    """The layer exists, but this version of vLLM cannot put LoRA on it. It loads the adapter and applies the rest.

    Phi-3's `qkv_proj` in vLLM 0.35 is one such layer.
    """

    def is_ignored(placed: Placement) -> bool:
        misnamed_experts = bool(case.expert_layout and placed.experts) and placed.fate is None
        return not placed.zero and (placed.fate == "ignored" or misnamed_experts)

    if pairs := _select(case, is_ignored):
        yield Problem(
            f"{case.target} loads the adapter but ignores {_among(case, pairs)}.",
            f"Leave them out of target_modules, try another version of vLLM, or {MERGE}.",
            keys_of(pairs),
        )


@rules.rule("warning", unless=[*_MOOT, "missing-flag"])
def tower_lora(case: Case) -> Iterator[Problem]:
    """The adapter changes a vision or audio tower, or its connector, for which vLLM's support is experimental.

    Without `--enable-tower-connector-lora`, vLLM ignores that part. Where it is all zero, no flag is needed.
    """
    if pairs := [placed.pair for placed in case.placed("tower")]:
        yield Problem(
            f"{_among(case, pairs)} are outside the language model, and need --enable-tower-connector-lora.",
            "vLLM calls that experimental: compare its answers about an image or a sound with the trained model's.",
            keys_of(pairs),
        )


@rules.rule("unchecked", unless=[*_MOOT, "unmatched-module", "ignored-module"])
def unchecked_module(case: Case) -> Iterator[Problem]:
    """What vLLM does with a module is not recorded, or the base's files do not show the module's shape."""

    def is_unchecked(placed: Placement) -> bool:
        harmless = placed.zero and placed.fate == "tower"
        return placed.fate is None or (
            placed.size is None and placed.fate not in ("ignored", "rejected") and not harmless
        )

    if case.layout and (pairs := _select(case, is_unchecked)):
        yield Problem(
            f"{_among(case, pairs)} could not be compared with the layers that {case.target} adapts.",
            f"If the base is quantized, verify with the unquantized model as --base. Otherwise {SMOKE}",
            keys_of(pairs),
        )
