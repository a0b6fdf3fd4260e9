"""Does vLLM build the prompt, and stop, as training did? These rules need the callback's record of training."""

from collections.abc import Iterator

from servable_lora.model.prompt import FLAG_PATHS
from servable_lora.rules.case import Case
from servable_lora.rules.core import Family, Problem

rules = Family()


def _differences(case: Case) -> dict[str, str]:
    """Why each flag is needed."""
    if case.prompt is None:
        return {}
    reasons = {
        "--tokenizer": "Training's tokenizer has other tokens than the base's.",
        "--chat-template": "The base's chat template renders other tokens than training used.",
        "--generation-config": f"Answers were trained to end with {case.prompt.stop_token}, where the base goes on.",
    }
    return {flag: reasons[flag] for flag in case.prompt.flags}


@rules.rule("note", unless=["new-vocabulary"])
def prompt_flag(case: Case) -> Iterator[Problem]:
    """Training's tokenizer, chat template or stop token is not the base's.

    vLLM ignores the tokenizer files in an adapter's folder, so the serve command points it to `servable/`.
    """
    if case.target.flags is None:
        for flag, reason in _differences(case).items():
            yield Problem(reason, f"The serve command has {flag}, which applies to every model on that server.")


@rules.rule("warning", unless=["new-vocabulary"])
def missing_prompt_flag(case: Case) -> Iterator[Problem]:
    """The server given by `--vllm-args` uses the base's tokenizer, template or stop tokens, and training did not."""
    if case.prompt and (server := case.target.flags):
        for flag in case.prompt.flags:
            if flag not in server.argv:
                yield Problem(_differences(case)[flag], f"Start it with {flag} ADAPTER/{FLAG_PATHS[flag]}.")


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
