"""What the requests and replies of all engines have in common."""

import contextlib
import json
import math
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from servable_lora.engines.server_client import TEMPORARY_PREFIX, Client
from servable_lora.errors import HttpError, NotRunError, OtherServerError
from servable_lora.formats.chat_templates import Chat


@contextlib.contextmanager
def loaded_for_a_test(server: Client, path: str, *, fused_experts: bool) -> Iterator[str]:
    """Load the adapter under a temporary name, yield that name, and unload the adapter afterwards.

    The name must be new, because a prefix cache may identify an adapter by its name.
    """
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
    messages = [_as_request(message) for message in chat["messages"]]
    request: dict[str, Any] = {"model": model, "messages": messages}
    if chat.get("tools"):
        request["tools"] = chat["tools"]
    return request


def _as_request(message: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the message in the form of OpenAI's protocol."""
    calls = [_with_text_arguments(call) for call in message.get("tool_calls") or ()]
    request = dict(message)
    if calls:
        request["tool_calls"] = calls
    return request


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Return the tool call with its arguments as text, as the protocol sends them. Templates get them as an object."""
    arguments = call["function"].get("arguments")
    if not isinstance(arguments, dict):
        return call
    function = {**call["function"], "arguments": json.dumps(arguments)}
    return {"id": "call00000", **call, "function": function}


def greedy_answer(request: Callable[..., Any], model: str, chat: Chat, max_tokens: int) -> str:
    reply = request("/v1/chat/completions", **chat_request(model, chat), max_tokens=max_tokens, temperature=0)
    message = reply["choices"][0]["message"]
    return str(message.get("content") or message.get("reasoning") or message.get("reasoning_content") or "")


@contextlib.contextmanager
def if_shown() -> Iterator[None]:
    """Leave the block if the server lacks a route, or does not take the request. Any other failure is raised."""
    try:
        yield
    except HttpError as error:
        if error.status not in (400, 404, 405, 422, 501):
            raise


def as_number(value: float | None) -> float:
    return math.nan if value is None else float(value)


@contextlib.contextmanager
def answering_as(engine: str) -> Iterator[None]:
    """Turn an error from reading a reply of the wrong form into a `NotRunError`."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError, OverflowError):
        raise OtherServerError(
            f"The server does not answer as {engine} does.", f"Pass the URL of {engine} itself."
        ) from None
