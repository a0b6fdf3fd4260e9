"""`servable-lora record`."""

import sys

import click

from servable_lora.cli import options
from servable_lora.errors import NotRunError, UsageError
from servable_lora.smoke.settings import find_python
from servable_lora.storage.paths import expanded
from servable_lora.text import printable


@click.command()
@click.argument("architectures", nargs=-1, metavar="[ARCHITECTURE]...")
@options.vllm_python
@click.option("--out", type=options.PATH, metavar="DIR", help="Write it there, and not where `verify` finds it.")
@options.timeout(7200, "For all architectures together.")
def record(architectures: tuple[str, ...], vllm_python: str | None, out: str | None, timeout: float) -> None:
    """Record a vLLM release that servable-lora does not know yet, and show what has changed.

    It builds each of that release's architectures, or those that you name, without weights or a GPU. Exits 3 if it
    could not.
    """
    from servable_lora.engines.choice import DEFAULT_ENGINE, recording
    from servable_lora.smoke.children import find_installation, run_script

    python, recorder = find_python(vllm_python), recording()
    if not timeout > 0:
        raise UsageError("--timeout must be a number of seconds above 0.")
    try:
        version = find_installation(python).version
        folder = expanded(out) if out else recorder.own_folder(version)
        folder.mkdir(parents=True, exist_ok=True)
        wait = "" if architectures else " All architectures take several minutes."
        click.echo(f"Recording vLLM {printable(version)}.{wait}", err=True)
        seen = run_script(DEFAULT_ENGINE, python, recorder.SCRIPT, architectures, timeout, "Recording vLLM")
    except NotRunError as error:
        click.echo(f"servable-lora: {printable(f'{error} {error.remedy}')}", err=True)
        sys.exit(3)
    if wrong := seen.get("unregistered"):
        raise UsageError(f"That vLLM has no {wrong[0]}. Use the name under `architectures` in the model's config.json.")
    kept = recorder.keep(seen, folder, is_whole=not architectures)
    sections = {
        f"Changes since vLLM {kept.earlier}:": kept.changes,
        "Not recorded:": [f"{name}: {reason}" for name, reason in kept.unknown.items()],
    }
    for title, lines in sections.items():
        if lines:
            click.echo("\n  ".join([title, *map(printable, lines)]))
    click.echo(f"Wrote {printable(str(kept.file))}.")
    sys.exit(3 if architectures and kept.unknown else 0)
