"""`servable-lora audit`."""

import sys
from typing import Any

import click

from servable_lora.cli import options, prometheus
from servable_lora.cli.render import render
from servable_lora.cli.terminal import step_lines


@click.command()
@click.argument("url")
@options.adapters
@options.base
@options.engine_args
@options.chats
@options.require
@options.as_json
@click.option("--prometheus", "metrics", type=options.PATH, metavar="FILE", help="Also write the result as metrics.")
@click.option("--quiet", "-q", is_flag=True, help="Print nothing if all is well.")
@options.timeout(300, "For each adapter.")
def audit(url: str, as_json: bool, metrics: str | None, quiet: bool, **arguments: Any) -> None:
    """Check that a running server answers as its adapters were trained.

    It loads and unloads nothing. A key goes in VLLM_API_KEY or SGLANG_API_KEY. Exits as `verify` does.

    \b
    Examples:
      servable-lora audit http://127.0.0.1:8000
    """
    from servable_lora.workflows import auditing  # the other commands should start quickly

    metrics_file = None
    if metrics is not None:
        metrics_file = prometheus.check_destination(metrics)

    engines: dict[str, Any] = options.take_engine_options(arguments)
    with step_lines(silent=quiet) as on_step:
        report = auditing.audit(url, on_step=on_step, **engines, **arguments)
    if as_json or not quiet or report.exit_code():
        render(report, as_json=as_json, quiet=quiet)
    if metrics_file:
        prometheus.write(report, metrics_file)
    sys.exit(report.exit_code())
