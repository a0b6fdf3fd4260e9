"""Does SGLang compute the base model as transformers does? Its files under srt/models/ ignore some settings."""

import json
import math
import re

from servable_lora.engines.sglang.behaviour import Sglang, ignored_window_size
from servable_lora.rules import CheckOn, Problem, Problems, Remedy, RuleGroup, Topic, run_rules
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import shell_command, some

rules = RuleGroup("Base models in SGLang", Topic.MODULES, needs_config=False)

_IGNORES_BIAS = {
    "mlp_bias": re.compile(r"(?!Apertus)"),
    "attention_bias": re.compile(r"GemmaFor|Granite|Cohere|MiniCPM3|HYV3"),
    "use_bias": re.compile(r"Ernie"),
}


@rules.rule("error", server_setting=True)
def ignored_window(check: CheckOn[Sglang]) -> Problems:
    """The base model attends only to a sliding window of tokens, and SGLang's code for it attends to all of them.

    Mistral 7B v0.1, Phi-3 and Starcoder2 are like that. The printed command limits the context to the window, so this
    is reported only for a given server that accepts longer texts.
    """
    flags = check.engine.flags
    window = ignored_window_size(check)
    if flags and window and (flags.context_length or math.inf) > window:
        yield Problem(
            f"SGLang ignores the base model's sliding window, so after {window} tokens it differs from training.",
            Remedy(f"Start the server with --context-length {window}, or serve longer texts with vLLM."),
        )


@rules.rule("unchecked", settled_by_parity=True)
def ignored_bias(check: CheckOn[Sglang]) -> Problems:
    """The base model's config adds biases that SGLang's code for this architecture does not ask for."""
    if not (check.base and check.layers.layout):
        return

    architecture = check.base.architecture or ""
    names = []
    for name, architectures in _IGNORES_BIAS.items():
        if check.base.settings.get(name) and architectures.match(architecture):
            names.append(name)

    if names:
        yield Problem(
            f"The base model has {some(names)}, and {check.engine} may leave those biases out without an error.",
            Remedy(f"Serve it with vLLM. {RUN_SMOKE_TEST}"),
        )


@rules.part_of(run_rules.image_settings, kind="unchecked")
def image_settings(check: CheckOn[Sglang]) -> Problems:
    """Whether SGLang's `--mm-process-config` has the same effect has not been run."""
    if check.facts.image_arguments:
        settings = json.dumps({"image": check.facts.image_arguments})
        yield Problem(
            "Training made another number of tokens of an image than the base model's processor does by default.",
            Remedy(f"Try {shell_command(['--mm-process-config', settings])}, and count a request's prompt tokens."),
        )
