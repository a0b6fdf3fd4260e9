"""Do the tensors make a sound update?"""

import math
from collections.abc import Iterator, Sequence

from servable_lora.model import keys
from servable_lora.model.entries import FLOAT_BYTES
from servable_lora.rules.case import Case, keys_of
from servable_lora.rules.core import Family, Problem
from servable_lora.rules.features import FIX, MERGE
from servable_lora.rules.files import recover_weights
from servable_lora.text import count, some

rules = Family()


def _among(case: Case, names: Sequence[str], fault: str) -> str:
    return f"{len(names)} of {len(case.tensors)} tensors {fault} ({some([keys.short(name) for name in names])})."


@rules.rule("error")
def empty_tensor(case: Case) -> Iterator[Problem]:
    """A tensor holds no values.

    Under DeepSpeed ZeRO-3 each rank holds a shard of every parameter above `stage3_param_persistence_threshold`, and
    `model.save_pretrained()` writes an empty placeholder for it. That is why a small rank can work and a larger fail.
    """
    if names := [name for name, tensor in case.tensors.items() if tensor.empty]:
        flat = any(len(case.tensors[name].shape) < 2 for name in names)
        effect = 'fails with "tuple index out of range"' if flat else "loads them and applies nothing"
        yield Problem(
            f"{_among(case, names, 'hold no values')} They were saved under ZeRO-3 without being gathered. "
            f"vLLM {effect}.",
            recover_weights(case),
            names,
        )


@rules.rule("error")
def flat_tensor(case: Case) -> Iterator[Problem]:
    """A LoRA factor is a vector and not a matrix: a shard or a flattened parameter was saved in its place."""
    names = [n for n, t in case.tensors.items() if len(t.shape) < 2 and not t.empty and keys.split_factor(n)]
    if names:
        yield Problem(
            f"{_among(case, names, 'are flat, not matrices')} They were saved from a sharded model. "
            'vLLM fails with "tuple index out of range".',
            recover_weights(case),
            names,
        )


@rules.rule("error")
def unpaired_tensor(case: Case) -> Iterator[Problem]:
    """A module has only one of its two factors. vLLM fails as it loads the adapter."""
    paired = set(keys_of(case.adapter.pairs))
    if names := [name for name in case.tensors if name not in paired and keys.split_factor(name)]:
        yield Problem(
            f"{_among(case, names, 'lack their other factor')} vLLM rejects the adapter.",
            "Save it again with save_pretrained(), without filtering the state dict.",
            names,
        )


@rules.rule(
    "error",
    unless=[
        "unsupported-feature",
        "needs-conversion",
        "saved-module",
        "pooling-task",
        "classification-head",
        "new-vocabulary",
    ],
)
def extra_tensor(case: Case) -> Iterator[Problem]:
    """A tensor is not named as a LoRA factor. vLLM rejects the adapter: "is unsupported LoRA weight".

    Either the adapter's name was left in the keys (`lora_A.default.weight`), or whole weights were saved, as PEFT
    does with the embeddings when it finds them resized.
    """
    if names := [name for name in case.tensors if not keys.split_factor(name) and not keys.copied_module(name)]:
        misnamed = any(".lora_" in name for name in names)
        yield Problem(
            f"{_among(case, names, 'are not named as LoRA factors')} vLLM rejects the adapter.",
            f"{FIX} takes the adapter's name out of the keys."
            if misnamed
            else f"{FIX} drops those that equal the base's weights. For trained ones, {MERGE}.",
            names,
        )


@rules.rule("error", unless=["extra-tensor", "unpaired-tensor", "flat-tensor", "empty-tensor"])
def no_lora_tensors(case: Case) -> Iterator[Problem]:
    """The weights file holds tensors, but no LoRA factors."""
    if case.tensors and not case.adapter.pairs:
        yield Problem("The weights file holds no LoRA factors, so there is nothing to apply.", recover_weights(case))


@rules.rule("unchecked")
def unusual_tensor(case: Case) -> Iterator[Problem]:
    """A factor is a convolution's, or is not stored as 16-, 32- or 64-bit floats, so it is not checked."""
    names = [
        name
        for name, tensor in case.tensors.items()
        if (len(tensor.shape) > 2 or tensor.dtype not in FLOAT_BYTES) and keys.split_factor(name)
    ]
    if names:
        yield Problem(
            _among(case, names, "are not plain float matrices, and were not checked"),
            "Adapt only linear layers, and save the factors as bfloat16, float16 or float32.",
            names,
        )


@rules.rule("error")
def non_finite(case: Case) -> Iterator[Problem]:
    """A tensor holds NaN or infinity. vLLM loads it, and it can spoil other requests, even those to the base model."""
    if names := [name for name, tensor in case.tensors.items() if tensor.peak and not math.isfinite(tensor.peak)]:
        yield Problem(
            f"{_among(case, names, 'hold NaN or infinity')} vLLM loads them, and its answers turn to garbage.",
            "Use an earlier checkpoint. If training diverged, lower the learning rate or train in bfloat16.",
            names,
        )


@rules.rule("error", unless=["needs-conversion"])
def rank_mismatch(case: Case) -> Iterator[Problem]:
    """A factor's rank is not the one in the config. vLLM takes the scale from the config, so the update is wrong."""
    if found := [each for each in case.placements if not case.has_its_rank(each)]:
        first, wrong = found[0].pair, [placed.pair for placed in found]
        yield Problem(
            f"The ranks of {count(len(wrong), 'module')} disagree with the config. {first.module} has "
            f"{first.a.shape[0]} in A and {first.b.shape[1]} in B, and the config says "
            f"{case.rows_of_a(found[0])}{' for all experts together' * found[0].fused}. vLLM applies a wrong update.",
            "The scale cannot be told from the tensors. `servable-lora fix --config FILE` takes training's config.",
            keys_of(wrong),
        )


@rules.rule("error", unless=["empty-tensor", "flat-tensor"])
def zero_update(case: Case) -> Iterator[Problem]:
    """Every module's update is zero. vLLM loads the adapter and answers as the base model does."""
    pairs = case.adapter.pairs
    if not pairs or not all(case.is_zero(pair) for pair in pairs):
        return
    if all(case.config.scale(pair.module) == 0 for pair in pairs):
        yield Problem("lora_alpha is 0, so the adapter does nothing.", "Set it to the value that training used.")
    else:
        yield Problem(
            "Every module has a factor that is all zero, as before the first update, so the adapter does nothing.",
            "Use a later checkpoint. If they are all like this, check that the LoRA weights receive gradients.",
            keys_of(pairs),
        )


@rules.rule("warning", unless=["zero-update", "empty-tensor", "flat-tensor"])
def zero_tensor(case: Case) -> Iterator[Problem]:
    """Some modules have a zero update. That is normal for layers that the training data never reached."""
    if zero := [pair for pair in case.adapter.pairs if case.is_zero(pair)]:
        yield Problem(
            f"{len(zero)} of {len(case.adapter.pairs)} modules have a zero update "
            f"({some([pair.module for pair in zero])}).",
            "If they were meant to be trained, check that they receive gradients.",
            keys_of(zero),
        )
