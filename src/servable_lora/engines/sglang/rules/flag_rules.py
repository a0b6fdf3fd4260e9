"""Can the server be set up for the adapter, or is the given one set up for it?"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator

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
    """Return the given server's flags, if there is an adapter or a merged model to judge them for."""
    if check.adapter.config or check.is_merged:
        return check.target.flags
    return None


@rules.rule("error", server_setting=True)
def invalid_flag(check: CheckInput[SglangTarget]) -> Problems:
    """This version of SGLang does not start with the given flags: it lacks one, or does not accept its value."""
    flags = _flags(check)
    if flags is None:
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
    flags = _flags(check)
    if flags and flags.value("--load-format") == "dummy":
        yield Problem("With --load-format dummy, the server has random weights.", Remedy("Start it without that flag."))


@rules.rule("error", unless=["non-finite", "invalid-flag"], needs_config=True, server_setting=True)
def missing_flag(check: CheckInput[SglangTarget]) -> Problems:
    """The server given by `--sglang-args` lacks a flag that the adapter needs.

    Without `--sglang-args` this is never reported, because the printed command includes the flag.
    """
    flags = check.target.flags
    rank = check.config.r
    if flags is None or flags.has("--config"):  # a file that could not be read may hold any flag
        return

    if not flags.enable_lora:
        yield Problem("LoRA is disabled on the server, so it loads no adapter.", Remedy("Start it with --enable-lora."))

    if flags.max_lora_rank and rank > flags.max_lora_rank:
        yield Problem(
            f"The LoRA rank is {rank}, and the server fails on any above {flags.max_lora_rank}.",
            Remedy(f"Start the server with --max-lora-rank {rank}."),
        )

    overflows_given_dtype = flags.dtype == "float16" and check.adapter.beyond_float16
    overflows_default_dtype = flags.dtype == "auto" and needs_bfloat16(check)
    if overflows_given_dtype or overflows_default_dtype:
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
    flags = check.target.flags
    layout = layout_of(check)
    if flags is None or flags.has("--config") or not flags.enable_lora:
        return

    listed = listed_targets(check)
    given = flags.target_modules
    prepares_all = given == ["all"] or (given is None and isinstance(check.config.target_modules, str))
    prepared = layers.targets(given) if given else listed
    words = " ".join(command.target_words(check.target, [check]))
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


@rules.rule("error", server_setting=True)
def missing_override(check: CheckInput[SglangTarget]) -> Problems:
    """Training changed the model's config as it loaded it, for example its RoPE scaling, and the server does not."""
    flags = _flags(check)
    if not flags:
        return

    settings = compare_overrides(check, flags.overrides)[0]
    if settings:
        arguments = shell_command([OVERRIDES, json.dumps(command.needed_overrides(check))])
        yield Problem(
            f"Training used another {some(settings)} than the server will, so the model computes something else.",
            Remedy(f"Start the server with {arguments}."),
        )


@rules.rule("unchecked", unless=["missing-override"], settled_by_parity=True)
def unchecked_override(check: CheckInput[SglangTarget]) -> Problems:
    """Training changed the model's config. The serve command passes that on, but SGLang is not known to follow it."""
    settings = sorted(model_config.settings(check.config_overrides).keys() - {model_config.LENGTH})
    if settings:
        message = f"It is not known whether {check.target} follows {some(settings)} as training did."
        yield Problem(message, Remedy(RUN_SMOKE_TEST))


@rules.rule("unchecked", needs_config=True)
def unchecked_template(check: CheckInput[SglangTarget]) -> Problems:
    """SGLang may not render or end a conversation as training did, and no flag is known that would make it.

    For a model with a word such as `vicuna` in its path, it uses a built-in template instead of the model's.
    """
    flags = check.target.flags
    needs = [need.flag for need in check.prompt_needs]
    has_template = flags.has("--chat-template") if flags else "--chat-template" in needs
    has_same_prompts = check.smoke is not None and check.smoke.same_prompts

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


@rules.rule("error")
def rounded_update(check: CheckInput[SglangTarget]) -> Problems:
    """Merging rounded away more than a tenth of the update, or the server will, as it loads the weights in 16 bits."""
    flags = check.target.flags
    yield from start_rules.lost_to_rounding(check, flags.dtype if flags else None)


@rules.rule("unchecked", unless=["dummy-weights", "invalid-flag"], settled_by_parity=True)
def unchecked_flag(check: CheckInput[SglangTarget]) -> Problems:
    """The server has a flag that can change what is served, or lacks one, and the effect of that is not checked."""
    flags = _flags(check)
    if flags is None:
        return

    unchecked = list(_unchecked_flags(check, flags))
    if unchecked:
        yield Problem(f"The effect of {some(unchecked)} on the adapter was not checked.", Remedy(RUN_SMOKE_TEST))


def _unchecked_flags(check: CheckInput[SglangTarget], flags: ServerFlags) -> Iterator[str]:
    """Yield the words for each flag, given or missing, whose effect is not known."""
    for flag in flags.unchecked:
        if flag != "--model-path":
            yield flag

    other_overrides = compare_overrides(check, flags.overrides)[1]
    if set(other_overrides) - {"eos_token_id"}:
        yield OVERRIDES

    revision = flags.value("--revision")
    if start_rules.other_revision(check, revision):
        yield f"--revision {revision}"

    method = check.target.quantization
    base_method = check.base.quantization if check.base else None
    if method not in (None, "fp8", base_method):
        yield f"--quantization {method}"

    model = flags.value("--model-path")
    if model and check.base and check.base.id not in (model, os.path.abspath(model)):  # noqa: PTH100
        yield f"`model-path: {model}`"

    if command.on_shared_experts(check) and not flags.has(command.UNFUSED):
        yield f"the lack of {command.UNFUSED}"

    is_listed = check.is_merged or isinstance(check.config.target_modules, list)
    if check.target.is_running and not (flags.target_modules or is_listed):
        yield "the lack of --lora-target-modules"

    if flags.rejected:
        yield "the flags that this version is not known to have"

    for flag in ("--tokenizer-path", "--chat-template"):
        if check.is_merged and flags.has(flag):
            yield flag
