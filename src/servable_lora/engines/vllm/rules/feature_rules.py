"""Does the adapter use something that vLLM does not implement?"""

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import keys_of
from servable_lora.artifacts.lora_config import PLAIN_INITS, changes_base
from servable_lora.engines.vllm.behaviour import Vllm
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
    variant_rules,
)
from servable_lora.rules.variant_rules import changed_base_weights
from servable_lora.text import some

rules = RuleGroup("LoRA features in vLLM", Topic.FEATURES)

_ACCEPTED_INITS = ("gaussian", "eva", "orthogonal", "mica")


@rules.part_of(variant_rules.needs_conversion)
def needs_conversion(check: CheckOn[Vllm]) -> Problems:
    """Before 0.32, vLLM also ignores `rank_pattern` and `alpha_pattern`."""
    config = check.config
    init = check.facts.init
    if changes_base(init):
        # vLLM reads only the saved config, and takes LoRA-GA for plain LoRA.
        rejects = check.engine.checks_init and isinstance(config.init_lora_weights, str) and init != "lora_ga"
        yield changed_base_weights(check, rejects=rejects)
    elif init and init not in _ACCEPTED_INITS and check.engine.checks_init:
        yield Problem(
            f"{check.engine} rejects an adapter with init_lora_weights={init!r}.",
            Remedy(
                "If that method does not change the base weights, set init_lora_weights to true in the saved config.",
                Fix(Conversion.PLAIN_LORA if init in PLAIN_INITS else None),
            ),
        )

    if check.engine.reads_patterns:
        return
    rescaled = [pair for pair in check.adapter.pairs if config.scale(pair.module) != config.scale()]
    if rescaled:
        yield Problem(
            f"{check.engine} ignores rank_pattern and alpha_pattern, so it applies a wrong scale to "
            f"{some([pair.module for pair in rescaled])}.",
            Remedy("vLLM 0.32 and later serve the adapter as it is.", Fix(Conversion.FOLD_SCALES)),
            keys_of(rescaled),
        )


@rules.part_of(variant_rules.saved_module)
def saved_module(check: CheckOn[Vllm]) -> Problems:
    """vLLM rejects all but a classification head."""
    allowed = keys.HEADS if check.engine.serves_pooling_adapters else ()
    modules = sorted(name for name in check.config.modules_to_save or () if name not in allowed)
    if modules:
        yield variant_rules.full_modules(check, modules, f"so {check.engine} rejects it")


@rules.part_of(file_rules.misnamed_weights)
def misnamed_weights(check: CheckOn[Vllm]) -> Problems:
    """vLLM does not look for that file. If the folder is passed as the model, it fails with a `KeyError`."""
    misnamed = check.adapter.misnamed
    if misnamed is None:
        return

    if misnamed.with_base:
        yield Problem(
            f"{misnamed.file} holds a full model with unmerged LoRA layers. {check.engine.name} cannot load it, "
            "either as a model or as an adapter.",
            Remedy("Save the PeftModel itself with save_pretrained(), or call merge_and_unload() before saving."),
        )
    else:
        yield Problem(
            f"The LoRA weights are in {misnamed.file}. {check.engine.name} looks for them only in a single file "
            "named adapter_model, so it cannot load this adapter.",
            Remedy(fix=Fix(Conversion.REWRITE_FILES)),
        )
