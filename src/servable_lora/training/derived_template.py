"""Write a Jinja template for a framework that builds its prompts in Python code.

The framework renders sample conversations in which each value is a word that occurs nowhere else. What stands between
those words is the template's text, and each word becomes the expression that gives its value. The result is only a
guess. It is used if it gives the framework's token ids for other conversations.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jinja2

from servable_lora.formats.chat_templates import Chat, as_literal
from servable_lora.text import common_end

TextOf = Callable[[Chat], str]
"""Returns a conversation's prompt, or its whole text if it ends with an answer. It may raise any exception."""

_SYSTEM = "Qzsys"
_QUESTION = "Qzask"
_ANSWER = "Qzsay"
_RESULT = "Qzres"
_REMARK = "Qzrem"
_THOUGHT = "Qzthk"
_CONTENTS = re.compile(f"{_QUESTION}|{_ANSWER}|{_RESULT}")
_VALUES = {_SYSTEM: "{{ system }}", _REMARK: "{{ message.content }}"}


def _sample_tool(letter: str) -> dict[str, Any]:
    properties = {
        f"qzk{letter}{number}": {"type": kind, "description": f"Qzabout{letter}{number}"}
        for number, kind in enumerate(["string", "string", "array"])
    }
    parameters = {"type": "object", "properties": properties, "required": [f"qzk{letter}0"]}
    return {"name": f"qztool{letter}", "description": f'Qzdoes{letter} "é"', "parameters": parameters}


def _sample_call(letter: str) -> dict[str, Any]:
    arguments = {f"qzk{letter}0": f"Qzv{letter}0", f"qzk{letter}1": f"Qzv{letter}1", f"qzk{letter}2": ["é", True]}
    return {"name": f"qztool{letter}", "arguments": arguments}


_TOOLS = [_sample_tool("a"), _sample_tool("b")]
_CALLS = [_sample_call("a"), _sample_call("b")]

# The ways in which frameworks write an `item`, which is a tool or a call, or a part of one.
_JSON_OPTIONS = ("", "(indent=2)", "(indent=4)", "(ensure_ascii=true)", "(separators=(',', ':'))")
_PARAMETER_LIST = (
    "{% for key, about in item.parameters.get('properties', {}).items() %}"
    "{{ '  - ' ~ key ~ ' (' ~ about.get('type', '') }}"
    "{{ ', required' if key in item.parameters.get('required', []) }}"
    "{{ '): ' ~ about.get('description', '') }}"
    "{{ ', should be one of [' ~ about['enum'] | join(', ') ~ ']' if about.get('enum') }}"
    "{{ ', where each item should be ' ~ about['items'].get('type', '') if about.get('items') }}"
    "{{ '\\n' }}{% endfor %}"
)
_KEYWORD_ARGUMENTS = (
    "{% for key, value in item.arguments.items() %}{{ key ~ '=' ~ value | tojson }}{{ ', ' if not loop.last }}"
    "{% endfor %}"
)


def _whole_forms(*values: str) -> list[str]:
    """Return the Jinja expressions that write each value as a whole: as JSON in each style, or as a Python string."""
    filters = [f"tojson{options}" for options in _JSON_OPTIONS]
    filters.append("string")
    return [f"{{{{ {value} | {name} }}}}" for value, name in itertools.product(values, filters)]


_TOOL_FORMS = [
    *_whole_forms("{'type': 'function', 'function': item}", "item", "item.parameters"),
    "{{ item.name }}",
    "{{ item.description }}",
    _PARAMETER_LIST,
]
_CALL_FORMS = [*_whole_forms("item.arguments"), "{{ item.name }}", _KEYWORD_ARGUMENTS]

# Servers add fields to a tool and reorder them, so it is put together again.
_PREAMBLE = """\
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}
{%- set offered = namespace(functions=[]) %}
{%- for tool in tools or [] %}
{%- set fields = [('name', tool.function.name), ('description', tool.function.get('description')), \
('parameters', tool.function.get('parameters'))] %}
{%- set offered.functions = offered.functions + [dict(fields | rejectattr(1, 'none'))] %}
{%- endfor %}
"""


def derive_template(text_of: TextOf) -> str | None:
    """Return the derived template, or None if not even a plain conversation shows where its messages go."""
    start = _choice(_starts(text_of))
    turns = _choice(_turns(text_of))
    end = _choice(_ends(text_of))
    if not (start and turns and end):
        return None
    return (
        f"{_PREAMBLE}{start}{{%- for message in turns %}}\n"
        "{%- set previous = 'calls' if not loop.first and loop.previtem.tool_calls "
        "else loop.previtem.role if not loop.first else none %}\n"
        f"{turns}{{%- endfor %}}\n{end}"
    )


class _Case(NamedTuple):
    condition: str
    body: str


class _Occurrence(NamedTuple):
    """A place where a text writes a sample item, or a part of one."""

    item_index: int
    form: str
    text_after: str


def _choice(cases: Iterator[_Case]) -> str:
    """Join the cases into one Jinja `if` statement, or return an empty string if there are none.

    The statement refuses a conversation of a kind that the framework has no form for.
    """
    lines: list[str] = []
    for case in cases:
        keyword = "elif" if lines else "if"
        lines.append(f"{{%- {keyword} {case.condition} %}}{case.body}\n")
    if not lines:
        return ""

    refusal = "{%- else %}{{ raise_exception('Training had no form for such a conversation.') }}\n{%- endif %}\n"
    return "".join(lines) + refusal


def _starts(text_of: TextOf) -> Iterator[_Case]:
    """Yield the cases for the text before the first question."""
    for has_tools, has_system in itertools.product([False, True], repeat=2):
        with contextlib.suppress(Exception):
            messages = [_message("user")]
            if has_system:
                messages.insert(0, _message("system", _SYSTEM))
            start = _frames(text_of, messages, has_tools=has_tools)[0]
            body = _with_loops(start, _TOOLS, _TOOL_FORMS, "offered.functions")
            yield _Case(f"{_is('system', has_system)} and {_is('tools', has_tools)}", body)


def _turns(text_of: TextOf) -> Iterator[_Case]:
    """Yield the cases for one message, including the text between it and the previous message."""
    content = "{{ message.content }}"
    question = _message("user")
    answer = _message("assistant")
    result = _message("tool")
    histories = {"user": [question], "tool": [question, _calling(1), result]}
    yield _Case("loop.first or (previous == 'calls' and message.role == 'tool')", content)

    with contextlib.suppress(Exception):
        to_question = _frames(text_of, [question, answer, question])[-2]
        yield _Case("previous == 'assistant' and message.role == 'user'", _text(to_question) + content)
    with contextlib.suppress(Exception):
        to_result = _frames(text_of, [question, _calling(2), result, result], has_tools=True)[-2]
        yield _Case("previous == 'tool' and message.role == 'tool'", _text(to_result) + content)

    for previous, earlier in histories.items():
        for call_count, has_remark in itertools.product([1, 2], [False, True]):
            with contextlib.suppress(Exception):
                results = [result] * call_count
                messages = [*earlier, _calling(call_count, has_remark=has_remark), *results]
                calls = _frames(text_of, messages, has_tools=True)[-1 - call_count]
                forms = [*_CALL_FORMS, *_tagged_arguments(calls)]
                body = _with_loops(calls, _CALLS[:call_count], forms, "message.tool_calls | map(attribute='function')")

                comparison = "> 1" if call_count > 1 else "== 1"
                how_many = f"message.tool_calls and message.tool_calls | length {comparison}"
                yield _Case(f"previous == '{previous}' and {how_many} and {_is('message.content', has_remark)}", body)

        with contextlib.suppress(Exception):
            to_answer = _frames(text_of, [*earlier, answer, question], has_tools=previous == "tool")[-3]
            condition = f"previous == '{previous}' and message.role == 'assistant' and not message.tool_calls"
            yield _Case(condition, _text(to_answer) + _answer(text_of))


def _ends(text_of: TextOf) -> Iterator[_Case]:
    """Yield the cases for the text after the last message."""
    question = _message("user")
    samples = [[question], [question, _calling(1), _message("tool")], [question, _message("assistant")]]
    for messages in samples:
        with contextlib.suppress(Exception):
            role = messages[-1]["role"]
            end = _frames(text_of, messages, has_tools=role == "tool")[-1]
            yield _Case(f"turns[-1].role == '{role}'", _text(end))


def _answer(text_of: TextOf) -> str:
    """Return the Jinja for an answer's content. Some frameworks leave the reasoning out of earlier answers."""
    reasoned = _message("assistant", f"<think>\n{_THOUGHT}\n</think>\n\n{_ANSWER}")
    if _THOUGHT in text_of({"messages": [_message("user"), reasoned, _message("user")]}):
        return "{{ message.content }}"
    return "{{ message.content if loop.last else message.content.split('</think>')[-1].lstrip('\\n') }}"


def _message(role: str, content: str | None = None) -> dict[str, Any]:
    if not content:
        content = {"user": _QUESTION, "assistant": _ANSWER, "tool": _RESULT}[role]
    return {"role": role, "content": content}


def _calling(call_count: int, *, has_remark: bool = False) -> dict[str, Any]:
    """Return an assistant's message that makes `call_count` tool calls."""
    calls = [{"type": "function", "function": call} for call in _CALLS[:call_count]]
    content = _REMARK if has_remark else ""
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _is(name: str, wanted: bool) -> str:
    return name if wanted else f"not {name}"


def _frames(text_of: TextOf, messages: list[dict[str, Any]], *, has_tools: bool = False) -> list[str]:
    """Render the messages, and return the texts before, between and after the questions, answers and results."""
    tools = None
    if has_tools:
        tools = [{"type": "function", "function": tool} for tool in _TOOLS]

    frames = _CONTENTS.split(text_of({"messages": messages, "tools": tools}))
    contents = [message for message in messages if _CONTENTS.fullmatch(message["content"])]
    if len(frames) != len(contents) + 1:
        raise ValueError("a message is missing or repeated")
    return frames


def _text(text: str) -> str:
    """Return the Jinja for a text in which only the system prompt and the remark before a call may vary."""
    any_value = "|".join(_VALUES)
    parts = [part for part in re.split(f"({any_value})", text) if part]
    if any("qz" in part.lower() for part in parts if part not in _VALUES):
        raise ValueError("a value is written in an unknown way")
    return "".join(_VALUES.get(part) or f"{{{{ {as_literal(part)} }}}}" for part in parts)


def _with_loops(text: str, items: Sequence[dict[str, Any]], forms: Sequence[str], source: str) -> str:
    """Return the Jinja for a text that lists the one or two sample `items`, perhaps twice.

    `source` is the Jinja expression that gives the real items.
    """
    # If several forms write the same text, the first of them is used.
    origins = {}
    for form in reversed(forms):
        for index, item in enumerate(items):
            origins[_written(form, item)] = (index, form)

    longest_first = sorted(origins, key=len, reverse=True)
    any_value = "|".join(map(re.escape, longest_first))
    pieces = re.split(f"({any_value})", text)

    occurrences = []
    for value, text_after in zip(pieces[1::2], pieces[2::2], strict=True):
        index, form = origins[value]
        occurrences.append(_Occurrence(index, form, text_after))
    runs = [list(run) for _, run in itertools.groupby(occurrences, key=lambda occurrence: occurrence.item_index)]

    jinja = _text(pieces[0])
    for start in range(0, len(runs), len(items)):
        first_run = runs[start]
        last_run = runs[start + len(items) - 1]
        *inner, final = first_run

        body = "".join(occurrence.form + _text(occurrence.text_after) for occurrence in inner)
        body += final.form
        if len(items) > 1:
            separator = _text(final.text_after)
            body += f"{{% if not loop.last %}}{separator}{{% endif %}}"
        after_loop = _text(last_run[-1].text_after)
        jinja += f"{{% for item in {source} %}}{body}{{% endfor %}}{after_loop}"
    return jinja


def _tagged_arguments(text: str) -> list[str]:
    """Return the forms of a call's arguments, if each stands between tags, as in `<parameter=KEY>VALUE</parameter>`."""
    match = re.search(r"qzka0(.*?)Qzva0(.*?)qzka1", text, re.DOTALL)
    if match is None:
        return []

    middle, between = match.groups()
    # Where the closing tag ends makes no difference, as long as the opening one is the rest.
    opening = common_end(text[: match.start()], between)
    closing = between.removesuffix(opening)
    return [
        f"{{% for key, value in item.arguments.items() %}}"
        f"{_text(opening)}{{{{ key }}}}{_text(middle)}{{{{ {value} }}}}{_text(closing)}{{% endfor %}}"
        for value in ("value if value is string else value | tojson", "value")
    ]


def _written(form: str, item: dict[str, Any]) -> str:
    """Return the text that a Jinja form writes for a sample item."""
    environment = jinja2.Environment()
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    return environment.from_string(form).render(item=item)
