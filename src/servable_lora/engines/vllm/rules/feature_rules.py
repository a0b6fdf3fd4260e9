"""Does the adapter use something that vLLM does not implement?"""

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import keys_of
from servable_lora.artifacts.lora_config import MERGEABLE_VARIANTS, changes_base
from servable_lora.engines.vllm.behaviour import VllmTarget
from servable_lora.rules import MERGE, CheckInput, Conversion, Fix, Problem, Problems, Remedy, RuleGroup
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import some

rules = RuleGroup("LoRA features in vLLM")

# What vLLM does with each: vllm/lora/peft_helper.py (0.30 to 0.35)
_NO_PLAIN_FORM = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on lora_B",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "arrow_config": "Arrow routing",
}
_HAS_PLAIN_FORM = {
    "use_qalora": "QALoRA",
    "use_bdlora": "block-diagonal LoRA",
    "trainable_token_indices": "trainable tokens",
    "kasa_config": "KaSA",
    "enable_lora": "the merged linear layers of PEFT 0.2",
}
_HARMLESS_INITS = ("gaussian", "eva", "orthogonal", "mica")


def _unsupported(feature: str, setting: str, *, mergeable: bool) -> Problem:
    return Problem(
        f"vLLM does not support {feature} ({setting}). It rejects the adapter, or serves it without that feature.",
        Remedy(f"Train without {setting}.", MERGE)
        if mergeable
        else Remedy(f"Train without {setting}, or merge the adapter with PEFT's merge_and_unload()."),
    )


@rules.rule("error", stops_preflight=True)
def unsupported_feature(check: CheckInput[VllmTarget]) -> Problems:
    """The adapter uses a feature that vLLM lacks and that plain LoRA cannot express.

    These are DoRA, trained biases, activated LoRA, replicated layers, Arrow and LoftQ. vLLM rejects the adapter
    or, in some versions, serves it without the feature.
    """
    for name in (name for name in check.config.variants if name in _NO_PLAIN_FORM):
        yield _unsupported(_NO_PLAIN_FORM[name], name, mergeable=name in MERGEABLE_VARIANTS)
    if check.config.bias != "none":
        yield _unsupported("trained biases", f"bias={check.config.bias!r}", mergeable=True)
    if check.init == "loftq":
        yield _unsupported("LoftQ, which replaces the base weights", "init_lora_weights='loftq'", mergeable=False)


def _tokens_can_be_lora(check: CheckInput[VllmTarget]) -> bool:
    layout, base = check.layers.layout, check.base
    if not (layout and base and layout.knows_embedding_scale) or check.config.variants != ("trainable_token_indices",):
        return False
    if changes_base(check.init):
        return False
    names = layout.modules.get("embedding", ())
    return len(names) == 2 and all(layout.support(name, tied=base.tied_embeddings) == "embedding" for name in names)


@rules.rule("error", unless=["unsupported-feature"])
def needs_conversion(check: CheckInput[VllmTarget]) -> Problems:
    """The adapter has an exact form as plain LoRA, but vLLM does not serve it as it was saved.

    Some initializations (PiSSA, OLoRA, CorDA) change the base weights, so the adapter is wrong on the original base
    model. Before 0.32, vLLM also ignores `rank_pattern` and `alpha_pattern`.
    """
    config, init = check.config, check.init
    if changes_base(init):
        initial = "For that, pass the adapter as it was before the first step with --initial-adapter."
        # vLLM reads only the saved config, and takes LoRA-GA for plain LoRA.
        rejects = check.target.checks_init and isinstance(config.init_lora_weights, str) and init != "lora_ga"
        yield Problem(
            f"The initialization ({init}) changed the base weights, and the adapter fits only those changed weights. "
            f"{check.target} {'rejects it' if rejects else 'loads it, and gives wrong answers on the original model'}.",
            Remedy("" if init in ("pissa", "olora") else initial, Fix(Conversion.PLAIN_LORA)),
        )
    elif init and init not in _HARMLESS_INITS and check.target.checks_init:
        yield Problem(
            f"{check.target} rejects an adapter with init_lora_weights={init!r}.",
            Remedy(
                "If that method does not change the base weights, set init_lora_weights to true in the saved config.",
                Fix(Conversion.PLAIN_LORA if init == "nora" else None),
            ),
        )
    for name in (name for name in config.variants if name in _HAS_PLAIN_FORM):
        problem = _unsupported(_HAS_PLAIN_FORM[name], name, mergeable=name in MERGEABLE_VARIANTS)
        as_lora = Remedy(fix=Fix(Conversion.TOKEN_LORA, merge=True))
        yield problem._replace(remedy=as_lora) if _tokens_can_be_lora(check) else problem
    if not check.target.reads_patterns and (
        rescaled := [pair for pair in check.adapter.pairs if config.scale(pair.module) != config.scale()]
    ):
        yield Problem(
            f"{check.target} ignores rank_pattern and alpha_pattern, so it applies a wrong scale to "
            f"{some([pair.module for pair in rescaled])}.",
            Remedy("vLLM 0.32 and later serve the adapter as it is.", Fix(Conversion.FOLD_SCALES)),
            keys_of(rescaled),
        )


@rules.rule("unchecked", settled_by_parity=True)
def unknown_feature(check: CheckInput[VllmTarget]) -> Problems:
    """The config sets a field, or enables a variant of LoRA, that this release of servable-lora does not know."""
    known = _NO_PLAIN_FORM | _HAS_PLAIN_FORM
    if unknown := [name for name in (*check.config.variants, *check.config.unknown_fields) if name not in known]:
        yield Problem(
            f"The config sets {some(unknown)}. vLLM ignores that, and the effect on this adapter is not known.",
            Remedy(RUN_SMOKE_TEST),
        )


@rules.rule("error", stops_preflight=True)
def saved_module(check: CheckInput[VllmTarget]) -> Problems:
    """`modules_to_save` stores full modules in the adapter. vLLM rejects all but a classification head."""
    allowed = keys.HEADS if check.target.serves_pooling_adapters else ()
    if modules := sorted(name for name in check.config.modules_to_save or () if name not in allowed):
        yield Problem(
            f"The adapter holds the full weights of {some(modules)} (modules_to_save), so {check.target} rejects it.",
            Remedy(
                "If training changed them and you need an adapter, train again without modules_to_save.",
                Fix(Conversion.DROP_COPIES, merge=True),
            ),
            [key for key in check.tensors if any(f".{module}." in key for module in modules)],
        )
