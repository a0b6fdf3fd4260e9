"""Can the server be set up for the adapter, or is the given one set up for it?"""

import json
import os
import re
from collections import Counter

from servable_lora.artifacts import keys, model_config
from servable_lora.engines import start_rules
from servable_lora.engines.overrides import compare_overrides, needs_bfloat16
from servable_lora.engines.sglang import command, layers
from servable_lora.engines.sglang.behaviour import SglangTarget, layout_of, listed_targets, used_targets
from servable_lora.engines.sglang.flags import OVERRIDES, ServerFlags
from servable_lora.rules import CheckInput, Conversion, Fix, Problem, Problems, Remedy, RuleGroup
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import shell_command, some

rules = RuleGroup("The SGLang server", needs_config=False)

_BUILT_IN_TEMPLATE = re.compile(  # srt/parser/conversation.py
    r"vicuna|llava|internvl|janus|whisper|\bpoints\b|unlimited|moss.*vl|deepseek(.*vl2|-ocr)|paddleocr|minicpm-[vo]"
    r"|phi-4-multimodal",
    re.IGNORECASE,
)


def _flags(check: CheckInput[SglangTarget]) -> ServerFlags | None:
    return check.target.flags if check.adapter.config or check.is_merged else None


@rules.rule("error", server_setting=True)
def invalid_flag(check: CheckInput[SglangTarget]) -> Problems:
    """This version of SGLang does not start with the given flags: it lacks one, or does not accept its value."""
    if (flags := _flags(check)) is None:
        return
    reasons = list(flags.rejected) if check.target.is_recorded else []
    uses = Counter(name for name, _ in flags.adapters)
    reasons += [f"--lora-paths has {name} twice." for name in uses if uses[name] > 1]
    reasons += start_rules.uneven_splits(check, flags.tensor_parallel)
    for reason in reasons:
        yield Problem(
            f"{check.target} does not start with these flags. {reason}",
            Remedy("Correct the flag. If the server has another version, pass that with --sglang."),
        )


@rules.rule("error", server_setting=True)
def dummy_weights(check: CheckInput[SglangTarget]) -> Problems:
    """`--load-format dummy` fills the model with random values, for benchmarks."""
    if (flags := _flags(check)) and flags.value("--load-format") == "dummy":
        yield Problem("With --load-format dummy, the server has random weights.", Remedy("Start it without that flag."))


@rules.rule("error", unless=["non-finite", "invalid-flag"], needs_config=True, server_setting=True)
def missing_flag(check: CheckInput[SglangTarget]) -> Problems:
    """The server given by `--sglang-args` lacks a flag that the adapter needs.

    Without `--sglang-args` this is never reported, because the printed command includes the flag.
    """
    flags, rank = check.target.flags, check.config.r
    if flags is None or flags.has("--config"):  # a file that could not be read may hold any flag
        return
    if not flags.enable_lora:
        yield Problem("LoRA is disabled on the server, so it loads no adapter.", Remedy("Start it with --enable-lora."))
    if rank > (flags.max_lora_rank or rank):
        yield Problem(
            f"The LoRA rank is {rank}, and the server fails on any above {flags.max_lora_rank}.",
            Remedy(f"Start the server with --max-lora-rank {rank}."),
        )
    if (flags.dtype == "float16" and check.adapter.beyond_float16) or (flags.dtype == "auto" and needs_bfloat16(check)):
        large = check.adapter.beyond_float16
        yield Problem(
            f"Values in {some([keys.short(key) for key in large])} overflow float16, so the server gives NaN.",
            Remedy("A server with --dtype bfloat16 accepts them.", Fix(Conversion.REBALANCE)),
            large,
        )


@rules.rule("error", unless=["invalid-flag", "target-list", "expert-layout"], needs_config=True, server_setting=True)
def excluded_module(check: CheckInput[SglangTarget]) -> Problems:
    """The server does not prepare a layer that the adapter has, or prepares one on which this model fails.

    Without `--lora-target-modules`, it prepares those in the `target_modules` of the adapters that it starts with.
    """
    flags, layout = check.target.flags, layout_of(check)
    if flags is None or flags.has("--config") or not flags.enable_lora:
        return
    listed, given = listed_targets(check), flags.target_modules
    is_all = given == ["all"] or (given is None and isinstance(check.config.target_modules, str))
    prepared = layers.targets(given) if given else listed
    words = " ".join(command.target_words(check.target, [check]))
    remedy = Remedy(f"Start the server with --lora-target-modules {words}.")
    if layout and layout.fails_with_all and (is_all or prepared & layers.EMBEDDINGS.keys()):
        yield Problem("SGLang fails on this model once its embedding is prepared for LoRA, as `all` does.", remedy)
    elif is_all and not given and check.base and check.base.tied_embeddings and "lm_head" in used_targets(check):
        yield Problem("Unless a flag names a tied lm_head, SGLang ignores the LoRA weights there.", remedy)
    elif not is_all and (left_out := sorted((listed | used_targets(check)) - prepared)):
        effect = "rejects the adapter" if listed - prepared else "ignores the adapter's LoRA there"
        yield Problem(f"The server does not prepare {some(left_out)} for LoRA, so it {effect}.", remedy)


@rules.rule("error", server_setting=True)
def missing_override(check: CheckInput[SglangTarget]) -> Problems:
    """Training changed the model's config as it loaded it, for example its RoPE scaling, and the server does not."""
    if (flags := _flags(check)) and (settings := compare_overrides(check, flags.overrides)[0]):
        yield Problem(
            f"Training used another {some(settings)} than the server will, so the model computes something else.",
            Remedy(f"Start the server with {shell_command([OVERRIDES, json.dumps(command.needed_overrides(check))])}."),
        )


@rules.rule("unchecked", unless=["missing-override"], settled_by_parity=True)
def unchecked_override(check: CheckInput[SglangTarget]) -> Problems:
    """Training changed the model's config. The serve command passes that on, but SGLang is not known to follow it."""
    if settings := sorted(model_config.settings(check.config_overrides).keys() - {model_config.LENGTH}):
        message = f"It is not known whether {check.target} follows {some(settings)} as training did."
        yield Problem(message, Remedy(RUN_SMOKE_TEST))


@rules.rule("unchecked", needs_config=True)
def unchecked_template(check: CheckInput[SglangTarget]) -> Problems:
    """SGLang may not render or end a conversation as training did, and no flag is known that would make it.

    For a model with a word such as `vicuna` in its path, it uses a built-in template instead of the model's.
    """
    flags, needs = check.target.flags, [need.flag for need in check.prompt_needs]
    has_template = flags.has("--chat-template") if flags else "--chat-template" in needs
    is_shown = check.smoke and check.smoke.same_prompts
    if check.base and (word := _BUILT_IN_TEMPLATE.search(check.base.id)) and not (has_template or is_shown):
        yield Problem(
            f"The base model's path has the word {word[0]}, so SGLang may use a built-in chat template.",
            Remedy("Start the server with --chat-template and the .jinja file that training used."),
        )
    if flags is None and "--generation-config" in needs and command.stop_token_id(check) is None:
        yield Problem(
            "The base model does not stop where training ended an answer, and that token's id is not recorded.",
            Remedy(f"Give the server the eos_token_id from servable/generation_config.json, with {OVERRIDES}."),
        )


@rules.rule("error")
def rounded_update(check: CheckInput[SglangTarget]) -> Problems:
    """Merging rounded away more than a tenth of the update, or the server will, as it loads the weights in 16 bits."""
    flags = check.target.flags
    yield from start_rules.lost_to_rounding(check, flags.dtype if flags else None)


@rules.rule("unchecked", unless=["dummy-weights", "invalid-flag"], settled_by_parity=True)
def unchecked_flag(check: CheckInput[SglangTarget]) -> Problems:
    """The server has a flag that can change what is served, or lacks one, and the effect of that is not checked."""
    if (flags := _flags(check)) is None:
        return
    base, revision, method = check.base, flags.value("--revision"), check.target.quantization
    model, is_listed = flags.value("--model-path"), check.is_merged or isinstance(check.config.target_modules, list)
    is_other = {
        OVERRIDES: set(compare_overrides(check, flags.overrides)[1]) - {"eos_token_id"},
        f"--revision {revision}": start_rules.other_revision(check, revision),
        f"--quantization {method}": method not in (None, "fp8", base and base.quantization),
        f"`model-path: {model}`": model and base and base.id not in (model, os.path.abspath(model)),  # noqa: PTH100
        f"the lack of {command.UNFUSED}": command.on_shared_experts(check) and not flags.has(command.UNFUSED),
        "the lack of --lora-target-modules": check.target.is_running and not (flags.target_modules or is_listed),
        "the flags that this version is not known to have": flags.rejected,
        **{flag: check.is_merged and flags.has(flag) for flag in ("--tokenizer-path", "--chat-template")},
    }
    found = [flag for flag in flags.unchecked if flag != "--model-path"] + [n for n, is_so in is_other.items() if is_so]
    if found:
        yield Problem(f"The effect of {some(found)} on the adapter was not checked.", Remedy(RUN_SMOKE_TEST))
