"""Does each pair reach a layer of the base?

vLLM checks only the last part of a name, but attaches tensors by their full path and checks no shapes.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from servable_lora.model import keys
from servable_lora.model.adapter import Pair
from servable_lora.model.base import Shape
from servable_lora.rules.case import Case, Placement, keys_of
from servable_lora.rules.core import Family, Problem
from servable_lora.rules.features import MERGE
from servable_lora.text import some

rules = Family()

_MOOT = ("unsupported-architecture", "pooling-task")
_CHECK_BASE = "Check that this is the base, and the model class, that the adapter was trained on."


def _select(case: Case, test: Callable[[Placement], object]) -> list[Pair]:
    return [placed.pair for placed in case.placements if test(placed)]


def _among(case: Case, pairs: list[Pair]) -> str:
    return f"{len(pairs)} of {len(case.adapter.pairs)} modules ({some([pair.module for pair in pairs])})"


def _base_shape(case: Case, placed: Placement) -> Shape | None:
    module = case.base_modules.get(placed.served_name)
    return case.base.modules[module] if case.base and module else None


def _is_wrapped(placed: Placement) -> bool:
    return placed.fate is None and keys.without_wrappers(placed.pair.module) != placed.pair.module


@rules.rule("error", unless=_MOOT)
def unmatched_module(case: Case) -> Iterator[Problem]:
    """A module's full path names no layer of the base.

    If the last part of the path is one that vLLM knows, it loads the adapter, logs nothing, and leaves those tensors
    unused. Common causes are a wrapper's segment in the path (`module.`, `_orig_mod.`), the text and multimodal
    classes of a model mixed up, and a base with fewer layers.
    """
    kinds = {keys.any_layer(name) for name in case.base_modules}

    def is_unmatched(placed: Placement) -> bool:
        if placed.served_name in case.base_modules:
            return False
        if case.layout is None:
            return _is_wrapped(placed)
        return placed.fate is None or keys.any_layer(placed.served_name) in kinds

    if pairs := _select(case, is_unmatched):
        yield Problem(
            f"{_among(case, pairs)} match no layer of the base. vLLM ignores them or rejects the adapter.",
            "Save from the model itself, not from its DDP, FSDP or torch.compile wrapper."
            if _select(case, _is_wrapped)
            else _CHECK_BASE,
            keys_of(pairs),
        )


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
        shape, wanted = _base_shape(case, placed), placed.pair.weight_shape
        return shape in (None, wanted) or (placed.fate is None and shape == wanted[::-1])  # as GPT-2 stores weights

    if wrong := [placed for placed in case.placements if not fits(placed)]:
        pairs = [placed.pair for placed in wrong]
        yield Problem(
            f"{_among(case, pairs)} do not fit the base. The first is for a weight of shape "
            f"{pairs[0].weight_shape}, and the base's has {_base_shape(case, wrong[0])}.",
            _CHECK_BASE,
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
    if pairs := _select(case, lambda placed: placed.fate == "ignored" and not case.is_zero(placed.pair)):
        yield Problem(
            f"{case.target} loads the adapter but ignores {_among(case, pairs)}.",
            f"Leave them out of target_modules, try another version of vLLM, or {MERGE}.",
            keys_of(pairs),
        )


@rules.rule("unchecked", unless=[*_MOOT, "unmatched-module"])
def unchecked_module(case: Case) -> Iterator[Problem]:
    """What vLLM does with a module is not recorded, or its shape could not be read from the base.

    This covers a vision or audio tower, which needs `--enable-tower-connector-lora`, and a quantized base whose
    shapes no manifest gives.
    """
    if case.layout is None:
        return
    if pairs := _select(case, lambda placed: placed.fate == "tower" and not case.is_zero(placed.pair)):
        yield Problem(
            f"{_among(case, pairs)} are outside the language model. vLLM ignores them without "
            "--enable-tower-connector-lora, and what it does with that flag was not checked.",
            "Adapt the language model alone, or serve with that flag and compare the output with the trained model's.",
            keys_of(pairs),
        )
    applied = ("applied", "embedding")
    if pairs := _select(case, lambda p: p.fate is None or (p.fate in applied and _base_shape(case, p) is None)):
        yield Problem(
            f"{_among(case, pairs)} could not be compared with the layers that {case.target} adapts.",
            "If the base is quantized, verify with the unquantized model as --base. "
            "Otherwise compare the served model's output with the trained model's.",
            keys_of(pairs),
        )
