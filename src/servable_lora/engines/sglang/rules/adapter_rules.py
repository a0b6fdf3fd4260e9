"""Does SGLang read the adapter as PEFT wrote it? SGLang's code for that is in srt/lora/lora.py and mem_pool.py."""

import math
import re
from collections import defaultdict
from dataclasses import replace

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import keys_of
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.artifacts.task import VALUE_HEAD_FILES
from servable_lora.engines.sglang import layers
from servable_lora.engines.sglang.behaviour import SglangTarget, layout_of, listed_targets
from servable_lora.engines.sglang.records import KNOWN_VERSIONS, SHIPPED
from servable_lora.engines.start_rules import between_records
from servable_lora.rules import CheckInput, Conversion, Fix, Problem, Problems, Remedy, RuleGroup
from servable_lora.rules.module_rules import NO_TEXT_LORA, among_modules
from servable_lora.rules.projections import missing_projections
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.rules.variant_rules import changed_base_weights, convertible_variants
from servable_lora.text import some

rules = RuleGroup("Adapters in SGLang")

_NOT_WEIGHTS = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
_INDEX = "model.safetensors.index.json"
_REWRITE = Remedy(fix=Fix(Conversion.REWRITE_FILES))


def _files_read(check: CheckInput[SglangTarget]) -> list[str]:
    """Return the files that SGLang takes for the adapter's weights.

    It reads every file of the first kind that the folder has (model_loader/loader.py, `_prepare_weights`).
    """
    present = [name for name in check.adapter.file_names if not name.startswith(".")]
    flags = check.target.flags
    if flags and flags.value("--load-format") == "safetensors":
        suffixes = [".safetensors"]
    else:
        suffixes = [".safetensors", ".bin", ".pt"]

    for suffix in suffixes:
        names = [name for name in present if name.endswith(suffix)]
        if names:
            return [name for name in names if not name.endswith(_NOT_WEIGHTS)]
    return []


@rules.rule("unchecked", unless=["not-lora", "shadowed-weights"], needs_config=False)
def misnamed_weights(check: CheckInput[SglangTarget]) -> Problems:
    """The LoRA weights are in a file of another name than `adapter_model`. SGLang reads it, but it was not checked."""
    if check.adapter.misnamed:
        yield Problem(f"The LoRA weights are in {check.adapter.misnamed.file}, and were not checked.", _REWRITE)


@rules.rule("error", needs_config=False)
def shadowed_weights(check: CheckInput[SglangTarget]) -> Problems:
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
def other_weights_file(check: CheckInput[SglangTarget]) -> Problems:
    """The folder has a further file of tensors, which SGLang takes for a part of the adapter."""
    own = check.adapter.weights_file
    if not own:
        return

    others = [name for name in _files_read(check) if name not in (own, *VALUE_HEAD_FILES)]
    if others:
        yield Problem(f"SGLang also reads {some(others)}, which was not checked.", _REWRITE)


@rules.rule("error", unless=["new-vocabulary"])
def added_tokens_file(check: CheckInput[SglangTarget]) -> Problems:
    """`added_tokens.json` has a token past the model's vocabulary. SGLang rejects the adapter, even if it is unused.

    The tokenizer of Gemma 3 1B is like that.
    """
    if not check.base:
        return

    size = check.base.config_vocab_size or check.base.vocab_size
    if size and any(number >= size for number in check.adapter.added_token_ids):
        yield Problem(f"added_tokens.json has tokens past the model's {size}, so SGLang rejects the adapter.", _REWRITE)


@rules.rule("error", needs_config=False, server_setting=True)
def pattern_in_path(check: CheckInput[SglangTarget]) -> Problems:
    """SGLang looks for the weights with `glob`, which takes `[...]` in the folder's path for a pattern."""
    if not check.is_merged and re.search(r"\[[^/]+\]", str(check.folder.absolute())):
        yield Problem(
            "The folder's path has square brackets, so SGLang finds no weights in it.",
            Remedy("Move the adapter to a path without them."),
        )


@rules.rule("error", unless=[*NO_TEXT_LORA, "unmatched-module"])
def uneven_names(check: CheckInput[SglangTarget]) -> Problems:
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
def loose_config(check: CheckInput[SglangTarget]) -> Problems:
    """The config lacks `peft_type`, or gives the rank as a number such as `8.0`. SGLang fails on both."""
    fields = check.adapter.fields
    if not fields:
        return

    if str(fields.get("peft_type")).lower() != "lora":
        yield Problem('SGLang rejects a config without "peft_type": "LORA".', _REWRITE)
    if type(fields.get("r")) is not int:
        yield Problem(f"The rank is written as {fields['r']}, and SGLang ends at the first request.", _REWRITE)


@rules.rule("error", unless=["unsupported-feature"])
def needs_conversion(check: CheckInput[SglangTarget]) -> Problems:
    """The adapter has an exact form as plain LoRA, but SGLang does not serve it as it was saved.

    Some initializations (PiSSA, OLoRA, CorDA) change the base weights. SGLang also gives every module the rank `r` and
    the scale `lora_alpha / r`: it ignores `use_rslora`, `rank_pattern` and `alpha_pattern`.
    """
    config = check.config
    pairs = check.adapter.pairs
    if changes_base(check.init):
        yield changed_base_weights(check)
    yield from convertible_variants(check)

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


@rules.rule("error", unless=["classification-head"], stops_preflight=True)
def saved_module(check: CheckInput[SglangTarget]) -> Problems:
    """`modules_to_save` stores full modules in the adapter. SGLang serves the base model's in their place.

    That does no harm if training has not changed them.
    """

    def is_unchanged(module: str) -> bool:
        saved = [key for key in check.tensors if f"{module}." in key]
        return bool(saved) and all(check.equals_base.get(key) for key in saved)

    copied = [keys.copied_module(key) for key in check.tensors]  # `changed-embedding` compares these

    modules = []
    for name in sorted(check.config.modules_to_save or ()):
        if name in keys.HEADS or is_unchanged(name):
            continue
        is_compared = any(module.endswith(name) for module in copied if module)
        if not is_compared:
            modules.append(name)

    if modules:
        yield Problem(
            f"The adapter holds the full weights of {some(modules)} (modules_to_save), which SGLang does not apply.",
            Remedy(
                "If training changed them and you need an adapter, train again without modules_to_save.",
                Fix(Conversion.DROP_COPIES, merge=True),
            ),
            [key for key in check.tensors if any(f".{module}." in key for module in modules)],
        )


@rules.rule("error", stops_preflight=True)
def classification_head(check: CheckInput[SglangTarget]) -> Problems:
    """The adapter is for a reward model or a classifier with a head of its own. SGLang does not apply that head."""
    has_new_head = check.training and check.training.task == "classify" and check.task.kind == "generate"
    lists_head = any(name in keys.HEADS for name in check.config.modules_to_save or ())
    saves_head = lists_head and check.config.task_type != "CAUSAL_LM"
    if check.adapter.heads or check.value_head == "reward" or has_new_head or saves_head:
        yield Problem(
            "The adapter has a classification head, and SGLang applies only its LoRA weights.",
            Remedy("Serve it with vLLM, or merge it with PEFT's merge_and_unload()."),
            list(check.adapter.heads),
        )


@rules.rule("unchecked", unless=["classification-head"])
def pooling_task(check: CheckInput[SglangTarget]) -> Problems:
    """The adapter is for a model that gives vectors or scores. On SGLang, only text generation is checked."""
    if check.task.kind != "generate":
        yield Problem(
            "The adapter is not for generating text, and what SGLang does with it is not known.",
            Remedy("Serve it with vLLM, or compare SGLang's output with the trained model's."),
        )


@rules.rule("unchecked", unless=[*NO_TEXT_LORA, "classification-head"], needs_config=False, settled_by_parity=True)
def unknown_architecture(check: CheckInput[SglangTarget]) -> Problems:
    """This architecture has not been compared with its trained model on this version of SGLang."""
    if check.base is None or check.layers.layout:
        return

    if check.target.known:
        advice = "Start SGLang on the merged model to find out." if check.is_merged else RUN_SMOKE_TEST
        yield Problem(
            f"servable-lora does not know how {check.target} serves {check.base.architecture or 'this model'}.",
            Remedy(advice),
        )
    else:
        yield Problem(
            f"servable-lora does not know {check.target}. The oldest version that it knows is {KNOWN_VERSIONS[0]}.",
            Remedy("If a later version will serve the adapter, pass it with --sglang or sglang=."),
        )


@rules.rule("unchecked", unless=["unquantized-base"], settled_by_parity=True)
def unknown_quantization(check: CheckInput[SglangTarget]) -> Problems:
    """The base model is quantized by a method with which LoRA on SGLang is not known to work."""
    if check.base and check.base.quantization not in (None, "fp8", "awq", "gptq", "compressed-tensors"):
        yield Problem(
            f"The base model is quantized with {check.base.quantization}, and it is not known whether {check.target} "
            "applies LoRA to that.",
            Remedy("Serve the adapter on the unquantized model: pass that to `servable-lora verify` with --base."),
        )


@rules.rule("error", unless=NO_TEXT_LORA)
def expert_layout(check: CheckInput[SglangTarget]) -> Problems:
    """The LoRA weights of the experts are fused, as PEFT's `target_parameters` writes them. SGLang ignores those."""
    pairs = [placed.pair for placed in check.layers.placements if placed.fused and not placed.zero]
    if pairs:
        conversion = Conversion.EXPERT_LAYOUT if check.layers.expert_layout else None
        yield Problem(
            "The LoRA weights of the experts are fused. SGLang ignores them unless they are stored per expert.",
            Remedy(fix=Fix(conversion, merge=True)),
            keys_of(pairs),
        )


@rules.rule("error", unless=[*NO_TEXT_LORA, "unmatched-module", "unpaired-tensor", "empty-tensor", "flat-tensor"])
def missing_projection(check: CheckInput[SglangTarget]) -> Problems:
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

    has_unknown_shape = None in missing.values()
    yield Problem(
        f"There are no LoRA weights for {some(list(missing))}. SGLang joins such projections into one layer, and "
        f"{effect}.",
        Remedy(fix=Fix(Conversion.FILL_PROJECTIONS, merge=has_unknown_shape)),
    )


@rules.rule("error", unless=[*NO_TEXT_LORA, "rejected-module", "ignored-module", "unmatched-module"])
def target_list(check: CheckInput[SglangTarget]) -> Problems:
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


@rules.rule("warning")
def newer_version(check: CheckInput[SglangTarget]) -> Problems:
    """servable-lora has no record of this release, so the verdict is for the last one before it."""
    if check.target.known and not check.target.is_recorded:
        yield Problem(
            f"servable-lora does not know {check.target}, so the adapter was checked for {check.target.known}.",
            Remedy("Upgrade servable-lora, or run `servable-lora record --sglang-python PYTHON` with that SGLang."),
        )


@rules.rule("unchecked", settled_by_parity=True)
def unrecorded_version(check: CheckInput[SglangTarget]) -> Problems:
    """This version lies between two that servable-lora knows, and only one of them serves the adapter."""
    target = check.target
    later = next((known for known in KNOWN_VERSIONS if known.release > target.version.release), None)
    if target.known and later and not target.is_recorded:
        yield from between_records(check, replace(target, version=target.known), replace(target, version=later))


@rules.rule("note")
def own_record(check: CheckInput[SglangTarget]) -> Problems:
    """The verdict rests on what `servable-lora record` saw your installation do with LoRA on a tiny model.

    How SGLang reads an adapter's config, and which settings of a base model it ignores, is taken to be unchanged.
    """
    known = check.target.known
    if known and known not in SHIPPED:
        yield Problem(
            f"SGLang {known} is known only from your own record, which has its flags and its models' layers.",
            Remedy(RUN_SMOKE_TEST),
        )
