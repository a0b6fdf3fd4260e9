"""The `servable-lora` command."""

import os
import signal
import sys
from typing import Any

import click

from servable_lora.cli import audit, compare, deploy, doctor, explain, fix, record, serve, verify
from servable_lora.errors import UsageError
from servable_lora.text import printable


def _give_up_on_output() -> None:
    """If standard output is what failed, Python's last flush would fail again, aloud."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Status 1 is a verdict, so an interruption and a closed pipe get the shell's usual ones."""
        try:
            return super().invoke(ctx)
        except UsageError as error:
            click.echo(f"servable-lora: {printable(str(error))}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except OSError as error:
            _give_up_on_output()
            if isinstance(error, BrokenPipeError):
                ctx.exit(141)
            click.echo(f"servable-lora: {printable(str(error))}", err=True)
            ctx.exit(2)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    commands=[
        verify.verify,
        compare.compare,
        fix.fix,
        serve.serve,
        deploy.deploy,
        audit.audit,
        explain.explain,
        doctor.doctor,
        record.record,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="servable-lora", message="%(prog)s %(version)s")
def app() -> None:
    """Check that vLLM or SGLang serves a LoRA adapter as it was trained.

    \b
    Examples:
      servable-lora verify runs/pirate
      servable-lora fix broken --out fixed
      servable-lora explain vllm.log

    \b
    Completion, in bash (or with zsh_source, in zsh):
      eval "$(_SERVABLE_LORA_COMPLETE=bash_source servable-lora)"
    """
