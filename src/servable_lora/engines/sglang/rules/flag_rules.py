"""Can the server be set up for the adapter, or is the given one set up for it?"""

import re
from collections.abc import Iterator

from servable_lora.engines.sglang import command, layers
from servable_lora.engines.sglang.behaviour import Sglang, layout_of, listed_targets, used_targets
from servable_lora.engines.sglang.flags import OVERRIDES, ServerFlags
from servable_lora.rules import (
    CheckOn,
    Problem,
    Problems,
    Remedy,
    RuleGroup,
    Topic,
    start_rules,
)
from servable_lora.rules.overrides import compare_overrides
from servable_lora.text import some

rules = RuleGroup("The SGLang server", Topic.SERVER, needs_config=False)

_BUILT_IN_TEMPLATE = re.compile(  # srt/parser/conversation.py
    r"vicuna|llava|internvl|janus|whisper|\bpoints\b|unlimited|moss.*vl|deepseek(.*vl2|-ocr)|paddleocr|minicpm-[vo]"
    r"|phi-4-multimodal",
    re.IGNORECASE,
)


@rules.part_of(start_rules.missing_flag)
def missing_flag(check: CheckOn[Sglang]) -> Problems:
    flags = check.engine.flags
    rank = check.config.r
    if flags and flags.are_all_known and flags.max_lora_rank and rank > flags.max_lora_rank:
        yield Problem(
            f"The LoRA rank is {rank}, and the server fails on any above {flags.max_lora_rank}.",
            Remedy(f"Start the server with --max-lora-rank {rank}."),
        )


@rules.part_of(
    start_rules.excluded_module, unless=["invalid-flag", "target-list", "expert-layout"], server_setting=True
)
def excluded_module(check: CheckOn[Sglang]) -> Problems:
    """Without that flag, SGLang prepares the layers in the `target_modules` of the adapters that it starts with. On
    some models it also fails if it prepares the embedding.
    """
    flags = check.engine.flags
    layout = layout_of(check)
    if flags is None or not flags.are_all_known or not flags.enable_lora:
        return

    listed = listed_targets(check)
    given = flags.target_modules
    prepares_all = given == ["all"] or (given is None and isinstance(check.config.target_modules, str))
    prepared = layers.targets(given) if given else listed
    words = " ".join(command.target_words(check.engine, [check]))
    remedy = Remedy(f"Start the server with --lora-target-modules {words}.")

    prepares_embedding = prepares_all or prepared & layers.EMBEDDINGS.keys()
    if layout and layout.fails_with_all and prepares_embedding:
        yield Problem("SGLang fails on this model once its embedding is prepared for LoRA, as `all` does.", remedy)
        return

    if prepares_all:
        is_tied = check.base is not None and check.base.tied_embeddings
        if not given and is_tied and "lm_head" in used_targets(check):
            yield Problem("Unless a flag names a tied lm_head, SGLang ignores the LoRA weights there.", remedy)
        return

    left_out = sorted((listed | used_targets(check)) - prepared)
    if left_out:
        effect = "rejects the adapter" if listed - prepared else "ignores the adapter's LoRA there"
        yield Problem(f"The server does not prepare {some(left_out)} for LoRA, so it {effect}.", remedy)


@rules.part_of(start_rules.missing_override)
def missing_override(check: CheckOn[Sglang]) -> Problems:
    yield from start_rules.overrides_lacking(check, command.needed_overrides(check))


@rules.rule("unchecked", needs_config=True)
def unchecked_template(check: CheckOn[Sglang]) -> Problems:
    """SGLang may not render or end a conversation as training did, and no flag is known that would make it.

    For a model with a word such as `vicuna` in its path, it uses a built-in template instead of the model's.
    """
    flags = check.engine.flags
    needs = [need.flag for need in check.prompt_needs]
    has_template = flags.has("--chat-template") if flags else "--chat-template" in needs
    has_same_prompts = check.evidence.smoke is not None and check.evidence.smoke.same_prompts

    word = _BUILT_IN_TEMPLATE.search(check.base.id) if check.base else None
    if word and not (has_template or has_same_prompts):
        yield Problem(
            f"The base model's path has the word {word[0]}, so SGLang may use a built-in chat template.",
            Remedy("Start the server with --chat-template and the .jinja file that training used."),
        )

    if flags is None and "--generation-config" in needs and command.stop_token_id(check) is None:
        yield Problem(
            "The base model does not stop where training ended an answer, and that token's id is not recorded.",
            Remedy(f"Give the server the eos_token_id from servable/generation_config.json, with {OVERRIDES}."),
        )


@rules.part_of(start_rules.unchecked_flag)
def unchecked_flag(check: CheckOn[Sglang]) -> Problems:
    flags = check.engine.flags
    if flags and start_rules.has_something_to_serve(check):
        yield from start_rules.effect_not_checked(check, flags, list(_unchecked_flags(check, flags)))


def _unchecked_flags(check: CheckOn[Sglang], flags: ServerFlags) -> Iterator[str]:
    """Yield the words for each flag, given or missing, whose effect is not known."""
    for flag in flags.unchecked:
        if flag != "--model-path":
            yield flag

    other_overrides = compare_overrides(check, flags.overrides).further
    if set(other_overrides) - {"eos_token_id"}:
        yield OVERRIDES

    method = check.engine.quantization
    base_method = check.base.quantization if check.base else None
    if method not in (None, "fp8", base_method):
        yield f"--quantization {method}"

    if command.on_shared_experts(check) and not flags.has(command.UNFUSED):
        yield f"the lack of {command.UNFUSED}"

    is_listed = check.facts.is_merged or isinstance(check.config.target_modules, list)
    if check.engine.is_running and not (flags.target_modules or is_listed):
        yield "the lack of --lora-target-modules"
