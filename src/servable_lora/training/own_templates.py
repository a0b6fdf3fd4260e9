"""Frameworks that turn a conversation into tokens by their own code, and not by the tokenizer's chat template."""

import contextlib
import copy
import json
import re
from collections.abc import Iterator
from typing import Any, Literal, Protocol

from servable_lora.formats.chat_templates import ANSWER, QUESTION, Chat


class OwnTemplate(Protocol):
    source: Literal["llamafactory", "ms-swift"]

    def prompt(self, chat: Chat) -> list[int]:
        """What stands before the answer in training. It may raise anything if it has no form for the chat."""

    def answer(self) -> list[int]:
        """`ANSWER`, with what ends it."""

    def as_jinja(self) -> Iterator[str]:
        """Templates that may render alike. The caller tries them."""


class LlamaFactoryTemplate:
    source: Literal["llamafactory", "ms-swift"] = "llamafactory"

    def __init__(self, template: Any, tokenizer: Any) -> None:
        self._template, self._tokenizer = template, tokenizer

    def prompt(self, chat: Chat) -> list[int]:
        return list(self._template.encode_oneturn(self._tokenizer, *_for_llamafactory(chat))[0])

    def answer(self) -> list[int]:
        return list(self._template.encode_oneturn(self._tokenizer, [QUESTION, ANSWER])[1])

    def as_jinja(self) -> Iterator[str]:
        with contextlib.suppress(AttributeError, ValueError):  # private, and not every template has a Jinja form
            yield self._template._get_jinja_template(self._tokenizer)


def _for_llamafactory(chat: Chat) -> tuple[list[dict[str, str]], str | None, str | None]:
    """The messages, system text and tools, as its converter for OpenAI's format gives them (data/converter.py)."""
    messages, system = [], None
    turns: list[dict[str, Any]] = [*chat["messages"], ANSWER]
    for message in turns:
        if message["role"] == "system":
            system = message["content"]
        elif calls := message.get("tool_calls"):
            messages.append({"role": "function", "content": json.dumps([call["function"] for call in calls])})
        else:
            messages.append({"role": message["role"].replace("tool", "observation"), "content": message["content"]})
    return messages, system, json.dumps(chat["tools"]) if chat.get("tools") else None


class LlamaFactoryV1Template:
    source: Literal["llamafactory", "ms-swift"] = "llamafactory"

    def __init__(self, renderer: Any, tokenizer: Any) -> None:
        self._renderer, self._tokenizer = renderer, tokenizer

    def prompt(self, chat: Chat) -> list[int]:
        tools = json.dumps(chat["tools"]) if chat.get("tools") else None
        return self._render(chat["messages"], tools, is_generate=True)

    def answer(self) -> list[int]:
        return self._render([QUESTION, ANSWER], None, is_generate=False)

    def as_jinja(self) -> Iterator[str]:
        return _imitation(self, self._tokenizer)

    def _render(self, messages: list[dict[str, Any]], tools: str | None, *, is_generate: bool) -> list[int]:
        def parts(message: dict[str, Any]) -> list[dict[str, str]]:
            calls = [
                {"type": "tool_call", "value": json.dumps(each["function"])} for each in message.get("tool_calls", ())
            ]
            return calls or [{"type": "text", "value": message["content"]}]

        turns = [{"role": message["role"], "content": parts(message)} for message in messages]
        return list(self._renderer.render_messages(turns, tools, is_generate)["input_ids"])


class SwiftTemplate:
    source: Literal["llamafactory", "ms-swift"] = "ms-swift"

    def __init__(self, template: Any, tokenizer: Any) -> None:
        self._template, self._tokenizer = copy.copy(template), tokenizer
        vars(self._template).update(mode="train", task_type="causal_lm", max_length=None)

    def prompt(self, chat: Chat) -> list[int]:
        """Its labels do not show where the answer starts, since a loss scale can mask a part of that."""
        ids, other = (self._encode(chat, answer) for answer in (ANSWER["content"], "0"))
        return ids[: next(place for place, (a, b) in enumerate(zip(ids, other, strict=False)) if a != b)]

    def answer(self) -> list[int]:
        return self._encode({"messages": [QUESTION]}, ANSWER["content"])

    def as_jinja(self) -> Iterator[str]:
        return _imitation(self, self._tokenizer)

    def _encode(self, chat: Chat, answer: str) -> list[int]:
        messages = []
        for message in chat["messages"]:
            calls = [{"role": "tool_call", "content": json.dumps(c["function"])} for c in message.get("tool_calls", ())]
            messages += calls or [{"role": message["role"], "content": message["content"]}]
        row = {
            "messages": [*messages, {"role": "assistant", "content": answer}],
            "tools": copy.deepcopy(chat.get("tools")),
        }
        return list(self._template.encode(row)["input_ids"])


def _imitation(template: OwnTemplate, tokenizer: Any) -> Iterator[str]:
    """A template for plain conversations, from the text that is put around each message of two samples."""

    def around(*roles: str) -> list[str]:
        ids = template.prompt({"messages": [{"role": role, "content": "Qzq"} for role in roles]})
        return [json.dumps(text, ensure_ascii=False) for text in re.split("Qzq", tokenizer.decode(ids))]

    with contextlib.suppress(Exception):  # it may refuse a system message, or repeat one
        (start, to_answer, to_question, end), (before, after, _) = (
            around("user", "assistant", "user"),
            around("system", "user"),
        )
        yield (
            f"{{% if messages[0].role != 'system' %}}{{{{ {start} }}}}{{% endif %}}{{% for m in messages %}}"
            f"{{% if m.role == 'system' %}}{{{{ {before} ~ m.content ~ {after} }}}}"
            f"{{% elif m.role == 'assistant' %}}{{{{ m.content ~ {to_question} }}}}"
            f"{{% else %}}{{{{ m.content ~ ({end} if loop.last else {to_answer}) }}}}{{% endif %}}{{% endfor %}}"
        )
