"""What the requests and replies of all engines have in common."""

import contextlib
import json
import math
import uuid
from collections.abc import Iterator
from typing import Any

from servable_lora.engines.protocol import TEMPORARY_PREFIX, Server
from servable_lora.errors import HttpError, NotRunError
from servable_lora.formats.chat_templates import Chat


@contextlib.contextmanager
def loaded_for_a_test(server: Server, path: str, *, fused_experts: bool) -> Iterator[str]:
    """The name must be new, because a prefix cache may go by name."""
    name = f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"
    try:
        server.load(name, path, fused_experts=fused_experts)
        yield name
    finally:
        try:
            server.unload(name)
        except (HttpError, NotRunError):
            server.left_loaded = True


def chat_request(model: str, chat: Chat) -> dict[str, Any]:
    request: dict[str, Any] = {"model": model, "messages": list(map(_as_request, chat["messages"]))}
    return request | ({"tools": chat["tools"]} if chat.get("tools") else {})


def _as_request(message: dict[str, Any]) -> dict[str, Any]:
    """Templates get the arguments of a tool call as an object, and OpenAI's protocol sends them as text."""
    calls = [
        {"id": "call00000", **call, "function": {**call["function"], "arguments": json.dumps(arguments)}}
        if isinstance(arguments := call["function"].get("arguments"), dict)
        else call
        for call in message.get("tool_calls") or ()
    ]
    return message | ({"tool_calls": calls} if calls else {})


def as_number(value: float | None) -> float:
    return math.nan if value is None else float(value)


@contextlib.contextmanager
def answering_as(engine: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError, OverflowError):
        raise NotRunError(
            f"The server does not answer as {engine} does.", f"Pass the URL of {engine} itself."
        ) from None
