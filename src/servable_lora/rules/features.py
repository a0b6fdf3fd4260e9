"""Does the adapter use something that vLLM does not implement?"""

from collections.abc import Iterator

from servable_lora.model import keys
from servable_lora.model.config import changes_base
from servable_lora.rules.case import Case, keys_of
from servable_lora.rules.core import Family, Problem
from servable_lora.text import some

rules = Family()

FIX = "`servable-lora fix`"
MERGE = "serve the model that `servable-lora fix --merge` writes"
SMOKE = "`servable-lora verify --smoke engine` settles it, by comparing the served model with the trained one."
_PEFT_MERGE = "merge it with PEFT's merge_and_unload()"

# What vLLM makes of each: vllm/lora/peft_helper.py (0.30 to 0.35)
_NO_PLAIN_FORM = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on the LoRA update",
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
MERGEABLE = ("use_dora", "lora_bias", "trainable_token_indices")
_HEADS = ("score", "classifier")


def _merge(setting: str) -> str:
    return MERGE if setting.startswith((*MERGEABLE, "bias")) else _PEFT_MERGE


@rules.rule("error", irreparable=True)
def unsupported_feature(case: Case) -> Iterator[Problem]:
    """The adapter uses a feature that vLLM lacks and that plain LoRA cannot express.

    These are DoRA, trained biases, activated LoRA, replicated layers, Arrow and LoftQ. vLLM rejects the adapter
    or, in some versions, serves it without the feature.
    """
    used = {name: _NO_PLAIN_FORM[name] for name in case.config.variants if name in _NO_PLAIN_FORM}
    if case.config.bias != "none":
        used[f"bias={case.config.bias!r}"] = "trained biases"
    if case.init == "loftq":
        used["init_lora_weights='loftq'"] = "LoftQ, which replaces the base's weights"
    for setting, feature in used.items():
        yield Problem(f"vLLM does not serve {feature} ({setting}).", f"Train without {setting}, or {_merge(setting)}.")


@rules.rule("error", unless=["unsupported-feature"])
def needs_conversion(case: Case) -> Iterator[Problem]:
    """The adapter has an exact form as plain LoRA, but vLLM does not serve it as it was saved.

    PiSSA and its kin train against a changed base, so on the original base the adapter is wrong. Before 0.32, vLLM
    also ignores `rank_pattern` and `alpha_pattern`.
    """
    config, init = case.config, case.init
    if changes_base(init):
        yield Problem(
            f"Its initialisation ({init}) changed the base's weights, and the adapter only fits the changed base.",
            f"{FIX} converts it to plain LoRA."
            if init in ("pissa", "olora")
            else f"{FIX} converts it to plain LoRA, given the adapter from before step 1 as --initial-adapter.",
        )
    elif init and init not in _HARMLESS_INITS and case.target.checks_init:
        yield Problem(
            f"{case.target} rejects init_lora_weights={init!r}.",
            "If that method leaves the base's weights alone, set init_lora_weights to true in the saved config.",
        )
    for name in config.variants:
        if name in _HAS_PLAIN_FORM:
            yield Problem(
                f"vLLM does not serve {_HAS_PLAIN_FORM[name]} ({name}).", f"Train without it, or {_merge(name)}."
            )
    rescaled = [pair for pair in case.adapter.pairs if config.scale(pair.module) != config.scale()]
    if rescaled and not case.target.reads_patterns:
        yield Problem(
            f"{case.target} ignores rank_pattern and alpha_pattern, and so gives a wrong scale to "
            f"{some([pair.module for pair in rescaled])}.",
            f"Serve it with vLLM 0.32 or later, or fold them into the weights with {FIX}.",
            keys_of(rescaled),
        )


@rules.rule("unchecked")
def unknown_feature(case: Case) -> Iterator[Problem]:
    """The config switches on a variant of LoRA that this release does not know."""
    known = _NO_PLAIN_FORM | _HAS_PLAIN_FORM
    if unknown := [name for name in case.config.variants if name not in known]:
        yield Problem(
            f"vLLM ignores {some(unknown)}, and what that does to this adapter is not known.",
            SMOKE,
        )


@rules.rule("error", irreparable=True)
def saved_module(case: Case) -> Iterator[Problem]:
    """`modules_to_save` stores whole modules in the adapter. vLLM rejects all but a classification head."""
    allowed = _HEADS if case.target.serves_classification_heads else ()
    if modules := sorted(name for name in case.config.modules_to_save or () if name not in allowed):
        yield Problem(
            f"{some(modules)} {'is' if len(modules) == 1 else 'are'} saved whole (modules_to_save), "
            f"and {case.target} rejects that.",
            f"{FIX} drops those that equal the base's. For trained ones, do without modules_to_save, or {MERGE}.",
            [key for key in case.tensors if any(f".{module}." in key for module in modules)],
        )


@rules.rule("error", unless=["saved-module"])
def classification_head(case: Case) -> Iterator[Problem]:
    """The adapter holds a classification head that the server has no place for, or more than one. vLLM rejects it."""
    names = [key for key in case.tensors if key.rpartition(".")[0].rpartition(".")[2] in _HEADS]
    flags, architecture = case.target.flags, (case.base and case.base.architecture) or ""
    generates = flags and not {"--convert", "--runner", "--config", "--hf-overrides"} & set(flags.unmodelled)
    if len({name.rpartition(".")[0] for name in names}) > 1:
        yield Problem(
            "The adapter holds several heads, and vLLM takes one.", f"Train one head, or {_PEFT_MERGE}.", names
        )
    elif names and generates and architecture.endswith("ForCausalLM"):
        yield Problem(
            "The adapter holds a classification head, and the server generates text.",
            "Start it with --runner pooling --convert classify.",
            names,
        )


@rules.rule("unchecked", unless=["saved-module", "classification-head"])
def pooling_task(case: Case) -> Iterator[Problem]:
    """The adapter is for classification or embeddings. vLLM serves those as pooling models, which are not checked."""
    task = case.config.task_type
    if case.config.modules_to_save or task in ("SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION"):
        yield Problem(
            f"This adapter is for a pooling model (task_type {task}), and only text generation is checked.",
            "Load it in vLLM and compare its output with the trained model's.",
        )


@rules.rule("error", unless=["unsupported-feature"], irreparable=True)
def unsaved_weights(case: Case) -> Iterator[Problem]:
    """Training changed weights of the base that an adapter does not hold, so the served model lacks those changes."""
    if case.training and (names := case.training.unsaved_parameters):
        yield Problem(
            f"Training changes weights that are not part of the adapter ({some([keys.short(n) for n in names])}).",
            f"Freeze them, or, before the process ends, {_PEFT_MERGE}.",
            names,
        )
