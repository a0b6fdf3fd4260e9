"""Does the adapter use something that vLLM does not implement?"""

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import keys_of
from servable_lora.artifacts.lora_config import PLAIN_INITS, changes_base
from servable_lora.engines.vllm.behaviour import VllmTarget
from servable_lora.rules import CheckInput, Conversion, Fix, Problem, Problems, Remedy, RuleGroup
from servable_lora.rules.variant_rules import changed_base_weights, convertible_variants
from servable_lora.text import some

rules = RuleGroup("LoRA features in vLLM")

_ACCEPTED_INITS = ("gaussian", "eva", "orthogonal", "mica")


@rules.rule("error", unless=["unsupported-feature"])
def needs_conversion(check: CheckInput[VllmTarget]) -> Problems:
    """The adapter has an exact form as plain LoRA, but vLLM does not serve it as it was saved.

    Some initializations (PiSSA, OLoRA, CorDA) change the base weights, so the adapter is wrong on the original base
    model. Before 0.32, vLLM also ignores `rank_pattern` and `alpha_pattern`.
    """
    config = check.config
    init = check.init
    if changes_base(init):
        # vLLM reads only the saved config, and takes LoRA-GA for plain LoRA.
        rejects = check.target.checks_init and isinstance(config.init_lora_weights, str) and init != "lora_ga"
        yield changed_base_weights(check, rejects=rejects)
    elif init and init not in _ACCEPTED_INITS and check.target.checks_init:
        yield Problem(
            f"{check.target} rejects an adapter with init_lora_weights={init!r}.",
            Remedy(
                "If that method does not change the base weights, set init_lora_weights to true in the saved config.",
                Fix(Conversion.PLAIN_LORA if init in PLAIN_INITS else None),
            ),
        )

    yield from convertible_variants(check)

    if check.target.reads_patterns:
        return
    rescaled = [pair for pair in check.adapter.pairs if config.scale(pair.module) != config.scale()]
    if rescaled:
        yield Problem(
            f"{check.target} ignores rank_pattern and alpha_pattern, so it applies a wrong scale to "
            f"{some([pair.module for pair in rescaled])}.",
            Remedy("vLLM 0.32 and later serve the adapter as it is.", Fix(Conversion.FOLD_SCALES)),
            keys_of(rescaled),
        )


@rules.rule("error", stops_preflight=True)
def saved_module(check: CheckInput[VllmTarget]) -> Problems:
    """`modules_to_save` stores full modules in the adapter. vLLM rejects all but a classification head."""
    allowed = keys.HEADS if check.target.serves_pooling_adapters else ()
    modules = sorted(name for name in check.config.modules_to_save or () if name not in allowed)
    if modules:
        saved_keys = [key for key in check.tensors if any(f".{module}." in key for module in modules)]
        yield Problem(
            f"The adapter holds the full weights of {some(modules)} (modules_to_save), so {check.target} rejects it.",
            Remedy(
                "If training changed them and you need an adapter, train again without modules_to_save.",
                Fix(Conversion.DROP_COPIES, merge=True),
            ),
            saved_keys,
        )
