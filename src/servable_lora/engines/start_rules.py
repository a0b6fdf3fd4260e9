"""The checks of a server's flags and version that all engines share. Each engine's rules pass in its own values."""

import math
from collections.abc import Iterator

from servable_lora.artifacts.base_lookup import as_revision
from servable_lora.artifacts.evidence import MOSTLY_KEPT
from servable_lora.rules import CheckInput, Problem, Problems, Remedy, Target
from servable_lora.rules.conventions import key_of
from servable_lora.rules.judging import judge
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import some


def uneven_splits(check: CheckInput[Target], gpus: int, *, vocabulary_padding: int | None = None) -> Iterator[str]:
    """Why tensor parallelism cannot split the base model between so many GPUs.

    `vocabulary_padding` is for an engine that pads the vocabulary to a fixed multiple, whatever the number of GPUs is.
    """
    if check.base is None:
        return
    heads = check.base.settings.get("num_attention_heads")
    shared = check.base.settings.get("num_key_value_heads")
    has_latent_attention = "kv_lora_rank" in check.base.settings
    width = None if check.base.experts else check.base.settings.get("intermediate_size")
    vocabulary = check.base.config_vocab_size
    if type(heads) is int and heads % gpus:
        yield f"The model's {heads} attention heads cannot be split between {gpus} GPUs."
    elif type(shared) is int and shared > 0 and shared % gpus and gpus % shared and not has_latent_attention:
        yield f"The model's {shared} key and value heads can be neither split nor repeated for {gpus} GPUs."
    elif type(width) is int and width % gpus:
        yield f"The model's intermediate size of {width} cannot be split between {gpus} GPUs."
    elif vocabulary and vocabulary_padding:
        padded = math.ceil(vocabulary / vocabulary_padding) * vocabulary_padding
        if padded % gpus:
            yield f"The model's vocabulary, padded to {padded} tokens, cannot be split between {gpus} GPUs."


def other_revision(check: CheckInput[Target], given: str | None) -> bool:
    """Whether the server's `--revision` may be another commit than the one that was trained on."""
    named = as_revision(check.adapter.config.revision) if check.adapter.config else None
    if not (given and check.base and check.base.revision and (check.training or named)) or check.is_merged:
        return False
    return given != named and not check.base.revision.startswith(given)


def lost_to_rounding(check: CheckInput[Target], dtype: str | None) -> Problems:
    """For a merged model. `dtype` is the given server's, and None for the printed command, which keeps the weights'."""
    written = check.base.dtype if check.base else None
    if dtype == "auto":
        dtype = "bfloat16" if written == "float32" else written
    for lossy, remedy in [
        (written, "Merge without --dtype, which chooses a type that keeps the update, or serve the adapter itself."),
        (dtype, "Start the server with --dtype float32, or serve the adapter itself."),
    ]:
        kept = check.kept_by_dtype.get(lossy or "", 1)
        if kept < MOSTLY_KEPT:
            yield Problem(f"In {lossy}, only {kept:.0%} of the update survives rounding.", Remedy(remedy))
            return


def between_records(check: CheckInput[Target], earlier: Target, later: Target) -> Problems:
    """For a version that lies between two recorded ones. It passes only if both do."""
    here, there = (
        {each.rule.name for each in judge(check.updated(target=known, smoke=None)) if each.decides}
        for known in (earlier, later)
    )
    if there and not here:
        yield Problem(
            f"servable-lora does not know {check.target}. Version {earlier.version} serves this adapter, and "
            f"{later.version} is not known to ({some(sorted(there))}).",
            Remedy(f"If the server has {earlier.version}, pass that with --{key_of(earlier)}. {RUN_SMOKE_TEST}"),
        )
