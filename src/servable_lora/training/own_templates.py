"""Encode a conversation for frameworks that do so with their own code, and not with the tokenizer's chat template."""

import copy
import json
import sys
from typing import Any, Literal, Protocol

from servable_lora.formats.chat_templates import ANSWER, Chat

_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"


class OwnTemplate(Protocol):
    source: Literal["llamafactory", "ms-swift"]
    name: str | None
    """The template's name, as the framework's config gives it."""

    def encode(self, chat: Chat) -> list[int]:
        """Return the ids before the next answer in training, or the whole row's ids if the chat ends with an answer.

        It may raise any exception if the framework has no form for the chat.
        """


def _has_answer(chat: Chat) -> bool:
    return bool(chat["messages"][-1]["role"] == "assistant")


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tools_as_json(chat: Chat) -> str | None:
    if not chat.get("tools"):
        return None
    return _as_json(chat["tools"])


class LlamaFactoryTemplate:
    source: Literal["llamafactory", "ms-swift"] = "llamafactory"

    def __init__(self, template: Any, tokenizer: Any) -> None:
        self._template = template
        self._tokenizer = tokenizer
        registered = getattr(sys.modules[type(template).__module__], "TEMPLATES", {})
        self.name = next((name for name, candidate in registered.items() if candidate is template), None)

    def encode(self, chat: Chat) -> list[int]:
        turns = chat["messages"]
        if not _has_answer(chat):
            turns = [*turns, ANSWER]
        messages, system = _for_llamafactory(turns)
        prompt, answer = self._template.encode_oneturn(self._tokenizer, messages, system, _tools_as_json(chat))
        if not _has_answer(chat):
            return list(prompt)

        ids = [*prompt, *answer]
        if self._template.efficient_eos:
            ids.append(self._tokenizer.eos_token_id)  # as LLaMA-Factory's processors do
        return ids


def _for_llamafactory(turns: list[dict[str, Any]]) -> tuple[list[dict[str, str]], str | None]:
    """Return the messages and the system text, as LLaMA-Factory converts them from OpenAI's format.

    This follows its data/converter.py.
    """
    messages: list[dict[str, str]] = []
    system = None
    for turn in turns:
        if turn["role"] == "system":
            system = turn["content"]
        elif turn.get("tool_calls"):
            calls = [call["function"] for call in turn["tool_calls"]]
            messages.append({"role": "function", "content": _as_json(calls)})
        elif turn["role"] == "tool" and messages[-1]["role"] == "observation":
            messages[-1]["content"] += _BETWEEN_RESULTS + turn["content"]
        else:
            messages.append({"role": turn["role"].replace("tool", "observation"), "content": turn["content"]})
    return messages, system


class LlamaFactoryV1Template:
    source: Literal["llamafactory", "ms-swift"] = "llamafactory"

    def __init__(self, renderer: Any) -> None:
        self._renderer = renderer
        name = getattr(renderer, "template", None)
        self.name = name if isinstance(name, str) else None

    def encode(self, chat: Chat) -> list[int]:
        turns = []
        for message in chat["messages"]:
            tool_calls = message.get("tool_calls", ())
            parts = [{"type": "tool_call", "value": _as_json(call["function"])} for call in tool_calls]
            if message["content"] or not parts:
                parts.insert(0, {"type": "text", "value": message["content"]})
            turns.append({"role": message["role"], "content": parts})

        tools = _tools_as_json(chat)
        wants_answer = not _has_answer(chat)
        return list(self._renderer.render_messages(turns, tools, wants_answer)["input_ids"])


class SwiftTemplate:
    source: Literal["llamafactory", "ms-swift"] = "ms-swift"

    def __init__(self, template: Any) -> None:
        self._template = copy.copy(template)
        vars(self._template).update(mode="train", task_type="causal_lm", max_length=None)
        self.name: str | None = getattr(template.template_meta, "template_type", None)

    def encode(self, chat: Chat) -> list[int]:
        """Encode the chat. If it has no answer, the prompt ends where the rows for two different answers differ.

        ms-swift's labels do not show where the answer starts, since a loss scale can mask a part of the answer.
        """
        if _has_answer(chat):
            return self._row(chat)

        ids = self._row_with_answer(chat, ANSWER["content"])
        other_ids = self._row_with_answer(chat, "0")
        pairs = zip(ids, other_ids, strict=False)
        answer_start = next(index for index, (token, other_token) in enumerate(pairs) if token != other_token)
        return ids[:answer_start]

    def _row_with_answer(self, chat: Chat, answer: str) -> list[int]:
        messages = [*chat["messages"], {"role": "assistant", "content": answer}]
        return self._row({**chat, "messages": messages})

    def _row(self, chat: Chat) -> list[int]:
        messages = []
        for message in chat["messages"]:
            tool_calls = message.get("tool_calls", ())
            calls = [{"role": "tool_call", "content": _as_json(call["function"])} for call in tool_calls]
            if message["content"] or not calls:
                messages.append({"role": message["role"], "content": message["content"]})
            messages += calls
        row = {"messages": messages, "tools": copy.deepcopy(chat.get("tools"))}
        return list(self._template.encode(row)["input_ids"])
