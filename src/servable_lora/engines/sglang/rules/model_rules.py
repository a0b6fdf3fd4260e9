"""Does SGLang compute the base model as transformers does? Its files under srt/models/ ignore some settings."""

import re

from servable_lora.engines.sglang.behaviour import SglangTarget
from servable_lora.rules import CheckInput, Problem, Problems, Remedy, RuleGroup
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import some

rules = RuleGroup("Base models in SGLang", needs_config=False)

_HAS_WINDOWS = re.compile(r"Gemma[23]|Cohere2")
_IGNORES_BIAS = {
    "mlp_bias": re.compile(r"(?!Apertus)"),
    "attention_bias": re.compile(r"GemmaFor|Granite|Cohere|MiniCPM3|HYV3"),
    "use_bias": re.compile(r"Ernie"),
}


@rules.rule("warning")
def ignored_window(check: CheckInput[SglangTarget]) -> Problems:
    """The base model attends only to a sliding window of tokens, and SGLang's code for it attends to all of them.

    Mistral 7B v0.1, Phi-3 and Starcoder2 are like that. A text that fits the window gets the trained answer.
    """
    if not (check.base and check.layers.layout) or _HAS_WINDOWS.match(check.base.architecture or ""):
        return
    settings, flags = check.base.settings, check.target.flags
    window, length = settings.get("sliding_window"), (flags and flags.context_length) or model_length(check)
    if type(window) is int and settings.get("use_sliding_window", True) and 0 < window < (length or window + 1):
        yield Problem(
            f"SGLang ignores the base model's sliding window, so after {window} tokens it differs from training.",
            Remedy(f"Start the server with --context-length {window}, or serve longer texts with vLLM."),
        )


@rules.rule("unchecked", settled_by_parity=True)
def ignored_bias(check: CheckInput[SglangTarget]) -> Problems:
    """The base model's config adds biases that SGLang's code for this architecture does not ask for."""
    if not (check.base and check.layers.layout):
        return
    settings, architecture = check.base.settings, check.base.architecture or ""
    if names := [name for name, where in _IGNORES_BIAS.items() if settings.get(name) and where.match(architecture)]:
        yield Problem(
            f"The base model has {some(names)}, and {check.target} may leave those biases out without an error.",
            Remedy(f"Serve it with vLLM. {RUN_SMOKE_TEST}"),
        )


def model_length(check: CheckInput[SglangTarget]) -> int | None:
    length = check.base.settings.get("max_position_embeddings") if check.base else None
    return length if type(length) is int else None
