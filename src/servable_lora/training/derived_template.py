"""Writing a Jinja template for a framework that builds its prompts in Python code.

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
from servable_lora.text import common_start

TextOf = Callable[[Chat], str]
"""Gives a conversation's prompt, or with an answer at its end the whole text. It may raise anything."""

_SYSTEM, _QUESTION, _ANSWER, _RESULT, _REMARK, _THOUGHT = "Qzsys", "Qzask", "Qzsay", "Qzres", "Qzrem", "Qzthk"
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


_TOOLS, _CALLS = [_sample_tool("a"), _sample_tool("b")], [_sample_call("a"), _sample_call("b")]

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
    filters = [*(f"tojson{options}" for options in _JSON_OPTIONS), "string"]
    return [f"{{{{ {value} | {name} }}}}" for value in values for name in filters]


_TOOL_FORMS = [
    *_whole_forms("{'type': 'function', 'function': item}", "item", "item.parameters"),
    *("{{ item.name }}", "{{ item.description }}", _PARAMETER_LIST),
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
    """None if not even a plain conversation shows where its messages go."""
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


def _choice(cases: Iterator[_Case]) -> str:
    """A conversation of a kind that the framework has no form for is refused."""
    lines = [f"{{%- {'elif' if n else 'if'} {case.condition} %}}{case.body}\n" for n, case in enumerate(cases)]
    refusal = "{%- else %}{{ raise_exception('Training had no form for such a conversation.') }}\n{%- endif %}\n"
    return "".join([*lines, refusal]) if lines else ""


def _starts(text_of: TextOf) -> Iterator[_Case]:
    """What stands before the first question."""
    for has_tools, has_system in itertools.product([False, True], repeat=2):
        with contextlib.suppress(Exception):
            messages = [_message("system", _SYSTEM), _message("user")] if has_system else [_message("user")]
            start = _frames(text_of, messages, has_tools=has_tools)[0]
            body = _with_loops(start, _TOOLS, _TOOL_FORMS, "offered.functions")
            yield _Case(f"{_is('system', has_system)} and {_is('tools', has_tools)}", body)


def _turns(text_of: TextOf) -> Iterator[_Case]:
    """Each message, with what stands between it and the one before."""
    content = "{{ message.content }}"
    question, answer, result = _message("user"), _message("assistant"), _message("tool")
    before = {"user": [question], "tool": [question, _calling(1), result]}
    yield _Case("loop.first or (previous == 'calls' and message.role == 'tool')", content)

    with contextlib.suppress(Exception):
        to_question = _frames(text_of, [question, answer, question])[-2]
        yield _Case("previous == 'assistant' and message.role == 'user'", _text(to_question) + content)
    with contextlib.suppress(Exception):
        to_result = _frames(text_of, [question, _calling(2), result, result], has_tools=True)[-2]
        yield _Case("previous == 'tool' and message.role == 'tool'", _text(to_result) + content)

    for previous, earlier in before.items():
        for number, has_remark in itertools.product([1, 2], [False, True]):
            with contextlib.suppress(Exception):
                messages = [*earlier, _calling(number, has_remark=has_remark), *[result] * number]
                calls = _frames(text_of, messages, has_tools=True)[-1 - number]
                forms = [*_CALL_FORMS, *_tagged_arguments(calls)]
                body = _with_loops(calls, _CALLS[:number], forms, "message.tool_calls | map(attribute='function')")
                how_many = f"message.tool_calls and message.tool_calls | length {'> 1' if number > 1 else '== 1'}"
                yield _Case(f"previous == '{previous}' and {how_many} and {_is('message.content', has_remark)}", body)
        with contextlib.suppress(Exception):
            to_answer = _frames(text_of, [*earlier, answer, question], has_tools=previous == "tool")[-3]
            condition = f"previous == '{previous}' and message.role == 'assistant' and not message.tool_calls"
            yield _Case(condition, _text(to_answer) + _answer(text_of))


def _ends(text_of: TextOf) -> Iterator[_Case]:
    """What follows the last message."""
    question = _message("user")
    samples = [[question], [question, _calling(1), _message("tool")], [question, _message("assistant")]]
    for messages in samples:
        with contextlib.suppress(Exception):
            role = messages[-1]["role"]
            yield _Case(f"turns[-1].role == '{role}'", _text(_frames(text_of, messages, has_tools=role == "tool")[-1]))


def _answer(text_of: TextOf) -> str:
    """Some frameworks leave the reasoning out of earlier answers."""
    reasoned = _message("assistant", f"<think>\n{_THOUGHT}\n</think>\n\n{_ANSWER}")
    if _THOUGHT in text_of({"messages": [_message("user"), reasoned, _message("user")]}):
        return "{{ message.content }}"
    return "{{ message.content if loop.last else message.content.split('</think>')[-1].lstrip('\\n') }}"


def _message(role: str, content: str | None = None) -> dict[str, Any]:
    return {"role": role, "content": content or {"user": _QUESTION, "assistant": _ANSWER, "tool": _RESULT}[role]}


def _calling(number: int, *, has_remark: bool = False) -> dict[str, Any]:
    calls = [{"type": "function", "function": call} for call in _CALLS[:number]]
    return {"role": "assistant", "content": _REMARK if has_remark else "", "tool_calls": calls}


def _is(name: str, wanted: bool) -> str:
    return name if wanted else f"not {name}"


def _frames(text_of: TextOf, messages: list[dict[str, Any]], *, has_tools: bool = False) -> list[str]:
    """The text around the questions, answers and results."""
    tools = [{"type": "function", "function": tool} for tool in _TOOLS] if has_tools else None
    frames = _CONTENTS.split(text_of({"messages": messages, "tools": tools}))
    if len(frames) != 1 + sum(bool(_CONTENTS.fullmatch(message["content"])) for message in messages):
        raise ValueError("a message is missing or repeated")
    return frames


def _text(text: str) -> str:
    """Jinja for a text in which only the system prompt and the remark before a call may vary."""
    parts = [part for part in re.split(f"({'|'.join(_VALUES)})", text) if part]
    if any("qz" in part.lower() for part in parts if part not in _VALUES):
        raise ValueError("a value is written in an unknown way")
    return "".join(_VALUES.get(part) or f"{{{{ {as_literal(part)} }}}}" for part in parts)


def _with_loops(text: str, items: Sequence[dict[str, Any]], forms: Sequence[str], source: str) -> str:
    """Jinja for a text that lists the one or two sample `items`, perhaps twice. `source` gives the real ones."""
    known = {_written(form, item): (number, form) for form in reversed(forms) for number, item in enumerate(items)}
    longest_first = sorted(known, key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, longest_first))})", text)
    found = [(*known[value], after) for value, after in zip(pieces[1::2], pieces[2::2], strict=True)]
    runs = [list(run) for _, run in itertools.groupby(found, key=lambda each: each[0])]

    jinja = _text(pieces[0])
    for start in range(0, len(runs), len(items)):
        first, last = runs[start], runs[start + len(items) - 1]
        *inner, (_, last_form, separator) = first
        body = "".join(form + _text(after) for _, form, after in inner) + last_form
        if len(items) > 1:
            body += f"{{% if not loop.last %}}{_text(separator)}{{% endif %}}"
        jinja += f"{{% for item in {source} %}}{body}{{% endfor %}}{_text(last[-1][2])}"
    return jinja


def _tagged_arguments(text: str) -> list[str]:
    """The forms of a call's arguments, if each stands between tags, as in `<parameter=KEY>VALUE</parameter>`."""
    found = re.search(r"qzka0(.*?)Qzva0(.*?)qzka1", text, re.DOTALL)
    if found is None:
        return []
    middle, between = found.groups()
    # Where the closing tag ends makes no difference, as long as the opening one is the rest.
    opening = common_start(text[: found.start()][::-1], between[::-1])[::-1]
    closing = between.removesuffix(opening)
    return [
        f"{{% for key, value in item.arguments.items() %}}"
        f"{_text(opening)}{{{{ key }}}}{_text(middle)}{{{{ {value} }}}}{_text(closing)}{{% endfor %}}"
        for value in ("value if value is string else value | tojson", "value")
    ]


def _written(form: str, item: dict[str, Any]) -> str:
    environment = jinja2.Environment()
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    return environment.from_string(form).render(item=item)
