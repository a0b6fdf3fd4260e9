"""Searching the training data for kinds of conversation."""

import pytest
from datasets import Dataset

from servable_lora.formats.chat_templates import ANSWER, QUESTION
from servable_lora.training import data_turns

SYSTEM = "a system turn"


def text_of(chat):
    return "".join(f"<{message['role']}>{message['content']}" for message in chat["messages"]) + "<assistant>"


def search(rows):
    return data_turns.find_kinds(Dataset.from_list(rows), [SYSTEM], text_of, str)


def chats(count, with_system):
    system = [{"role": "system", "content": "Be brief."}]
    return [{"messages": [*(system if n in with_system else []), QUESTION, ANSWER]} for n in range(count)]


@pytest.mark.parametrize(("with_system", "found"), [(range(1, 1500, 2), True), ([777], True), ([], False)])
def test_no_row_is_missed(with_system, found):
    assert search(chats(1500, with_system))[SYSTEM] is found


def test_what_was_not_read_is_not_called_absent(monkeypatch):
    monkeypatch.setattr(data_turns, "MOST_CHARACTERS", 10_000)
    assert search(chats(1500, []))[SYSTEM] is None


def test_text_counts_as_a_conversation_if_it_has_the_template_s_form():
    assert search([{"text": "Ahoy!"}] * 1500)["one question"] is False
    assert search([{"prompt": text_of({"messages": [QUESTION]})}])["one question"] is True
