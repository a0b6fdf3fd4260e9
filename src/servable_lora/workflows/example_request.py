"""The request that is printed with a serve command. It has the form in which the model was trained."""

from typing import Any

from servable_lora.artifacts.report import Request
from servable_lora.engines import registry
from servable_lora.engines.launcher import ServedAdapter
from servable_lora.formats.chat_templates import ANSWER, PLAIN, QUESTION
from servable_lora.rules import Check

CHAT_ROUTE = "/v1/chat/completions"
_TEXT = "Hello"
_AS_CHAT = [{"role": "user", "content": _TEXT}]


def example_request(served: ServedAdapter) -> Request:
    check = served.check
    record = check.facts.prompt
    body: dict[str, Any] = {"model": _model(served)}
    if check.task.kind == "embed":
        if check.needs_messages:
            body["messages"] = _AS_CHAT
        else:
            body["input"] = _TEXT
        return Request("/v1/embeddings", body)

    if check.task.kind == "classify":
        if record and record.in_data.get(PLAIN[0]):
            body["messages"] = [QUESTION, ANSWER]
        else:
            body["input"] = _TEXT
        if check.facts.training is None and not check.task.raw_scores:  # nothing shows whether a softmax would be right
            body["use_activation"] = False
        return Request("/classify", body)

    is_plain_text = record is not None and record.is_plain_text
    if _has_chat_template(check) and not is_plain_text:
        return Request(CHAT_ROUTE, body | {"messages": _AS_CHAT})
    return Request("/v1/completions", body | {"prompt": _TEXT})


def _model(served: ServedAdapter) -> str:
    """Return what a request must give as its `model` in order to get this adapter."""
    check = served.check
    if check.facts.is_merged or check.base is None:
        return served.path

    launcher = registry.launcher_for(check.engine)
    argv = check.engine.args or launcher.required_flags([check])
    base_name = check.base.id
    if "--served-model-name" in argv[:-1]:
        base_name = argv[argv.index("--served-model-name") + 1]
    return launcher.request_model(base_name, served.name)


def _has_chat_template(check: Check) -> bool:
    options = check.engine.prompt_options
    if options and options.chat_template:
        return True
    if check.facts.prompt:
        return any(check.facts.prompt.token_ids)
    saved = check.adapter.tokenizer
    if saved and saved.templates:
        return True
    return check.base is not None and check.base.chat_templates != ()
