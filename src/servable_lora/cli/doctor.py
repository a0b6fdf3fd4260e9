"""`servable-lora doctor`."""

import sys

import click

from servable_lora.cli import options
from servable_lora.cli.render import render_checks
from servable_lora.engines import registry
from servable_lora.smoke.settings import find_python


@click.command()
@options.python_option(registry.registration(registry.DEFAULT_KEY))
def doctor(**arguments: str | None) -> None:
    """Find why LoRA alone would fail on this host.

    Exits 1 on a problem.

    \b
    Examples:
      servable-lora doctor --vllm-python /opt/vllm/bin/python
    """
    from servable_lora.smoke.host_checks import examine

    (python,) = arguments.values()
    checks = examine(find_python(python))
    render_checks(checks)
    has_problem = any(check.status == "problem" for check in checks)
    sys.exit(1 if has_problem else 0)
