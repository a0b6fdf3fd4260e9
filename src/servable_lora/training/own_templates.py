"""Frameworks that turn a conversation into tokens by their own code, and not by the tokenizer's chat template."""

import copy
import json
import sys
from typing import Any, Literal, Protocol

from servable_lora.formats.chat_templates import ANSWER, Chat

_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"


class OwnTemplate(Protocol):
    source: Literal["llamafactory", "ms-swift"]
    name: str | None
    """As the framework's config gives it."""

    def encode(self, chat: Chat) -> list[int]:
        """What stands before the next answer in training, or for a chat that ends with an answer, the whole row.

        It may raise anything if it has no form for the chat.
        """


def _has_answer(chat: Chat) -> bool:
    return bool(chat["messages"][-1]["role"] == "assistant")


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class LlamaFactoryTemplate:
    source: Literal["llamafactory", "ms-swift"] = "llamafactory"

    def __init__(self, template: Any, tokenizer: Any) -> None:
        self._template, self._tokenizer = template, tokenizer
        registered = getattr(sys.modules[type(template).__module__], "TEMPLATES", {})
        self.name = next((name for name, each in registered.items() if each is template), None)

    def encode(self, chat: Chat) -> list[int]:
        turns = chat["messages"] if _has_answer(chat) else [*chat["messages"], ANSWER]
        messages, system = _for_llamafactory(turns)
        tools = _as_json(chat["tools"]) if chat.get("tools") else None
        prompt, answer = self._template.encode_oneturn(self._tokenizer, messages, system, tools)
        if not _has_answer(chat):
            return list(prompt)
        ending = [self._tokenizer.eos_token_id] if self._template.efficient_eos else []  # as its processors add
        return [*prompt, *answer, *ending]


def _for_llamafactory(turns: list[dict[str, Any]]) -> tuple[list[dict[str, str]], str | None]:
    """The messages and the system text, as its converter for OpenAI's format gives them (data/converter.py)."""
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
            parts = [{"type": "tool_call", "value": _as_json(c["function"])} for c in message.get("tool_calls", ())]
            if message["content"] or not parts:
                parts.insert(0, {"type": "text", "value": message["content"]})
            turns.append({"role": message["role"], "content": parts})
        tools = _as_json(chat["tools"]) if chat.get("tools") else None
        return list(self._renderer.render_messages(turns, tools, not _has_answer(chat))["input_ids"])


class SwiftTemplate:
    source: Literal["llamafactory", "ms-swift"] = "ms-swift"

    def __init__(self, template: Any) -> None:
        self._template = copy.copy(template)
        vars(self._template).update(mode="train", task_type="causal_lm", max_length=None)
        self.name: str | None = getattr(template.template_meta, "template_type", None)

    def encode(self, chat: Chat) -> list[int]:
        """Its labels do not show where the answer starts, since a loss scale can mask a part of that."""
        if _has_answer(chat):
            return self._row(chat)
        ids, other = (
            self._row({**chat, "messages": [*chat["messages"], {"role": "assistant", "content": answer}]})
            for answer in (ANSWER["content"], "0")
        )
        return ids[: next(place for place, (a, b) in enumerate(zip(ids, other, strict=False)) if a != b)]

    def _row(self, chat: Chat) -> list[int]:
        messages = []
        for message in chat["messages"]:
            calls = [{"role": "tool_call", "content": _as_json(c["function"])} for c in message.get("tool_calls", ())]
            if message["content"] or not calls:
                messages.append({"role": message["role"], "content": message["content"]})
            messages += calls
        row = {"messages": messages, "tools": copy.deepcopy(chat.get("tools"))}
        return list(self._template.encode(row)["input_ids"])
