"""`servable-lora record`."""

import sys

import click

from servable_lora.cli import options
from servable_lora.engines import registry
from servable_lora.errors import NotRunError, UsageError
from servable_lora.smoke.settings import find_python
from servable_lora.storage.paths import expanded
from servable_lora.text import printable


@click.command()
@click.argument("architectures", nargs=-1, metavar="[ARCHITECTURE]...")
@options.engine_pythons
@click.option("--out", type=options.PATH, metavar="DIR", help="Write it there, and not where `verify` finds it.")
@options.timeout(7200, "For all architectures together.")
def record(architectures: tuple[str, ...], out: str | None, timeout: float, **pythons: str | None) -> None:
    """Record a release of vLLM or SGLang that servable-lora does not know yet, and show what has changed.

    It tries each of that release's architectures, or those that you name, without a download or a GPU. Exits 3 if it
    could not.
    """
    from servable_lora.smoke.children import find_installation, run_script

    named = [engine.key for engine in registry.registered() if pythons[f"{engine.key}_python"]]
    if len(named) > 1:
        raise UsageError(f"Record one engine at a time: pass either --{named[0]}-python or --{named[1]}-python.")
    if not timeout > 0:
        raise UsageError("--timeout must be a number of seconds above 0.")

    key = named[0] if named else registry.DEFAULT_KEY
    python = find_python(pythons[f"{key}_python"])
    engine = registry.newest(key)
    make_recorder = registry.find(key).recorder
    if make_recorder is None:
        raise UsageError(f"Releases of {engine.name} cannot be recorded.")
    recorder = make_recorder()

    try:
        version = find_installation(python, key).version
        release = f"{engine.name} {printable(version)}"
        if recorder.knows(version) and not out:
            raise UsageError(f"servable-lora already knows {release}, and would not use another record of it.")

        if out:
            folder = expanded(out)
        else:
            folder = recorder.own_folder
        folder.mkdir(parents=True, exist_ok=True)

        notice = f"Recording {release}."
        if not architectures:
            notice += " All architectures take many minutes."
        click.echo(notice, err=True)
        seen = run_script(engine, python, recorder.script, recorder.request(architectures), timeout, "Recording")
    except NotRunError as error:
        message = printable(f"{error} {error.remedy}")
        click.echo(f"servable-lora: {message}", err=True)
        sys.exit(3)

    if seen["unregistered"]:
        wrong = seen["unregistered"][0]
        raise UsageError(f"{release} has no {wrong}. Use the name under `architectures` in the model's config.json.")
    _print_list("Not recorded:", [f"{name}: {reason}" for name, reason in seen["unknown"].items()])
    if not seen["architectures"]:
        sys.exit(3)

    kept = recorder.keep(seen, folder, is_whole=not architectures)
    _print_list(f"Changes since {engine.name} {kept.earlier}:", kept.changes)
    click.echo(f"Wrote {printable(str(kept.file))}.")
    if architectures and seen["unknown"]:
        sys.exit(3)


def _print_list(title: str, lines: list[str]) -> None:
    if lines:
        click.echo("\n  ".join([title, *map(printable, lines)]))
