"""The conversations on which chat templates are compared, and rendering a template without transformers."""

import functools
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from servable_lora.errors import UncheckedError, UsageError

Chat = dict[str, Any]
"""`messages`, and perhaps `tools`, as transformers' `apply_chat_template` takes them."""

RENDER_SECONDS = 10
_ANY_DAY = "2025-01-02"
MAX_CHAT_CHARACTERS = 50_000
QUESTION = {"role": "user", "content": "What is two plus two?"}
ANSWER = {"role": "assistant", "content": "Four."}
_NEXT = {"role": "user", "content": "And three plus three?"}
_TOOL = {
    "name": "add",
    "description": "Add two numbers.",
    "parameters": {
        "type": "object",
        "properties": {"sum": {"type": "string", "description": "The sum to work out."}},
        "required": ["sum"],
    },
}
_CALL = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": {"sum": "2+2"}}}

_SEARCH = {
    "name": "search",
    "description": 'Look up a "word", such as café.',
    "parameters": {
        "type": "object",
        "properties": {
            "words": {"type": "array", "description": "What to look up.", "items": {"type": "string"}},
            "source": {"type": "string", "description": "Where to look.", "enum": ["books", "news"]},
            "exact": {"type": "boolean", "description": "Whether case matters."},
        },
        "required": ["words"],
    },
}
_SEARCH_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "search", "arguments": {"words": ["café", "two"], "exact": True}},
}
_SYSTEM = {"role": "system", "content": "Answer briefly."}
CONVERSATIONS: dict[str, Chat] = {  # manifests hold their token ids in this order, so a new one goes last
    "one question": {"messages": [QUESTION]},
    "two turns": {"messages": [QUESTION, ANSWER, _NEXT]},
    "a system turn": {"messages": [_SYSTEM, QUESTION]},
    "tools": {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "content": "4", "tool_call_id": _CALL["id"]},
        ],
        "tools": [{"type": "function", "function": _TOOL}],
    },
    "a reasoning turn": {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": "<think>\nCount up.\n</think>\n\nFour."},
            _NEXT,
            {"role": "assistant", "content": "Six.", "reasoning_content": "Count on.", "reasoning": "Count on."},
            QUESTION,
        ]
    },
    "several tools": {
        "messages": [
            _SYSTEM,
            QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [_SEARCH_CALL]},
            {"role": "tool", "content": "Nothing", "tool_call_id": _SEARCH_CALL["id"]},
            ANSWER,
            _NEXT,
        ],
        "tools": [{"type": "function", "function": _TOOL}, {"type": "function", "function": _SEARCH}],
    },
}
PLAIN = ("one question", "two turns")
"""The conversations that every chat model gets."""
WITH_TOOLS = ("tools", "several tools")


def with_own(chats: Sequence[Chat]) -> dict[str, Chat]:
    """Return the built-in conversations and then the user's own, by name."""
    return CONVERSATIONS | {f"chats[{number}]": chat for number, chat in enumerate(chats)}


def as_chats(given: object) -> tuple[Chat, ...]:
    """Return the user's conversations, each as a request would send it: without the answers at its end."""
    try:
        chats = []
        for item in json.loads(json.dumps(given or [])):
            chat = item if isinstance(item, dict) else {"messages": item}
            chats.append(chat)
            while _last_role(chat) == "assistant":
                chat["messages"].pop()
    except (TypeError, ValueError, LookupError, AttributeError):
        raise UsageError(
            'chats must be a list of conversations, such as [[{"role": "user", "content": "Hello"}]]. '
            'One with tools is {"messages": [...], "tools": [...]}.'
        ) from None

    if any(len(json.dumps(chat)) > MAX_CHAT_CHARACTERS for chat in chats):
        raise UsageError(f"A conversation in chats has more than {MAX_CHAT_CHARACTERS:,} characters. Shorten it.")
    return tuple(_request_fields(chat) for chat in chats)


def _last_role(chat: Chat) -> object:
    """Return the role of the last message. It raises an error if there is no message, or if any has no role."""
    roles = [message["role"] for message in chat["messages"]]
    return roles[-1]


def _request_fields(chat: Chat) -> Chat:
    return {key: chat[key] for key in ("messages", "tools") if chat.get(key)}


def as_literal(text: str) -> str:
    """Return `text` as a Jinja string literal, with invisible characters escaped."""
    literal = json.dumps(text, ensure_ascii=False)
    return re.sub(r"[\ufdd0-\ufdef]", lambda match: ascii(match[0])[1:-1], literal)


def without_final(template: str, token: str) -> str:
    """Return a template that renders the same text, but leaves out `token` at its very end."""
    return with_text_changed(template, f"whole_text.removesuffix({as_literal(token)})")


def with_text_changed(template: str, expression: str) -> str:
    """Return a template that renders a Jinja expression, in which `whole_text` is what `template` renders."""
    body = template.removesuffix("\n")  # as Jinja does at the end of a template
    return f"{{% set whole_text %}}\n{body}{{%+ endset %}}{{{{ {expression} }}}}"


def syntax_error(template: str) -> str | None:
    """Return why Jinja cannot compile the template, or None if it can."""
    request = json.dumps({"template": template, "variables": {}, "chats": [], "day": _ANY_DAY})
    return _render(request).error


def render(template: str, variables: Mapping[str, Any], chats: Sequence[Chat], day: str = _ANY_DAY) -> list[str | None]:
    """Return each prompt, or None where the template refuses the conversation. Some templates show the `day`.

    A template is a program from a file, so it runs in Jinja's sandbox, in a process with a time and memory limit.
    """
    request = json.dumps({"template": template, "variables": variables, "chats": chats, "day": day})
    return _render(request).texts


class _Rendered(NamedTuple):
    texts: list[str | None]
    error: str | None


@functools.lru_cache(maxsize=8)  # every checkpoint of a run asks the same
def _render(request: str) -> _Rendered:
    import subprocess  # few calls need it

    command = [sys.executable, str(Path(__file__).parent / "scripts/render_template.py")]
    try:
        done = subprocess.run(
            command, input=request, text=True, capture_output=True, timeout=RENDER_SECONDS, check=True
        )
        return _Rendered(**json.loads(done.stdout))
    except (subprocess.SubprocessError, OSError, ValueError):
        raise UncheckedError(f"a chat template could not be rendered within {RENDER_SECONDS} s and 1 GB") from None
