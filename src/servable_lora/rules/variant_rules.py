"""Does the adapter use a variant of LoRA that no engine implements?"""

from servable_lora.artifacts.lora_config import MERGEABLE_VARIANTS, PLAIN_INITS, changes_base
from servable_lora.rules import (
    MERGE,
    Check,
    Conversion,
    Fix,
    Problem,
    Problems,
    Remedy,
    RuleGroup,
    Topic,
)
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import some

rules = RuleGroup("Variants of LoRA", Topic.FEATURES)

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


def _unsupported(check: Check, feature: str, setting: str, *, mergeable: bool) -> Problem:
    if mergeable:
        remedy = Remedy(f"Train without {setting}.", MERGE)
    else:
        remedy = Remedy(f"Train without {setting}, or merge the adapter with PEFT's merge_and_unload().")

    return Problem(
        f"{check.engine.name} does not support {feature} ({setting}). It rejects the adapter, or serves it without "
        "that feature.",
        remedy,
    )


@rules.rule("error", stops_preflight=True)
def unsupported_feature(check: Check) -> Problems:
    """The adapter uses a feature that the server lacks and that plain LoRA cannot express.

    These are DoRA, trained biases, activated LoRA, replicated layers, Arrow and LoftQ. The server rejects the
    adapter or, in some versions, serves it without the feature.
    """
    for name in check.config.variants:
        if name in _NO_PLAIN_FORM:
            yield _unsupported(check, _NO_PLAIN_FORM[name], name, mergeable=name in MERGEABLE_VARIANTS)
    if check.config.bias != "none":
        yield _unsupported(check, "trained biases", f"bias={check.config.bias!r}", mergeable=True)
    if check.facts.init == "loftq":
        yield _unsupported(
            check, "LoftQ, which replaces the base weights", "init_lora_weights='loftq'", mergeable=False
        )


def _tokens_can_be_lora(check: Check) -> bool:
    """Whether trainable tokens are the adapter's only variant, and the engine can apply them as LoRA instead."""
    layout = check.layers.layout
    base = check.base
    if not (layout and base and layout.knows_embedding_scale):
        return False
    if check.config.variants != ("trainable_token_indices",) or changes_base(check.facts.init):
        return False

    names = layout.modules.get("embedding", ())
    return len(names) == 2 and all(layout.support(name, tied=base.tied_embeddings) == "embedding" for name in names)


@rules.rule("unchecked", settled_by_parity=True)
def unknown_feature(check: Check) -> Problems:
    """The config sets a field, or enables a variant of LoRA, that this release of servable-lora does not know."""
    known = _NO_PLAIN_FORM | _HAS_PLAIN_FORM
    unknown = [name for name in (*check.config.variants, *check.config.unknown_fields) if name not in known]
    if unknown:
        yield Problem(
            f"The config sets {some(unknown)}. {check.engine.name} ignores that, and the effect on this adapter is "
            "not known.",
            Remedy(RUN_SMOKE_TEST),
        )


@rules.rule("unchecked", unless=["needs-conversion"])
def unknown_initialization(check: Check) -> Problems:
    """`init_lora_weights` names a method that this release of servable-lora does not know.

    Some methods change the base model's weights, and the adapter then fits only the changed ones. The callback compares
    those weights during training, so this does not arise with its manifest.
    """
    if not check.facts.init or check.facts.init in (*PLAIN_INITS, "loftq"):
        return

    if not (changes_base(check.facts.init) or check.facts.base_weights):
        yield Problem(
            f"It is not known whether init_lora_weights={check.facts.init!r} has changed the base model's weights.",
            Remedy("If that method does not change them, set init_lora_weights to true in the saved config."),
        )


def changed_base_weights(check: Check, *, rejects: bool = False) -> Problem:
    """Return the problem of an adapter whose initialization changed the base weights, as PiSSA does."""
    effect = "rejects it" if rejects else "loads it, and gives wrong answers on the original model"
    advice = ""
    if check.facts.init not in ("pissa", "olora"):
        advice = "For that, pass the adapter as it was before the first step with --initial-adapter."

    return Problem(
        f"The initialization ({check.facts.init}) changed the base weights, and the adapter fits only those changed "
        f"weights. {check.engine} {effect}.",
        Remedy(advice, Fix(Conversion.PLAIN_LORA)),
    )


def _convertible_variants(check: Check) -> Problems:
    """Yield a problem for each of the adapter's variants that has a form as plain LoRA."""
    for name in check.config.variants:
        if name not in _HAS_PLAIN_FORM:
            continue

        problem = _unsupported(check, _HAS_PLAIN_FORM[name], name, mergeable=name in MERGEABLE_VARIANTS)
        if _tokens_can_be_lora(check):
            problem = problem._replace(remedy=Remedy(fix=Fix(Conversion.TOKEN_LORA, merge=True)))
        yield problem


@rules.rule("error", unless=["unsupported-feature"])
def needs_conversion(check: Check) -> Problems:
    """The adapter has an exact form as plain LoRA, but the engine does not serve it as it was saved.

    Some initializations (PiSSA, OLoRA, CorDA) change the base weights, so the adapter is wrong on the original base
    model.
    """
    yield from _convertible_variants(check)


@rules.per_engine("error", stops_preflight=True)
def saved_module() -> None:
    """`modules_to_save` stores full modules in the adapter."""


def full_modules(check: Check, modules: list[str], consequence: str) -> Problem:
    """Return the problem for `saved-module`."""
    return Problem(
        f"The adapter holds the full weights of {some(modules)} (modules_to_save), {consequence}.",
        Remedy(
            "If training changed them and you need an adapter, train again without modules_to_save.",
            Fix(Conversion.DROP_COPIES, merge=True),
        ),
        [key for key in check.tensors if any(f".{module}." in key for module in modules)],
    )


@rules.per_engine("error")
def classification_head() -> None:
    """The adapter is for a reward model or a classifier, and the server does not apply its head."""


@rules.per_engine("unchecked", unless=["classification-head"])
def pooling_task() -> None:
    """The adapter is for a kind of model that gives vectors or scores, and that is not checked on this engine."""
