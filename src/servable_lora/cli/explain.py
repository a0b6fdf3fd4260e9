"""`servable-lora explain`."""

import os
import sys
from functools import partial
from typing import Any

import click

from servable_lora.cli.render import render_causes, render_rule
from servable_lora.engines.choice import all_engines, rules_by_name
from servable_lora.engines.diagnosis import diagnose
from servable_lora.errors import UsageError
from servable_lora.text import did_you_mean


def _rules_and_files(_context: click.Context, _argument: click.Parameter, typed: str) -> list[str] | list[Any]:
    from click.shell_completion import CompletionItem

    return [name for name in rules_by_name() if name.startswith(typed) and typed] or [
        CompletionItem(typed, type="file")
    ]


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
    if rules := rules_by_name().get(what):
        render_rule(rules)
        return
    engines = reversed(all_engines())  # SGLang's errors are the narrower
    known = list(dict.fromkeys(error for engine in engines for error in engine.known_errors))
    try:
        with click.open_file(what, "rb") as log:
            causes = diagnose(known, iter(partial(log.read, 1 << 20), b""))
    except OSError as error:
        if not (causes := diagnose(known, os.fsencode(what)) if what.split()[1:] else []):
            guess = did_you_mean(what, list(rules_by_name()))
            raise UsageError(f"{what} is not a rule, nor a file that can be read. {guess}".strip()) from error
    render_causes(causes)
    sys.exit(0 if causes else 3)
