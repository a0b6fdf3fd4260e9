"""`servable-lora fix`."""

import sys
from typing import Any

import click

from servable_lora.artifacts.manifest import MANIFEST_FILE
from servable_lora.artifacts.report import VERDICT_WORDS
from servable_lora.cli import options
from servable_lora.cli.options import PATH
from servable_lora.cli.render import render, render_next_steps
from servable_lora.cli.terminal import say
from servable_lora.storage.object_storage import Bucket, is_url
from servable_lora.storage.paths import expanded
from servable_lora.storage.store import LocalStore
from servable_lora.text import printable


class _SeveralAfterStack(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Turn `--stack a b` into `--stack a --stack b`, because click has no option with any number of values."""
        words: list[str] = []
        for word in args:
            follows_a_stack_value = words[-2:-1] == ["--stack"]
            if follows_a_stack_value and not word.startswith("-"):
                words.append("--stack")
            words.append(word)
        return super().parse_args(ctx, words)


@click.command(cls=_SeveralAfterStack)
@click.argument("path", type=PATH)
@click.option("--out", type=PATH, metavar="DIR", required=True, help="A new or empty folder, or s3:// or gs://.")
@options.base
@options.engine_versions_and_args
@click.option("--merge", is_flag=True, help="Write a full model instead of an adapter.")
@click.option(
    "--dtype", metavar="TYPE", help="The merged model's type, such as bfloat16. Default: one that keeps the update."
)
@click.option("--stack", type=PATH, metavar="EARLIER...", multiple=True, help="Adapters merged before this training.")
@options.as_json
@click.option("--shards", type=PATH, metavar="DIR", help="A DeepSpeed or FSDP checkpoint of the same step.")
@click.option("--config", type=PATH, metavar="FILE", help="The adapter_config.json that training used.")
@click.option("--initial-adapter", type=PATH, metavar="DIR", help="For PiSSA and similar: the adapter before step 1.")
def fix(path: str, out: str, as_json: bool, **arguments: Any) -> None:
    """Repair an adapter exactly, into a new folder.

    PATH is an adapter's folder or Hub id, or a checkpoint. It is never changed. Exits 0 only if the result is servable.

    \b
    Examples:
      servable-lora fix broken --out fixed
      servable-lora fix runs/dora --merge --out merged
      servable-lora fix runs/dpo --stack runs/sft --out joined
    """
    from servable_lora.workflows import fixing  # the other commands should start quickly

    engines: dict[str, Any] = options.take_engine_options(arguments)
    report = fixing.fix(path, out=out, **engines, **arguments)
    render(report, as_json=as_json)
    if not _holds_manifest(out):
        say("Nothing was written.", always=True)
    elif report.verdict != "servable":
        say(f"The result is in {printable(out)}, although it is {VERDICT_WORDS[report.verdict]}.", always=True)
    if not as_json:
        render_next_steps(report)
    sys.exit(report.exit_code())


def _holds_manifest(out: str) -> bool:
    if is_url(out):
        return Bucket(out).read(MANIFEST_FILE) is not None
    return LocalStore(expanded(out)).read(MANIFEST_FILE) is not None
