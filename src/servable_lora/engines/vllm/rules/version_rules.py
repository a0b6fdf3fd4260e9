"""What early releases of vLLM get wrong."""

from servable_lora.artifacts import keys
from servable_lora.engines.vllm.behaviour import Vllm
from servable_lora.engines.vllm.records import KNOWN_VERSIONS
from servable_lora.rules import CheckOn, Conversion, Fix, Problem, Problems, Remedy, RuleGroup, Topic

rules = RuleGroup("vLLM versions", Topic.VERSIONS)


@rules.rule("error")
def old_version(check: CheckOn[Vllm]) -> Problems:
    """The adapter uses something that an early vLLM gets wrong and later ones serve.

    These are rsLoRA, keys without PEFT's prefix or with it twice, `target_modules` as a string, a high rank, LoRA on
    experts, and the embedding copies that PEFT saves beside embedding LoRA.
    """
    config = check.config
    names = check.tensors
    release = check.engine.version.release
    if release > (0, 11, 2):
        return

    has_string_targets = isinstance(config.target_modules, str)
    rslora_changes_scale = config.use_rslora and config.r > 1
    lacks_prefix = not all(name.startswith(keys.PREFIX) for name in names)
    has_doubled_prefix = any(name.startswith(keys.PREFIX + keys.PREFIX) for name in names)
    has_expert_lora = any(keys.is_expert(name) for name in names)
    has_embedding_copy = any(keys.copied_module(name) for name in names)

    failures = [  # the last version in which it was seen, whether it applies, what happens, and what helps
        ((0, 4, 2), has_string_targets, "rejects target_modules as a string", Conversion.FOLD_SCALES),
        ((0, 4, 2), config.max_rank > 64, "serves no rank above 64", None),
        ((0, 6, 3), config.max_rank > 256, "serves no rank above 256", None),
        ((0, 6, 3), rslora_changes_scale, "ignores use_rslora, and applies too small a scale", Conversion.FOLD_SCALES),
        ((0, 6, 3), lacks_prefix, f"rejects keys without {keys.PREFIX[:-1]}", Conversion.RENAME),
        ((0, 6, 3), has_doubled_prefix, "ignores keys with a doubled prefix", Conversion.RENAME),
        ((0, 10, 2), has_expert_lora, "does not support LoRA on experts", None),
        ((0, 11, 2), has_embedding_copy, "rejects the saved copy of an embedding", Conversion.DROP_COPIES),
    ]
    for last_seen, applies, behaviour, conversion in failures:
        if applies and release <= last_seen:
            later = next(known for known in KNOWN_VERSIONS if known.release > last_seen)
            remedy = Remedy(f"vLLM {later} and later serve the adapter as it is.", Fix(conversion))
            yield Problem(f"{check.engine} {behaviour}.", remedy)
