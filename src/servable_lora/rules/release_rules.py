"""What servable-lora's records do not say of this release of the engine."""

from servable_lora.rules import Check, Conversion, Fix, Problem, Problems, Remedy, RuleGroup, Topic
from servable_lora.rules.module_rules import NO_TEXT_LORA
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import some

rules = RuleGroup("Releases of the engine", Topic.VERSIONS)

_BY_HAND = (
    "In its tokenizer_config.json, change TokenizersBackend to PreTrainedTokenizerFast, and extra_special_tokens to "
    "additional_special_tokens."
)


@rules.rule("unchecked", unless=[*NO_TEXT_LORA, "classification-head"], settled_by_parity=True)
def unknown_architecture(check: Check) -> Problems:
    """servable-lora does not know which layers of this architecture get LoRA in this version of the engine."""
    if check.base is None or check.layers.layout:
        return
    engine = check.engine
    unknown = f"servable-lora does not know how {engine} applies LoRA"
    if engine.known:
        yield Problem(f"{unknown} to {check.base.architecture or 'this model'}.", Remedy(RUN_SMOKE_TEST))
    else:
        yield Problem(
            f"{unknown}. The oldest version that it knows is {engine.releases.known[0]}.",
            Remedy(f"If a later version will serve the adapter, pass it with --{engine.key} or {engine.key}=."),
        )


@rules.rule("unchecked", unless=["unquantized-base"], settled_by_parity=True)
def unknown_quantization(check: Check) -> Problems:
    """The base model is quantized by a method with which LoRA is not known to work on this version of the engine.

    An example is bitsandbytes, for which vLLM needs a plugin from 0.30 on.
    """
    if check.base and check.base.quantization and not check.engine.supports_quantization(check.base.quantization):
        yield Problem(
            f"The base model is quantized with {check.base.quantization}.",
            Remedy("Serve the adapter on the unquantized model: pass that to `servable-lora verify` with --base."),
            effect=f"It is not known whether {check.engine} applies LoRA to that.",
        )


@rules.rule("error", needs_config=False, server_setting=True, settled_by_parity=True)
def newer_tokenizer(check: Check) -> Problems:
    """transformers 5 saved the tokenizer that the server gets, and this release requires transformers 4.

    The server does not start. The tokenizers that servable-lora writes load in both.
    """
    engine = check.engine
    if check.base is None or engine.is_running or not engine.needs_transformers_4:
        return

    cause = f"was saved by transformers 5. {engine} requires transformers 4, which cannot load it."
    later = f"Or use a {engine.name} that takes transformers 5."
    given_is_too_new = check.evidence.prompts.tokenizer_needs_transformers_5
    if given_is_too_new and engine.prompt_options is None:
        yield Problem(f"The adapter's tokenizer {cause}", Remedy(later, Fix(Conversion.PORTABLE_TOKENIZER)))
    elif given_is_too_new:
        yield Problem(f"The tokenizer in --tokenizer {cause}", Remedy(f"{_BY_HAND} {later}"))
    elif given_is_too_new is None and check.base.tokenizer_needs_transformers_5:
        yield Problem(f"The base model's tokenizer {cause}", Remedy(f"{_BY_HAND} {later}"))


@rules.rule("warning")
def newer_version(check: Check) -> Problems:
    """servable-lora has no record of this release, so the verdict is for the last one before it."""
    engine = check.engine
    if engine.known and not engine.is_recorded:
        record = f"servable-lora record --{engine.key}-python PYTHON"
        yield Problem(
            f"servable-lora does not know {engine}, so the adapter was checked for {engine.known}.",
            Remedy(f"Upgrade servable-lora, or run `{record}` with that {engine.name}."),
        )


@rules.rule("note")
def own_record(check: Check) -> Problems:
    """The verdict rests on what `servable-lora record` found in your installation: its flags and its models' layers.

    How the engine reads an adapter's config and tensors, and which settings of a base model it ignores, cannot be
    recorded. It is taken to be unchanged.
    """
    engine = check.engine
    if engine.known and engine.known not in engine.releases.shipped:
        yield Problem(
            f"{engine.name} {engine.known} is known only from your own record, which has its flags and its models' "
            "layers.",
            Remedy(RUN_SMOKE_TEST),
        )


@rules.rule("unchecked", settled_by_parity=True)
def unrecorded_version(check: Check) -> Problems:
    """This version lies between two that servable-lora knows, and only one of them serves the adapter."""
    engine = check.engine
    neighbours = engine.releases.around(engine.version)
    if neighbours is None:
        return
    nearest, other = neighbours
    untested = check.with_smoke(None)
    if untested.with_engine(engine.in_version(nearest)).judgement.verdict != "servable":
        return

    results = untested.with_engine(engine.in_version(other)).judgement.results
    failing = sorted({result.rule.name for result in results if result.decides})
    if failing:
        yield Problem(
            f"servable-lora does not know {engine}. Version {nearest} serves this adapter, and {other} is not known "
            f"to ({some(failing)}).",
            Remedy(f"If the server has {nearest}, pass that with --{engine.key}. {RUN_SMOKE_TEST}"),
        )
