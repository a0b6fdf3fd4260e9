"""`servable-lora explain`."""

import os
import sys
from functools import partial
from typing import Any

import click

from servable_lora.cli.render import render_causes, render_rule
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

    With `-`, the log comes from standard input. The error's text will do too. Exits 3 if no known cause shows in it.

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
            chunks = iter(partial(log.read, 1 << 20), b"")
            causes = diagnose(known, chunks)
    except OSError as error:
        causes = []
        is_text = len(what.split()) > 1
        if is_text:
            causes = diagnose(known, os.fsencode(what))
        if not causes:
            guess = did_you_mean(what, list(rules))
            raise UsageError(f"{what} is not a rule, nor a file that can be read. {guess}".strip()) from error
    render_causes(causes)
    sys.exit(0 if causes else 3)


def _known_errors() -> list[KnownError]:
    """Return the known errors of all engines. The default engine's come last, since its texts are the most general."""
    errors: list[KnownError] = []
    for engine in reversed(registry.registered()):
        errors += engine.load().known_errors
    return list(dict.fromkeys(errors))
