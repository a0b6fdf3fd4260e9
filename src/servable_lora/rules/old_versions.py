"""What is known to fail on a vLLM from before the records. Each limit is the last version in which it was seen."""

from collections.abc import Iterator

from servable_lora.model import keys
from servable_lora.rules.case import Case
from servable_lora.rules.core import Family, Problem
from servable_lora.target.facts import KNOWN_VERSIONS

rules = Family()


@rules.rule("error")
def old_version(case: Case) -> Iterator[Problem]:
    """The adapter uses something that an early vLLM gets wrong and later ones serve.

    These are rsLoRA, keys without PEFT's prefix or with it twice, `target_modules` as a string, a high rank, LoRA on
    experts, and the embedding copies that PEFT saves beside embedding LoRA.
    """
    config, names = case.config, case.tensors
    failures = [
        ((0, 4, 2), isinstance(config.target_modules, str), "rejects target_modules as a string"),
        ((0, 4, 2), case.needs.rank > 64, "serves no rank above 64"),
        ((0, 6, 3), case.needs.rank > 256, "serves no rank above 256"),
        ((0, 6, 3), config.use_rslora and config.r > 1, "ignores use_rslora, and so applies too weak an update"),
    ]
    if case.target.version.release <= (0, 11, 2):
        failures += [
            ((0, 6, 3), not all(n.startswith(keys.PREFIX) for n in names), f"rejects keys without {keys.PREFIX}"),
            ((0, 6, 3), any(n.startswith(2 * keys.PREFIX) for n in names), "ignores keys with a doubled prefix"),
            ((0, 10, 2), any(map(keys.is_expert, names)), "has no LoRA on experts"),
            ((0, 11, 2), any(map(keys.copied_module, names)), "rejects the saved copy of an embedding"),
        ]
    for last, fails, behaviour in failures:
        if fails and case.target.version.release <= last:
            later = next(known for known in KNOWN_VERSIONS if known.release > last)
            yield Problem(f"{case.target} {behaviour}.", f"Serve it with vLLM {later} or later.")
