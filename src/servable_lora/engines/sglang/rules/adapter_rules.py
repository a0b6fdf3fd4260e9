"""Does SGLang read the adapter as PEFT wrote it? SGLang's code for that is in srt/lora/lora.py and mem_pool.py."""

import math
import re
from collections import defaultdict

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import keys_of
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.artifacts.task import VALUE_HEAD_FILES
from servable_lora.engines.sglang import layers
from servable_lora.engines.sglang.behaviour import Sglang, layout_of, listed_targets
from servable_lora.rules import (
    CheckOn,
    Conversion,
    Fix,
    Problem,
    Problems,
    Remedy,
    RuleGroup,
    Topic,
    file_rules,
    module_rules,
    release_rules,
    variant_rules,
)
from servable_lora.rules.coverage import missing_projections
from servable_lora.rules.module_rules import NO_TEXT_LORA, among_modules
from servable_lora.rules.variant_rules import changed_base_weights
from servable_lora.text import some

rules = RuleGroup("Adapters in SGLang", Topic.MODULES)

_NOT_WEIGHTS = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
_INDEX = "model.safetensors.index.json"
_REWRITE = Remedy(fix=Fix(Conversion.REWRITE_FILES))


def _files_read(check: CheckOn[Sglang]) -> list[str]:
    """Return the files that SGLang takes for the adapter's weights.

    It reads every file of the first kind that the folder has (model_loader/loader.py, `_prepare_weights`).
    """
    present = [name for name in check.adapter.file_names if not name.startswith(".")]
    flags = check.engine.flags
    if flags and flags.value("--load-format") == "safetensors":
        suffixes = [".safetensors"]
    else:
        suffixes = [".safetensors", ".bin", ".pt"]

    for suffix in suffixes:
        names = [name for name in present if name.endswith(suffix)]
        if names:
            return [name for name in names if not name.endswith(_NOT_WEIGHTS)]
    return []


@rules.part_of(file_rules.misnamed_weights, kind="unchecked", unless=["shadowed-weights"])
def misnamed_weights(check: CheckOn[Sglang]) -> Problems:
    """SGLang reads that file, but it was not checked."""
    if check.adapter.misnamed:
        yield Problem(f"The LoRA weights are in {check.adapter.misnamed.file}, and were not checked.", _REWRITE)


@rules.rule("error", needs_config=False)
def shadowed_weights(check: CheckOn[Sglang]) -> Problems:
    """SGLang takes every `.safetensors` file of the folder for the adapter, or if there is none, every pickle."""
    misnamed = check.adapter.misnamed
    if misnamed and misnamed.with_base:
        yield Problem(
            f"{misnamed.file} holds a full model with unmerged LoRA layers, which SGLang cannot serve.",
            Remedy("Save the PeftModel itself with save_pretrained(), or call merge_and_unload() before saving."),
        )
        return

    own = check.adapter.weights_file
    if not own:
        return

    read = _files_read(check)
    models = [name for name in read if name.startswith(("model.", "model-", "pytorch_model"))]
    if own not in read:
        reason = f"because it finds {some(read)} first" if read else "under this --load-format"
        yield Problem(f"SGLang does not read {own}, {reason}.", _REWRITE)
    elif own.endswith(".safetensors") and _INDEX in check.adapter.file_names:
        yield Problem(f"SGLang reads only the files that {_INDEX} lists.", _REWRITE)
    elif models:
        yield Problem(f"SGLang takes the tensors of {some(models)} for a part of the adapter.", _REWRITE)


@rules.rule("unchecked", unless=["shadowed-weights", "new-vocabulary"])
def other_weights_file(check: CheckOn[Sglang]) -> Problems:
    """The folder has a further file of tensors, which SGLang takes for a part of the adapter."""
    own = check.adapter.weights_file
    if not own:
        return

    others = [name for name in _files_read(check) if name not in (own, *VALUE_HEAD_FILES)]
    if others:
        yield Problem(f"SGLang also reads {some(others)}, which was not checked.", _REWRITE)


@rules.rule("error", unless=["new-vocabulary"])
def added_tokens_file(check: CheckOn[Sglang]) -> Problems:
    """`added_tokens.json` has a token past the model's vocabulary. SGLang rejects the adapter, even if it is unused.

    The tokenizer of Gemma 3 1B is like that.
    """
    if not check.base:
        return

    size = check.base.config_vocab_size or check.base.vocab_size
    if size and any(number >= size for number in check.adapter.added_token_ids):
        yield Problem(f"added_tokens.json has tokens past the model's {size}, so SGLang rejects the adapter.", _REWRITE)


@rules.rule("error", needs_config=False, server_setting=True)
def pattern_in_path(check: CheckOn[Sglang]) -> Problems:
    """SGLang looks for the weights with `glob`, which takes `[...]` in the folder's path for a pattern."""
    if not check.facts.is_merged and re.search(r"\[[^/]+\]", str(check.folder.absolute())):
        yield Problem(
            "The folder's path has square brackets, so SGLang finds no weights in it.",
            Remedy("Move the adapter to a path without them."),
        )


@rules.rule("error", unless=[*NO_TEXT_LORA, "unmatched-module"])
def uneven_names(check: CheckOn[Sglang]) -> Problems:
    """The keys of projections that SGLang joins differ in more than the projection's name, so it does not pair them."""
    prefixes = defaultdict(set)
    for placed in check.layers.placements:
        parent, _, leaf = placed.served_name.rpartition(".")
        if any(leaf in parts for parts in layers.PACKED.values()):
            module_key = placed.pair.keys[0].rpartition(".lora_A")[0]
            prefixes[parent].add(module_key.rpartition(".")[0])

    uneven = [starts for starts in prefixes.values() if len(starts) > 1]
    if uneven:
        examples = some(sorted(uneven[0]))
        yield Problem(
            f"One layer's keys start in several ways ({examples}), so SGLang rejects or ignores a part of them.",
            Remedy(fix=Fix(Conversion.RENAME)),
        )


@rules.rule("error")
def loose_config(check: CheckOn[Sglang]) -> Problems:
    """The config lacks `peft_type`, or gives the rank as a number such as `8.0`. SGLang fails on both."""
    fields = check.adapter.fields
    if not fields:
        return

    if str(fields.get("peft_type")).lower() != "lora":
        yield Problem('SGLang rejects a config without "peft_type": "LORA".', _REWRITE)
    if type(fields.get("r")) is not int:
        yield Problem(f"The rank is written as {fields['r']}, and SGLang ends at the first request.", _REWRITE)


@rules.part_of(variant_rules.needs_conversion)
def needs_conversion(check: CheckOn[Sglang]) -> Problems:
    """SGLang also gives every module the rank `r` and the scale `lora_alpha / r`: it ignores `use_rslora`,
    `rank_pattern` and `alpha_pattern`.
    """
    config = check.config
    pairs = check.adapter.pairs
    if changes_base(check.facts.init):
        yield changed_base_weights(check)

    remedy = Remedy(fix=Fix(Conversion.FOLD_SCALES))
    other_rank = [pair for pair in pairs if config.rank(pair.module) != config.r]
    if other_rank:
        message = f"SGLang ignores rank_pattern, so it fails on {among_modules(check, other_rank)}."
        yield Problem(message, remedy, keys_of(other_rank))
        return

    other_scale = [pair for pair in pairs if not math.isclose(config.scale(pair.module), config.lora_alpha / config.r)]
    if other_scale:
        setting = "use_rslora" if config.use_rslora else "alpha_pattern"
        yield Problem(
            f"SGLang ignores {setting}, and without an error applies a wrong scale to "
            f"{among_modules(check, other_scale)}.",
            remedy,
            keys_of(other_scale),
        )


@rules.part_of(variant_rules.saved_module, unless=["classification-head"])
def saved_module(check: CheckOn[Sglang]) -> Problems:
    """SGLang serves the base model's in their place. That does no harm if training has not changed them."""

    def is_unchanged(module: str) -> bool:
        saved = [key for key in check.tensors if f"{module}." in key]
        return bool(saved) and all(check.evidence.equals_base.get(key) for key in saved)

    copied = [keys.copied_module(key) for key in check.tensors]  # `changed-embedding` compares these

    modules = []
    for name in sorted(check.config.modules_to_save or ()):
        if name in keys.HEADS or is_unchanged(name):
            continue
        is_compared = any(module.endswith(name) for module in copied if module)
        if not is_compared:
            modules.append(name)

    if modules:
        yield variant_rules.full_modules(check, modules, "which SGLang does not apply")


@rules.part_of(variant_rules.classification_head, stops_preflight=True)
def classification_head(check: CheckOn[Sglang]) -> Problems:
    """SGLang applies no such head."""
    has_new_head = check.facts.training and check.facts.training.task == "classify" and check.task.kind == "generate"
    lists_head = any(name in keys.HEADS for name in check.config.modules_to_save or ())
    saves_head = lists_head and check.config.task_type != "CAUSAL_LM"
    if check.adapter.heads or check.facts.value_head == "reward" or has_new_head or saves_head:
        yield Problem(
            "The adapter has a classification head, and SGLang applies only its LoRA weights.",
            Remedy("Serve it with vLLM, or merge it with PEFT's merge_and_unload()."),
            list(check.adapter.heads),
        )


@rules.part_of(variant_rules.pooling_task)
def pooling_task(check: CheckOn[Sglang]) -> Problems:
    """On SGLang, only text generation is checked."""
    if check.task.kind != "generate":
        yield Problem(
            "The adapter is not for generating text, and what SGLang does with it is not known.",
            Remedy("Serve it with vLLM, or compare SGLang's output with the trained model's."),
        )


@rules.part_of(release_rules.unknown_architecture, needs_config=False)
def unknown_architecture(check: CheckOn[Sglang]) -> Problems:
    """On SGLang this holds for a merged model too."""
    if check.adapter.config is None and check.base and not check.layers.layout:
        yield Problem(
            f"servable-lora does not know how {check.engine} serves {check.base.architecture or 'this model'}.",
            Remedy("Start SGLang on the merged model to find out."),
        )


@rules.part_of(module_rules.expert_layout, unless=NO_TEXT_LORA)
def expert_layout(check: CheckOn[Sglang]) -> Problems:
    """SGLang ignores fused ones, which PEFT's `target_parameters` writes."""
    pairs = [placed.pair for placed in check.layers.placements if placed.fused and not placed.zero]
    if pairs:
        conversion = Conversion.EXPERT_LAYOUT if check.layers.expert_layout else None
        yield Problem(
            "The LoRA weights of the experts are fused. SGLang ignores them unless they are stored per expert.",
            Remedy(fix=Fix(conversion, merge=True)),
            keys_of(pairs),
        )


@rules.part_of(module_rules.missing_projection)
def missing_projection(check: CheckOn[Sglang]) -> Problems:
    """SGLang joins `q_proj`, `k_proj` and `v_proj` into one layer, and so `gate_proj` and `up_proj`.

    It rejects `q_proj` without `v_proj`. Without an error, it ignores `k_proj` and `v_proj` if there is no `q_proj`,
    and `up_proj` if there is no `gate_proj`. Before 1.0, those end the server at their first request.
    """
    missing = missing_projections(check)
    if not missing:
        return

    if any(name.endswith("v_proj") for name in missing):
        effect = "rejects the adapter"
    else:
        effect = "without them it does not apply the others"

    yield module_rules.lacking_projections(check, missing, effect)


@rules.rule("error", unless=[*NO_TEXT_LORA, "rejected-module", "ignored-module", "unmatched-module"])
def target_list(check: CheckOn[Sglang]) -> Problems:
    """SGLang reads `target_modules`, which must be `all-linear` or a list of layers that it has in this model.

    It also ignores LoRA on the embedding or on `lm_head` if the list does not name it.
    """
    listed = check.config.target_modules
    layout = layout_of(check)
    remedy = Remedy(fix=Fix(Conversion.LIST_TARGETS))

    if not isinstance(listed, list):
        if listed not in ("all", "all-linear"):
            what = "is a regular expression" if listed else "is empty"
            yield Problem(f"target_modules {what}, and SGLang rejects the adapter unless it is a list.", remedy)
        return

    if layout:
        unknown = sorted(listed_targets(check) - set(layout.targets))
        if unknown:
            yield Problem(f"target_modules has {some(unknown)}, so SGLang rejects the adapter on this model.", remedy)

    on_embeddings = layers.targets(placed.served_name for placed in check.layers.nonzero("embedding"))
    unlisted = sorted(on_embeddings - listed_targets(check))
    if unlisted:
        yield Problem(f"target_modules lacks {some(unlisted)}, so SGLang ignores the LoRA weights there.", remedy)
