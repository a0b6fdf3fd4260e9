"""Does the given server start, with LoRA, and on the model that was trained on?"""

import json
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

from servable_lora.artifacts import keys, model_config
from servable_lora.artifacts.base_lookup import as_revision
from servable_lora.artifacts.evidence import MOSTLY_KEPT
from servable_lora.formats.command_line import ParsedFlags
from servable_lora.rules import Check, Conversion, Fix, Problem, Problems, Remedy, RuleGroup, Topic
from servable_lora.rules.overrides import compare_overrides, needs_bfloat16
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import shell_command, some

rules = RuleGroup("The server's flags", Topic.SERVER, needs_config=False)


def has_something_to_serve(check: Check) -> bool:
    """Whether there is an adapter or a merged model to judge a server's flags for."""
    return check.adapter.config is not None or check.facts.is_merged


def _flags(check: Check) -> ParsedFlags | None:
    return check.engine.flags if has_something_to_serve(check) else None


@rules.rule(
    "error",
    unless=["rank-too-high", "non-finite", "expert-layout", "old-version", "invalid-flag"],
    needs_config=True,
    server_setting=True,
)
def missing_flag(check: Check) -> Problems:
    """The server given by `--vllm-args` or `--sglang-args` lacks a flag that the adapter needs.

    Without those this is never reported, because the printed command includes the flag.
    """
    flags = check.engine.flags
    if flags is None or not flags.are_all_known:
        return
    if not flags.enable_lora:
        yield Problem("LoRA is disabled on the server, so it loads no adapter.", Remedy("Start it with --enable-lora."))

    dtype = flags.dtype if flags.lora_dtype == "auto" else flags.lora_dtype
    in_float16 = dtype == "float16" or (dtype == "auto" and needs_bfloat16(check))
    if in_float16 and check.adapter.beyond_float16:
        too_large = check.adapter.beyond_float16
        yield Problem(
            f"Values in {some([keys.short(key) for key in too_large])} overflow float16, so the server gives NaN.",
            Remedy("A server with --dtype bfloat16 accepts them.", Fix(Conversion.REBALANCE)),
            too_large,
        )


@rules.per_engine("error", needs_config=True)
def excluded_module() -> None:
    """The server's `--lora-target-modules` leaves out a layer that the adapter changes."""


@rules.rule("error", server_setting=True)
def invalid_flag(check: Check) -> Problems:
    """This version does not start with the given flags: it lacks one, or does not accept its value."""
    flags = _flags(check)
    if flags is None:
        return
    reasons = []
    if check.engine.is_recorded:
        reasons += check.engine.refused_flags
    reasons += flags.conflicts()
    reasons += _uneven_splits(check, flags)
    for reason in reasons:
        yield Problem(
            f"{check.engine} does not start with these flags. {reason}",
            Remedy(f"Correct the flag. If the server has another version, pass that with --{check.engine.key}."),
        )


def _uneven_splits(check: Check, flags: ParsedFlags) -> Iterator[str]:
    """Yield why tensor parallelism cannot split the base model between the GPUs."""
    if check.base is None:
        return
    gpus = flags.tensor_parallel
    settings = check.base.settings
    heads = settings.get("num_attention_heads")
    shared = None if "kv_lora_rank" in settings else settings.get("num_key_value_heads")
    width = None if check.base.experts else settings.get("intermediate_size")
    vocabulary = check.base.config_vocab_size
    padding = check.engine.vocabulary_padding

    if type(heads) is int and heads % gpus:
        yield f"The model's {heads} attention heads cannot be split between {gpus} GPUs."
    elif type(shared) is int and shared > 0 and shared % gpus and gpus % shared:
        yield f"The model's {shared} key and value heads can be neither split nor repeated for {gpus} GPUs."
    elif type(width) is int and width % gpus:
        yield f"The model's intermediate size of {width} cannot be split between {gpus} GPUs."
    elif vocabulary and padding:
        padded = math.ceil(vocabulary / padding) * padding
        if padded % gpus:
            yield f"The model's vocabulary, padded to {padded} tokens, cannot be split between {gpus} GPUs."


@rules.rule("error", server_setting=True)
def dummy_weights(check: Check) -> Problems:
    """`--load-format dummy` fills the model with random values, for benchmarks."""
    flags = _flags(check)
    if flags and flags.value("--load-format") == "dummy":
        yield Problem(
            "With --load-format dummy, the server uses random values instead of the base model's weights.",
            Remedy("Start the server without that flag."),
        )


@rules.per_engine("error", server_setting=True)
def missing_override() -> None:
    """Training changed the model's config as it loaded it, for example its RoPE scaling, and the server does not."""


def overrides_lacking(check: Check, needed: dict[str, Any]) -> Problems:
    """Do the work of `missing-override`. `needed` is all that the engine's flag for overrides must hold."""
    flags = _flags(check)
    if flags is None:
        return
    missing = compare_overrides(check, flags.overrides).missing
    if missing:
        flag = shell_command([check.engine.command_line.own_name("--hf-overrides"), json.dumps(needed)])
        yield Problem(
            f"Training used another {some(missing)} than the server will, so the model computes something else.",
            Remedy(f"Start the server with {flag}."),
        )


@rules.rule("unchecked", unless=["missing-override"], settled_by_parity=True)
def unchecked_override(check: Check) -> Problems:
    """Training changed the model's config. The serve command passes that on, but is not known to have that effect."""
    settings = model_config.settings(check.facts.config_overrides)
    unchecked = sorted(settings.keys() - check.engine.followed_settings(settings))
    if unchecked:
        message = f"It is not known whether {check.engine} follows {some(unchecked)} as training did."
        yield Problem(message, Remedy(RUN_SMOKE_TEST))


@rules.rule("error")
def rounded_update(check: Check) -> Problems:
    """Merging rounded away more than a tenth of the update, or the server will, as it loads the weights in 16 bits."""
    written = check.base.dtype if check.base else None
    flags = check.engine.flags
    served = flags.dtype if flags else None  # the printed command keeps the type of the weights
    if served == "auto":
        served = "bfloat16" if written == "float32" else written

    for dtype, remedy in [
        (written, "Merge without --dtype, which chooses a type that keeps the update, or serve the adapter itself."),
        (served, "Start the server with --dtype float32, or serve the adapter itself."),
    ]:
        kept = check.facts.kept_by_dtype.get(dtype or "", 1)
        if kept < MOSTLY_KEPT:
            yield Problem(f"In {dtype}, only {kept:.0%} of the update survives rounding.", Remedy(remedy))
            return


@rules.rule("unchecked", unless=["dummy-weights", "invalid-flag", "unsupported-expert-flags"], settled_by_parity=True)
def unchecked_flag(check: Check) -> Problems:
    """The server has a flag that can change what is served, or lacks one, and the effect of that is not checked."""
    flags = _flags(check)
    if flags and not check.engine.is_recorded and check.engine.refused_flags:
        yield Problem(
            f"The flags of {check.engine} are not known, and the nearest known version does not accept these. "
            f"{check.engine.refused_flags[0]}",
            Remedy(RUN_SMOKE_TEST),
        )


def effect_not_checked(check: Check, flags: ParsedFlags, own: Sequence[str]) -> Problems:
    """Report an engine's `own` unchecked flags, together with those that are unchecked on every engine."""
    line = check.engine.command_line
    names = list(own)
    if check.facts.is_merged:
        names += [flag for flag in map(line.own_name, ("--tokenizer", "--chat-template")) if flags.has(flag)]
    revision = flags.value("--revision")
    if revision and _may_be_other_commit(check, revision):
        names.append(f"--revision {revision}")
    model_flag = line.model_flags[0]
    model = flags.value(model_flag)
    if model and check.base and check.base.id not in (model, os.path.abspath(model)):  # noqa: PTH100
        names.append(f"`{model_flag[2:]}: {model}`")
    if not names:
        return

    advice = RUN_SMOKE_TEST
    if "--config" in names:
        advice = f"Pass a --config file that is on this machine. {advice}"
    yield Problem(f"The effect of {some(names)} on the adapter was not checked.", Remedy(advice))


def _may_be_other_commit(check: Check, given: str) -> bool:
    """Whether the server's `--revision` may be another commit than the one that was trained on."""
    if check.base is None or not check.base.revision or check.facts.is_merged:
        return False
    named = as_revision(check.adapter.config.revision) if check.adapter.config else None
    if not (check.facts.training or named):
        return False
    return given != named and not check.base.revision.startswith(given)
