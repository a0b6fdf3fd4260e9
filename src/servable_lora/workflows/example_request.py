"""The request that is printed with a serve command. It has the form in which the model was trained."""

from typing import Any

from servable_lora.artifacts.report import Request
from servable_lora.engines.protocol import Check, ServedAdapter
from servable_lora.formats.chat_templates import ANSWER, PLAIN, QUESTION
from servable_lora.rules.conventions import conventions

CHAT_ROUTE = "/v1/chat/completions"
_TEXT = "Hello"
_AS_CHAT = [{"role": "user", "content": _TEXT}]


def example_request(served: ServedAdapter) -> Request:
    check = served.check
    body: dict[str, Any] = {"model": _model(served)}
    if check.task.kind == "embed":
        body |= {"messages": _AS_CHAT} if check.needs_messages else {"input": _TEXT}
        return Request("/v1/embeddings", body)

    if check.task.kind == "classify":
        as_chat = check.prompt is not None and check.prompt.in_data.get(PLAIN[0]) is True
        body |= {"messages": [QUESTION, ANSWER]} if as_chat else {"input": _TEXT}
        if check.training is None and not check.task.raw_scores:  # nothing shows whether a softmax would be right
            body["use_activation"] = False
        return Request("/classify", body)

    is_plain_text = check.prompt is not None and check.prompt.is_plain_text
    if _has_chat_template(check) and not is_plain_text:
        return Request(CHAT_ROUTE, body | {"messages": _AS_CHAT})
    return Request("/v1/completions", body | {"prompt": _TEXT})


def _model(served: ServedAdapter) -> str:
    check, engine = served.check, served.check.target
    if check.is_merged or check.base is None:
        return served.path
    argv = engine.args or engine.required_flags([check])
    base_name = argv[argv.index("--served-model-name") + 1] if "--served-model-name" in argv[:-1] else check.base.id
    return conventions(engine).request_model(base_name, served.name)


def _has_chat_template(check: Check) -> bool:
    options, saved = check.target.prompt_options, check.adapter.tokenizer
    if options and options.chat_template:
        return True
    if check.prompt:
        return any(check.prompt.token_ids)
    return bool(saved and saved.templates) or (check.base is not None and check.base.chat_templates != ())
