"""Does vLLM build the prompt, and stop, as training did?"""

from collections.abc import Iterator
from pathlib import PurePosixPath

from servable_lora.rules.case import Case
from servable_lora.rules.core import Family, Problem
from servable_lora.rules.features import MERGE

rules = Family()

_FOR_ALL = "which applies to every model on that server"


@rules.rule("note", unless=["new-vocabulary"])
def prompt_flag(case: Case) -> Iterator[Problem]:
    """Training's tokenizer, chat template or stop token is not the base's.

    vLLM ignores the tokenizer files in an adapter's folder, so the serve command points it to `servable/`.
    """
    if case.prompt and case.target.flags is None:
        for need in case.prompt_needs:
            yield Problem(need.reason, f"The serve command has {need.flag}, {_FOR_ALL}.")


@rules.rule("warning", unless=["new-vocabulary"])
def tokenizer_drift(case: Case) -> Iterator[Problem]:
    """The chat template or end-of-sequence token saved with the adapter is not the base's, and vLLM ignores it.

    No manifest records what training used, so the saved files are taken for that.
    """
    if case.prompt is None and case.target.flags is None:
        for need in case.prompt_needs:
            lacking = f"Save the whole tokenizer beside the adapter, and give vLLM that folder as {need.flag}."
            yield Problem(need.reason, f"The serve command has {need.flag}, {_FOR_ALL}." if need.path else lacking)


@rules.rule("warning", unless=["new-vocabulary"])
def missing_prompt_flag(case: Case) -> Iterator[Problem]:
    """The server given by `--vllm-args` uses the base's tokenizer, template or stop tokens, and training did not."""
    if server := case.target.flags:
        for need in case.prompt_needs:
            if need.flag not in server.argv:
                yield Problem(need.reason, f"Start it with {need.flag} {PurePosixPath('ADAPTER', need.path or '.')}.")


@rules.rule("warning", unless=["new-vocabulary"])
def untrained_stop_token(case: Case) -> Iterator[Problem]:
    """The base has never learned the token that ends an answer, and the adapter does not reach the output layer.

    This is the usual result of training a base model, such as Llama 3's, on its instruct version's template. vLLM
    serves the model as it was trained, but that model is unlikely ever to stop.
    """
    if case.blank_stop_token and not any(pair.module.endswith("lm_head") for pair in case.adapter.pairs):
        yield Problem(
            f"The base's embedding of {case.blank_stop_token} is zero, so answers may never end.",
            f"Train on the instruct model or with the base's own end token, or train lm_head too and {MERGE}.",
        )


@rules.rule("warning", unless=["new-vocabulary"])
def no_chat_template(case: Case) -> Iterator[Problem]:
    """The base's chat template renders other tokens than training used, and no template at hand renders the same."""
    if case.prompt and case.prompt.base_template_agrees is False and "--chat-template" not in case.prompt.flags:
        yield Problem(
            "The base's chat template renders other tokens than training used, and so does every template at hand.",
            "Write one for --chat-template, or render prompts as training did and send them to /v1/completions.",
        )


@rules.rule("note")
def saved_template_differs(case: Case) -> Iterator[Problem]:
    """The chat template saved with the tokenizer is not the one that was trained.

    LLaMA-Factory renders its data with its own `template`, and mostly leaves the tokenizer's as it found it.
    """
    if case.prompt and not case.prompt.saved_template_agrees:
        yield Problem(
            "The chat template saved with the tokenizer renders other tokens than training used.",
            "Do not build prompts for this adapter with it.",
        )


@rules.rule("note", unless=["unknown-base"])
def uncompared_prompt(case: Case) -> Iterator[Problem]:
    """The base's tokenizer could not be loaded during training, so its template and stop tokens were not compared."""
    if case.prompt and case.prompt.base_template_agrees is None:
        yield Problem(
            "The base's tokenizer could not be loaded, so its prompts were not compared with training's.",
            "Compare the manifest's prompt.token_ids with what the server's /tokenize route gives.",
        )
