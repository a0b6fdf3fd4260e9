"""Render a chat template as transformers does (utils/chat_template_utils.py). The request is on standard input."""

import datetime
import json
import random
import sys
from typing import Any

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

MAX_PROMPT_BYTES = 1 << 20


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the answer for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compile(text: str, day: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals["strftime_now"] = datetime.datetime.fromisoformat(day).strftime
    return environment.from_string(text)


def _text(template: jinja2.Template, variables: dict[str, Any]) -> str | None:
    random.seed(0)
    try:
        text = template.render(variables)
        if len(text.encode()) > MAX_PROMPT_BYTES:
            raise MemoryError
        return text
    except MemoryError:
        raise
    except Exception:  # such as a call of `raise_exception`
        return None


def _reply(request: dict[str, Any]) -> dict[str, Any]:
    try:
        template = _compile(request["template"], request["day"])
    except jinja2.TemplateSyntaxError as error:
        reason = f"line {error.lineno}: {error.message}"
        return {"texts": [None] * len(request["chats"]), "error": reason[:300]}

    common = {"add_generation_prompt": True, "tools": None, "documents": None, **request["variables"]}
    texts = [_text(template, common | chat) for chat in request["chats"]]
    return {"texts": texts, "error": None}


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    print(json.dumps(_reply(json.load(sys.stdin))))
