"""`servable-lora doctor`."""

import typer

from servable_lora.cli import options
from servable_lora.cli.render import render_checks
from servable_lora.cli.terminal import usage_errors
from servable_lora.smoke.options import find_python


def doctor(vllm_python: options.VllmPython = None) -> None:
    """Find why LoRA alone would fail on this host. Exits 1 on a problem."""
    from servable_lora.smoke.doctor import examine

    with usage_errors():
        checks = examine(find_python(vllm_python))
    render_checks(checks)
    raise typer.Exit(1 if any(check.status == "problem" for check in checks) else 0)
