"""`servable-lora explain`."""

import contextlib
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import click

from servable_lora.cli.render import render_diagnosis, render_rule
from servable_lora.engines import registry, rule_book
from servable_lora.engines.diagnosis import KnownError, diagnose
from servable_lora.errors import UsageError
from servable_lora.text import did_you_mean


def _rules_and_files(_context: click.Context, _argument: click.Parameter, typed: str) -> list[str] | list[Any]:
    from click.shell_completion import CompletionItem

    rules = [name for name in rule_book.reference() if name.startswith(typed)]
    if typed and rules:
        return rules
    return [CompletionItem(typed, type="file")]


@click.command()
@click.argument("what", metavar="RULE|LOGFILE|-", shell_complete=_rules_and_files)
def explain(what: str) -> None:
    """Explain a rule, or name the root cause in a log of vLLM or SGLang.

    The log may be gzipped. With `-`, it comes from standard input. The error's text will do too. Exits 3 if no known
    cause shows in it.

    \b
    Examples:
      servable-lora explain empty-tensor
      servable-lora explain vllm.log
    """
    rules = rule_book.reference()
    if what in rules:
        render_rule(rules[what])
        return

    known = _known_errors()
    try:
        with click.open_file(what, "rb") as log:
            diagnosis = diagnose(known, _pieces(log))
    except OSError as error:
        if not _is_error_text(what):
            guess = did_you_mean(what, list(rules))
            raise UsageError(f"{what} is not a rule, nor a file that can be read. {guess}".strip()) from error
        diagnosis = diagnose(known, os.fsencode(what))
    render_diagnosis(diagnosis)
    sys.exit(0 if diagnosis.causes or diagnosis.possible else 3)


def _pieces(log: IO[bytes]) -> Iterator[bytes]:
    """Yield the log's content. Of a gzipped one that is cut off, yield what there is."""
    buffered = io.BufferedReader(log)  # type: ignore[type-var]
    content: io.BufferedIOBase = buffered
    if buffered.peek(2).startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=buffered)
    with contextlib.suppress(EOFError, zlib.error, gzip.BadGzipFile):
        yield from iter(partial(content.read1, 1 << 20), b"")


def _is_error_text(text: str) -> bool:
    """Whether an argument that cannot be read as a file is an error's text, and not a mistyped path or rule."""
    if os.path.lexists(text):
        return False
    if re.search(r"[a-z](Error|Exception|Iteration)\b", text):
        return True
    return len(text.split()) > 1 and not re.search(r"\.(log|txt|out|err|gz)$", text)


def _known_errors() -> list[KnownError]:
    """Return the known errors of all engines. The default engine's come last, since its texts are the most general."""
    errors: list[KnownError] = []
    for engine in reversed(registry.registered()):
        errors += engine.load().known_errors
    return list(dict.fromkeys(errors))
