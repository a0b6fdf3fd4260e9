"""vLLM versions that servable-lora has no record of."""

from dataclasses import replace

from servable_lora.artifacts import keys
from servable_lora.engines.start_rules import between_records
from servable_lora.engines.vllm.behaviour import VllmTarget
from servable_lora.engines.vllm.records import KNOWN_VERSIONS, SHIPPED, other_side
from servable_lora.rules import CheckInput, Conversion, Fix, Problem, Problems, Remedy, RuleGroup
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST

rules = RuleGroup("vLLM versions")


@rules.rule("warning")
def newer_version(check: CheckInput[VllmTarget]) -> Problems:
    """This release is later than all that servable-lora knows, so the verdict is for the newest of those."""
    if check.target.version.release[:2] > KNOWN_VERSIONS[-1].release[:2]:
        yield Problem(
            f"servable-lora does not know {check.target}, so the adapter was checked for {KNOWN_VERSIONS[-1]}.",
            Remedy("Upgrade servable-lora, or run `servable-lora record` where that vLLM is installed."),
        )


@rules.rule("note")
def own_record(check: CheckInput[VllmTarget]) -> Problems:
    """The verdict rests on what `servable-lora record` read from your installation: its flags and its models' layers.

    How vLLM reads an adapter's config and tensors cannot be recorded, and is taken to be unchanged.
    """
    if (known := check.target.known) and known not in SHIPPED:
        yield Problem(
            f"vLLM {known} is known only from your own record, which has its flags and its models' layers.",
            Remedy(RUN_SMOKE_TEST),
        )


@rules.rule("unchecked", settled_by_parity=True)
def unrecorded_version(check: CheckInput[VllmTarget]) -> Problems:
    """This version lies between two that servable-lora knows, and only one of them serves the adapter."""
    target = check.target
    if target.known is None or (other := other_side(target.version)) is None:
        return
    yield from between_records(check, replace(target, version=target.known), replace(target, version=other))


@rules.rule("error")
def old_version(check: CheckInput[VllmTarget]) -> Problems:
    """The adapter uses something that an early vLLM gets wrong and later ones serve.

    These are rsLoRA, keys without PEFT's prefix or with it twice, `target_modules` as a string, a high rank, LoRA on
    experts, and the embedding copies that PEFT saves beside embedding LoRA.
    """
    config, names, prefix = check.config, check.tensors, keys.PREFIX
    if check.target.version.release > (0, 11, 2):
        return
    fold, rename, drop = Conversion.FOLD_SCALES, Conversion.RENAME, Conversion.DROP_COPIES
    failures = [  # the last version in which it was seen, whether it applies, what happens, and what helps
        ((0, 4, 2), isinstance(config.target_modules, str), "rejects target_modules as a string", fold),
        ((0, 4, 2), config.max_rank > 64, "serves no rank above 64", None),
        ((0, 6, 3), config.max_rank > 256, "serves no rank above 256", None),
        ((0, 6, 3), config.use_rslora and config.r > 1, "ignores use_rslora, and applies too small a scale", fold),
        ((0, 6, 3), not all(n.startswith(prefix) for n in names), f"rejects keys without {prefix[:-1]}", rename),
        ((0, 6, 3), any(n.startswith(2 * prefix) for n in names), "ignores keys with a doubled prefix", rename),
        ((0, 10, 2), any(map(keys.is_expert, names)), "does not support LoRA on experts", None),
        ((0, 11, 2), any(map(keys.copied_module, names)), "rejects the saved copy of an embedding", drop),
    ]
    for last, fails, behaviour, conversion in failures:
        if fails and check.target.version.release <= last:
            later = next(known for known in KNOWN_VERSIONS if known.release > last)
            remedy = Remedy(f"vLLM {later} and later serve the adapter as it is.", Fix(conversion))
            yield Problem(f"{check.target} {behaviour}.", remedy)
