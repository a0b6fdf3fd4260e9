import copy
import json
import random

import pytest

from servable_lora import UsageError
from servable_lora.formats.chat_files import MAX_CHATS, read_chats
from tests.support.fuzzing import ROUNDS, with_odd_value

SYSTEM, FIRST, REPLY, SECOND, ANSWER = "Sei kurz.", "Grüße", "你好", "Two\nlines\u2028", "Ja."
MESSAGES = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": FIRST},
    {"role": "assistant", "content": REPLY},
    {"role": "user", "content": SECOND},
]
WHOLE = [*MESSAGES, {"role": "assistant", "content": ANSWER}]
SHAREGPT = [
    {"from": role, "value": text}
    for role, text in zip(["human", "gpt"] * 2, [FIRST, REPLY, SECOND, ANSWER], strict=True)
]
LAYOUTS = {
    "OpenAI": {"messages": WHOLE},
    "a bare list": WHOLE,
    "parts": {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in WHOLE]},
    "ShareGPT": {"conversations": SHAREGPT, "system": SYSTEM, "tools": ""},
    "Alpaca": {
        "system": SYSTEM,
        "history": [[FIRST, REPLY]],
        "instruction": "Two",
        "input": "lines\u2028",
        "output": ANSWER,
    },
    "spaces around a role": {"messages": [turn | {"role": f" {turn['role']} "} for turn in WHOLE]},
    "preferences": {"chosen": WHOLE, "rejected": MESSAGES},
    "preferences that repeat the prompt": {"prompt": MESSAGES[-1]["content"], "chosen": WHOLE},
    "TRL": {"prompt": MESSAGES, "completion": WHOLE[-1:]},
}
ROW = json.dumps(LAYOUTS["OpenAI"], ensure_ascii=False)
SAVED = {
    "JSONL": f"{ROW}\n{ROW}\n".encode(),
    "a list": f"[{ROW}, {ROW}]".encode(),
    "from Windows": f"{ROW}\r\n\r\n{ROW}".encode("utf-8-sig"),
    "from PowerShell": f"{ROW}\r\n{ROW}\r\n".encode("utf-16"),
    "from jq": 2 * (json.dumps(LAYOUTS["OpenAI"], indent=2) + "\n").encode(),
}


def read(tmp_path, content):
    (tmp_path / "chats.json").write_bytes(content)
    return read_chats(tmp_path / "chats.json")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_conversation(layout, tmp_path):
    (own,) = read(tmp_path, json.dumps([LAYOUTS[layout]]).encode())
    assert own.chat == {"messages": MESSAGES}
    assert own.answer == ANSWER
    assert read_chats([LAYOUTS[layout]]) == (own,)


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_rows(way, tmp_path):
    assert [own.chat for own in read(tmp_path, SAVED[way])] == [{"messages": MESSAGES}] * 2


def test_sharegpt_s_tools_become_openai_s():
    function = {"name": "add", "arguments": {"sum": "2+2"}}
    turns = [("human", "Add"), ("function_call", json.dumps(function)), ("observation", "4"), ("gpt", "Four")]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": '[{"name": "add"}]'}
    (own,) = read_chats([row])
    assert own.chat["tools"] == [{"type": "function", "function": {"name": "add"}}]
    assert [message["role"] for message in own.chat["messages"]] == ["user", "assistant", "tool"]
    assert own.chat["messages"][1]["tool_calls"][0]["function"] == function


def test_a_long_file_is_sampled_from_start_to_end():
    chats = read_chats([{"instruction": str(number)} for number in range(100 * MAX_CHATS)])
    assert [int(own.question) for own in chats] == list(range(0, 100 * MAX_CHATS, 100))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (ROW[:40], "line 3 is not valid JSON"),
        ('{"text": "Hi"}', "line 3 has no conversation. Its fields are: text."),
        ('{"messages": [{"role": "robot", "content": "Hi"}]}', "line 3 has the role 'robot'"),
        ('{"messages": [{"role": "user", "text": "Hi"}]}', "line 3 has a message without `content`"),
        ('{"messages": [{"role": "assistant", "content": "Hi"}]}', "line 3 has no message from the user"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "line 3 has an image"),
        ('{"instruction": null, "output": "Hi"}', "line 3 has an empty instruction"),
        ('{"messages": 5}', "line 3 is not a conversation"),
        ('{"instruction": "\\ud800"}', "line 3 is not a conversation"),
        (json.dumps({"instruction": "x" * 50_001}), "line 3 has more than 50,000 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named(bad, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, f"{ROW}\n\n{bad}\n{ROW}\n".encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no conversation"),
        (f"[{ROW}, 7]".encode(), "row 2 is not a conversation"),
        ('{"instruction": "你好"}'.encode("gbk"), "is not UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_bad_file_is_explained(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_row_gives_a_conversation_or_a_usage_error(layout, tmp_path):
    draw = random.Random(layout)
    refused = 0
    for _ in range(4 * ROUNDS):
        row = with_odd_value(draw, copy.deepcopy(LAYOUTS[layout]))
        try:
            (own,) = read(tmp_path, json.dumps([row]).encode())
        except UsageError:
            refused += 1
        else:
            assert all(isinstance(message["role"], str) for message in own.chat["messages"])
    assert refused
