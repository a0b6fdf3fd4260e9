"""Does the adapter use a variant of LoRA that no engine implements?"""

from servable_lora.artifacts.lora_config import MERGEABLE_VARIANTS, PLAIN_INITS, changes_base
from servable_lora.rules import MERGE, CheckInput, Conversion, Fix, Problem, Problems, Remedy, RuleGroup, Target
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import some

rules = RuleGroup("Variants of LoRA")

# No engine applies these: vllm/lora/peft_helper.py (0.30 to 0.35), and SGLang's srt/lora/lora_config.py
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


def _unsupported(check: CheckInput[Target], feature: str, setting: str, *, mergeable: bool) -> Problem:
    return Problem(
        f"{check.target.name} does not support {feature} ({setting}). It rejects the adapter, or serves it without "
        "that feature.",
        Remedy(f"Train without {setting}.", MERGE)
        if mergeable
        else Remedy(f"Train without {setting}, or merge the adapter with PEFT's merge_and_unload()."),
    )


@rules.rule("error", stops_preflight=True)
def unsupported_feature(check: CheckInput[Target]) -> Problems:
    """The adapter uses a feature that the server lacks and that plain LoRA cannot express.

    These are DoRA, trained biases, activated LoRA, replicated layers, Arrow and LoftQ. The server rejects the
    adapter or, in some versions, serves it without the feature.
    """
    for name in (name for name in check.config.variants if name in _NO_PLAIN_FORM):
        yield _unsupported(check, _NO_PLAIN_FORM[name], name, mergeable=name in MERGEABLE_VARIANTS)
    if check.config.bias != "none":
        yield _unsupported(check, "trained biases", f"bias={check.config.bias!r}", mergeable=True)
    if check.init == "loftq":
        yield _unsupported(
            check, "LoftQ, which replaces the base weights", "init_lora_weights='loftq'", mergeable=False
        )


def _tokens_can_be_lora(check: CheckInput[Target]) -> bool:
    layout, base = check.layers.layout, check.base
    if not (layout and base and layout.knows_embedding_scale) or check.config.variants != ("trainable_token_indices",):
        return False
    if changes_base(check.init):
        return False
    names = layout.modules.get("embedding", ())
    return len(names) == 2 and all(layout.support(name, tied=base.tied_embeddings) == "embedding" for name in names)


@rules.rule("unchecked", settled_by_parity=True)
def unknown_feature(check: CheckInput[Target]) -> Problems:
    """The config sets a field, or enables a variant of LoRA, that this release of servable-lora does not know."""
    known = _NO_PLAIN_FORM | _HAS_PLAIN_FORM
    if unknown := [name for name in (*check.config.variants, *check.config.unknown_fields) if name not in known]:
        yield Problem(
            f"The config sets {some(unknown)}. {check.target.name} ignores that, and the effect on this adapter is "
            "not known.",
            Remedy(RUN_SMOKE_TEST),
        )


@rules.rule("unchecked", unless=["needs-conversion"])
def unknown_initialization(check: CheckInput[Target]) -> Problems:
    """`init_lora_weights` names a method that this release of servable-lora does not know.

    Some methods change the base model's weights, and the adapter then fits only the changed ones. The callback compares
    those weights during training, so this does not arise with its manifest.
    """
    if (
        check.init
        and check.init not in (*PLAIN_INITS, "loftq")
        and not (changes_base(check.init) or check.base_weights)
    ):
        yield Problem(
            f"It is not known whether init_lora_weights={check.init!r} has changed the base model's weights.",
            Remedy("If that method does not change them, set init_lora_weights to true in the saved config."),
        )


def changed_base_weights(check: CheckInput[Target], *, rejects: bool = False) -> Problem:
    initial = "For that, pass the adapter as it was before the first step with --initial-adapter."
    return Problem(
        f"The initialization ({check.init}) changed the base weights, and the adapter fits only those changed weights. "
        f"{check.target} {'rejects it' if rejects else 'loads it, and gives wrong answers on the original model'}.",
        Remedy("" if check.init in ("pissa", "olora") else initial, Fix(Conversion.PLAIN_LORA)),
    )


def convertible_variants(check: CheckInput[Target]) -> Problems:
    for name in (name for name in check.config.variants if name in _HAS_PLAIN_FORM):
        problem = _unsupported(check, _HAS_PLAIN_FORM[name], name, mergeable=name in MERGEABLE_VARIANTS)
        as_lora = Remedy(fix=Fix(Conversion.TOKEN_LORA, merge=True))
        yield problem._replace(remedy=as_lora) if _tokens_can_be_lora(check) else problem
