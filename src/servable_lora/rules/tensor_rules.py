"""Do the tensors describe a usable LoRA update?"""

import math
from collections.abc import Callable, Sequence

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import keys_of
from servable_lora.artifacts.evidence import RepairKind, find_repair
from servable_lora.formats.scanning import SCANNED_BYTES, Tensor
from servable_lora.rules import (
    Check,
    Conversion,
    Fix,
    Problem,
    Problems,
    Remedy,
    RuleGroup,
    Topic,
)
from servable_lora.rules.file_rules import recover_weights
from servable_lora.text import count, some

rules = RuleGroup("Tensors", Topic.TENSORS)


def _among(check: Check, names: Sequence[str], fault: str) -> str:
    """Return a sentence that counts the tensors with this fault and names some of them."""
    return f"{len(names)} of {len(check.tensors)} tensors {fault} ({some([keys.short(name) for name in names])})."


@rules.rule("error", unless=["unsupported-feature"], stops_preflight=True)
def unsaved_weights(check: Check) -> Problems:
    """Training changed weights of the base model that an adapter does not hold, so the served model lacks them."""
    if check.facts.training and check.facts.training.unsaved_parameters:
        names = check.facts.training.unsaved_parameters
        short_names = [keys.short(name) for name in names]
        yield Problem(
            f"Training changes weights that are not part of the adapter ({some(short_names)}). "
            f"{check.engine.name} serves the base model's original values for them.",
            Remedy("Freeze them, or call PEFT's merge_and_unload() and save the result before the process ends."),
            names,
        )


@rules.rule("error")
def empty_tensor(check: Check) -> Problems:
    """A tensor holds no values. vLLM fails with "tuple index out of range", or loads it and applies nothing.

    Under DeepSpeed ZeRO-3 each rank holds a shard of every parameter above `stage3_param_persistence_threshold`, and
    `model.save_pretrained()` writes an empty placeholder for it. That is why a small LoRA rank can work and a larger
    one fail.
    """
    names = check.adapter.keys_by_form(lambda tensor: tensor.empty)
    if names:
        flat = any(len(check.tensors[name].shape) < 2 for name in names)
        effect = "fails when it loads the adapter" if flat else "loads them and applies nothing"
        yield Problem(
            f"{_among(check, names, 'are empty')} They were saved under DeepSpeed ZeRO-3 without being gathered.",
            recover_weights(check),
            names,
            f"{check.engine.name} {effect}.",
        )


@rules.rule("error")
def flat_tensor(check: Check) -> Problems:
    """A `lora_A` or `lora_B` is a vector and not a matrix: a shard or a flattened parameter was saved in its place.

    vLLM fails with "tuple index out of range".
    """
    flat = check.adapter.keys_by_form(lambda tensor: len(tensor.shape) < 2 and not tensor.empty)
    names = [name for name in flat if keys.split_lora_key(name)]

    if names:
        yield Problem(
            f"{_among(check, names, 'have one dimension instead of two')} They were saved from a sharded model.",
            recover_weights(check),
            names,
            f"{check.engine.name} fails when it loads the adapter.",
        )


@rules.rule("error", unless=["manifest-mismatch", "zero-update"])
def erased_tensor(check: Check) -> Problems:
    """A part of the weights file is zero bytes, as after a crash or an unfinished download. The server loads it.

    Zeros that begin and end with a tensor or a row can be sound, and are left to `zero-tensor`.
    """
    names = check.adapter.erased
    if names:
        yield Problem(
            f"{_among(check, names, 'have lost values')} A part of the file is zero bytes, as a crash or an unfinished "
            f"copy leaves it. {check.engine.name} loads it without an error.",
            Remedy("Copy or download the file again, or use another checkpoint."),
            names,
        )


@rules.rule("error")
def unpaired_tensor(check: Check) -> Problems:
    """A module has a `lora_A` without its `lora_B`, or the reverse. The server fails when it loads the adapter."""
    names = [name for name in check.adapter.outside_pairs if keys.split_lora_key(name)]
    if names:
        yield Problem(
            _among(check, names, "have no matching lora_A or lora_B"),
            Remedy("Save it again with save_pretrained(), without filtering the state dict."),
            names,
            f"{check.engine.name} rejects the adapter.",
        )


@rules.rule("error", unless=["unsupported-feature", "needs-conversion", "saved-module", "new-vocabulary"])
def extra_tensor(check: Check) -> Problems:
    """A tensor's name does not end in `lora_A.weight` or `lora_B.weight`. vLLM says "is unsupported LoRA weight".

    Either the adapter's name was left in the keys (`lora_A.default.weight`), or full weights were saved, as PEFT
    does with the embeddings when it finds them resized.
    """
    engine = check.engine

    def is_extra(name: str) -> bool:
        if keys.split_lora_key(name) or keys.copied_module(name) or keys.is_head(name):
            return False
        is_harmless = check.evidence.equals_base.get(name) and engine.passes_over(name)
        return not is_harmless

    names = [name for name in check.adapter.outside_pairs if is_extra(name)]
    if not names:
        return

    if any(".lora_" in name for name in names):
        remedy = Remedy(fix=Fix(Conversion.RENAME))
    else:
        fix = Fix(Conversion.DROP_COPIES, merge=True)
        remedy = Remedy("If they were trained, they cannot be part of an adapter.", fix)
    yield Problem(
        _among(check, names, "are not named as lora_A or lora_B weights"),
        remedy,
        names,
        f"{check.engine.name} rejects the adapter.",
    )


@rules.rule("error", unless=["extra-tensor", "unpaired-tensor", "flat-tensor", "empty-tensor"])
def no_lora_tensors(check: Check) -> Problems:
    """The weights file holds tensors, but no `lora_A` and `lora_B`."""
    if check.tensors and not check.adapter.pairs:
        yield Problem(
            f"The weights file holds no LoRA weights, so {check.engine.name} has nothing to apply.",
            recover_weights(check),
        )


def _lora_tensors(check: Check, test: Callable[[Tensor], bool]) -> list[str]:
    """Return the names of the LoRA weights and heads whose type and shape pass the test."""
    return [name for name in check.adapter.keys_by_form(test) if keys.split_lora_key(name) or keys.is_head(name)]


@rules.rule("error")
def integer_tensor(check: Check) -> Problems:
    """A LoRA weight was quantized to integers. The server has no scales for them, and takes them as the weights."""
    names = _lora_tensors(check, lambda tensor: tensor.dtype.startswith(("I", "U", "BOOL")))
    if names:
        yield Problem(
            f"{_among(check, names, 'hold integers')} {check.engine.name} uses them as they are, without any scale.",
            Remedy("Use the adapter from before it was quantized."),
            names,
        )


@rules.rule("error")
def extra_dimension(check: Check) -> Problems:
    """A linear layer's `lora_A` or `lora_B` has more than two dimensions. The server fails when it loads them."""
    too_deep = check.adapter.keys_by_form(lambda tensor: len(tensor.shape) > 2)
    if not too_deep:
        return
    pairs = (pair for pair in check.adapter.pairs if max(len(pair.a.shape), len(pair.b.shape)) > 2)
    names = keys_of(pair for pair in pairs if check.layers.place(pair).support == "applied")
    if names:
        yield Problem(
            _among(check, names, "belong to a linear layer, but are not two matrices"),
            Remedy("Save the adapter again with PEFT's save_pretrained(), or remove the further dimensions."),
            names,
            f"{check.engine.name} fails when it loads the adapter.",
        )


@rules.rule("warning")
def float8_tensor(check: Check) -> Problems:
    """A LoRA weight is stored in 8-bit floats. The server uses it, but rounding has changed it by a few percent."""
    names = _lora_tensors(check, lambda tensor: SCANNED_BYTES.get(tensor.dtype) == 1)
    if names:
        yield Problem(
            f"{_among(check, names, 'are stored in 8-bit floats')} If training had more bits, the answers can differ.",
            Remedy("Evaluate the served model, or use a save in 16 or 32 bits."),
            names,
        )


@rules.rule("unchecked", unless=["integer-tensor", "extra-dimension"])
def unusual_tensor(check: Check) -> Problems:
    """A LoRA weight belongs to a convolution, or is stored in a rare type of number, so it is not checked."""
    names = _lora_tensors(check, lambda tensor: len(tensor.shape) > 2 or tensor.dtype not in SCANNED_BYTES)
    if names:
        yield Problem(
            _among(check, names, "are not floating-point matrices, and were not checked"),
            Remedy("Apply LoRA only to linear layers, and save the weights as bfloat16, float16 or float32."),
            names,
        )


@rules.rule("error")
def non_finite(check: Check) -> Problems:
    """A tensor holds NaN or infinity. vLLM loads it, and it can corrupt other requests, even to the base model."""
    names = [name for name, tensor in check.tensors.items() if tensor.max_abs and not math.isfinite(tensor.max_abs)]
    if names:
        yield Problem(
            f"{_among(check, names, 'hold NaN or infinity')} {check.engine.name} loads them and gives invalid output.",
            Remedy("Use an earlier checkpoint. If training diverged, lower the learning rate or train in bfloat16."),
            names,
        )


@rules.rule("error", unless=["needs-conversion"])
def rank_mismatch(check: Check) -> Problems:
    """A tensor's rank is not `r` from the config. The server takes the scale from the config, so it is wrong."""
    wrong = check.layers.wrong_ranks
    if not wrong:
        return

    first = wrong[0]
    scope = " for all experts together" if first.fused else ""
    yield Problem(
        f"The LoRA rank of {count(len(wrong), 'module')} differs from the config. {first.pair.module} has "
        f"{first.pair.a.shape[0]} in lora_A and {first.pair.b.shape[1]} in lora_B, and the config says "
        f"{check.layers.expected_rank(first)}{scope}.",
        Remedy(
            "The tensors do not show the correct scale, so pass the config that training used: "
            "`servable-lora fix --config FILE`."
        ),
        keys_of(placed.pair for placed in wrong),
        f"{check.engine.name} applies the adapter with a wrong scale.",
    )


@rules.rule("error", unless=["empty-tensor", "flat-tensor"])
def zero_update(check: Check) -> Problems:
    """`lora_B @ lora_A` is zero in every module, and no head was trained. The server answers as the base model does."""
    pairs = check.adapter.pairs
    if not check.adapter.has_zero_update:
        return

    effect = f"so {check.engine.name} answers as the base model does."
    if all(check.config.scale(pair.module) == 0 for pair in pairs):
        yield Problem(f"lora_alpha is 0, {effect}", Remedy("Set it to the value that training used."))
    elif not _has_other_trained_weights(check):
        yield Problem(
            f"In every module lora_A or lora_B is all zero, as before the first training step, {effect}",
            Remedy("Use a later checkpoint. If they are all like this, check that the LoRA weights get gradients."),
            keys_of(pairs),
        )


def _has_other_trained_weights(check: Check) -> bool:
    """Whether the adapter has a trained classification head, or a whole module that differs from the base model's."""
    is_erased = not any(pair.a.max_abs or pair.b.max_abs for pair in check.adapter.pairs)
    if is_erased or (check.facts.training and check.facts.training.step == 0):
        return False

    has_trained_head = any(head.max_abs for head in check.adapter.heads.values())
    return has_trained_head or False in check.evidence.equals_base.values()


@rules.rule("warning", unless=["zero-update", "erased-tensor", "empty-tensor", "flat-tensor"])
def zero_tensor(check: Check) -> Problems:
    """`lora_B @ lora_A` is zero in some modules. That is normal for layers that the training data never reached."""
    is_filled = find_repair(check.facts.repairs, RepairKind.FILL_PROJECTIONS) is not None
    zero = [pair for pair in check.adapter.zero_pairs.values() if pair.a.max_abs or not is_filled]
    if zero:
        yield Problem(
            f"In {len(zero)} of {len(check.adapter.pairs)} modules the LoRA update is zero "
            f"({some([pair.module for pair in zero])}), so those layers are served as in the base model.",
            Remedy("If they were meant to be trained, check that they get gradients."),
            keys_of(zero),
        )
