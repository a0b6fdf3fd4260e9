"""Conversations with tools that the package does not try itself, and comparing a server's prompts with real rows."""

import json

from tests.support import sglang, vllm

WEATHER = {
    "name": "weather",
    "description": "查询天气",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Its name."},
            "unit": {"type": "string", "description": "Of the answer.", "enum": ["C", "F"]},
            "days": {"type": "integer", "description": "How many."},
        },
        "required": ["city"],
    },
}
CLOCK = {"name": "clock", "description": "The time.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": tool} for tool in (WEATHER, CLOCK)]


def say(role, content):
    return {"role": role, "content": content}


def calling(*calls):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    listed = [{"id": f"call0000{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def result(number, content):
    return {"role": "tool", "content": content, "tool_call_id": f"call0000{number}"}


CHATS = [
    {"messages": [say("user", "Ahoy!"), say("assistant", "(Arr.)"), say("user", "More?")]},
    {"messages": [say("system", "Be a pirate."), say("user", "Ahoy!")]},
    {"messages": [say("user", "Rain?"), calling(("clock", {})), result(0, "Noon")], "tools": TOOLS},
    {
        "messages": [
            *(say("system", "Be brief."), say("user", "Rain?")),
            calling(("weather", {"city": "北京", "days": 2}), ("clock", {})),
            *(result(0, "Dry"), result(1, "Noon")),
        ],
        "tools": TOOLS,
    },
]
LAST_ANSWER = "Yo-ho"


def served_prompt(engine, chat):
    messages = json.loads(json.dumps(chat["messages"]))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    request = {**chat, "messages": messages, "model": engine.base}
    if isinstance(engine, vllm.Engine):
        return json.loads(engine.server.request("/tokenize", **request))["tokens"]
    assert isinstance(engine, sglang.Engine)
    return engine.request("/tokenize", **request)["tokens"]


def assert_prompts_are_the_rows(engine, rows, tokenizer):
    """`rows` are the token ids that the framework has made of `CHATS`, each followed by `LAST_ANSWER`."""
    for chat, row in zip(CHATS, rows, strict=True):
        prompt = served_prompt(engine, chat)
        assert prompt == row[: len(prompt)]
        assert tokenizer.decode(row[len(prompt) :]).startswith(LAST_ANSWER)
