"""`servable-lora record`."""

import sys
from collections.abc import Iterable

import click

from servable_lora.cli import options
from servable_lora.errors import NotRunError, UsageError
from servable_lora.smoke.settings import find_python
from servable_lora.storage.paths import expanded
from servable_lora.text import printable


@click.command()
@click.argument("architectures", nargs=-1, metavar="[ARCHITECTURE]...")
@options.vllm_python
@options.sglang_python
@click.option("--out", type=options.PATH, metavar="DIR", help="Write it there, and not where `verify` finds it.")
@options.timeout(7200, "For all architectures together.")
def record(
    architectures: tuple[str, ...], vllm_python: str | None, sglang_python: str | None, out: str | None, timeout: float
) -> None:
    """Record a release of vLLM or SGLang that servable-lora does not know yet, and show what has changed.

    It tries each of that release's architectures, or those that you name, without a download or a GPU. Exits 3 if it
    could not.
    """
    from servable_lora.engines import choice
    from servable_lora.smoke.children import find_installation, run_script

    if vllm_python and sglang_python:
        raise UsageError("Record one engine at a time: pass either --vllm-python or --sglang-python.")
    if not timeout > 0:
        raise UsageError("--timeout must be a number of seconds above 0.")
    key: choice.EngineKey = "sglang" if sglang_python else "vllm"
    python, engine, recorder = find_python(sglang_python or vllm_python), choice.newest(key), choice.recorder(key)
    try:
        version = find_installation(python, key).version
        release = f"{engine.name} {printable(version)}"
        if recorder.knows(version) and not out:
            raise UsageError(f"servable-lora already knows {release}, and would not use another record of it.")
        (folder := expanded(out) if out else recorder.own_folder).mkdir(parents=True, exist_ok=True)
        click.echo(f"Recording {release}.{'' if architectures else ' All architectures take many minutes.'}", err=True)
        seen = run_script(engine, python, recorder.script, recorder.request(architectures), timeout, "Recording")
    except NotRunError as error:
        click.echo(f"servable-lora: {printable(f'{error} {error.remedy}')}", err=True)
        sys.exit(3)
    if wrong := seen["unregistered"]:
        raise UsageError(f"{release} has no {wrong[0]}. Use the name under `architectures` in the model's config.json.")
    _print_list("Not recorded:", (f"{name}: {reason}" for name, reason in seen["unknown"].items()))
    if seen["architectures"]:
        kept = recorder.keep(seen, folder, is_whole=not architectures)
        _print_list(f"Changes since {engine.name} {kept.earlier}:", kept.changes)
        click.echo(f"Wrote {printable(str(kept.file))}.")
    sys.exit(3 if not seen["architectures"] or (architectures and seen["unknown"]) else 0)


def _print_list(title: str, lines: Iterable[str]) -> None:
    if lines := [*map(printable, lines)]:
        click.echo("\n  ".join([title, *lines]))
