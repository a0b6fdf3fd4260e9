"""The `servable-lora` command."""

import itertools
import signal
from typing import Any

import click

from servable_lora.artifacts.report import Report
from servable_lora.cli import (
    audit,
    compare,
    deploy,
    doctor,
    explain,
    fix,
    prune,
    record,
    rollback,
    serve,
    status,
    verify,
)
from servable_lora.cli.terminal import JSON_PRINTED, give_up_on_output, print_json, say
from servable_lora.errors import UsageError
from servable_lora.text import printable

_INTERRUPTED = "Interrupted."


def _print_error(text: str) -> None:
    """Print a report without rows, so that a program finds JSON after every exit."""
    try:
        print_json({**Report(()).to_dict(), "error": text})
    except OSError:
        give_up_on_output()


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Status 1 is a verdict, so an interruption and a closed pipe get the shell's usual ones."""
        wants_json = "--json" in itertools.takewhile(lambda word: word != "--", ctx.args)
        error_text = None
        try:
            return super().invoke(ctx)
        except click.exceptions.Exit:  # as after --help
            raise
        except click.ClickException as error:
            error_text = error.format_message()
            raise
        except UsageError as error:
            error_text = str(error)
            say(f"servable-lora: {printable(error_text)}", always=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            error_text = _INTERRUPTED
            ctx.exit(128 + signal.SIGINT)
        except SystemExit:  # which is a signal, unless the command has printed its report
            error_text = _INTERRUPTED
            raise
        except OSError as error:
            give_up_on_output()
            if isinstance(error, BrokenPipeError):
                ctx.exit(141)
            error_text = str(error)
            say(f"servable-lora: {printable(error_text)}", always=True)
            ctx.exit(2)
        except Exception as error:
            error_text = f"servable-lora has failed: {error!r}"
            raise
        finally:
            if wants_json and error_text and not ctx.meta.get(JSON_PRINTED):
                _print_error(error_text)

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
        status.status,
        rollback.rollback,
        audit.audit,
        prune.prune,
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
