"""`serve`: one server command for several adapters."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from servable_lora.artifacts.discovery import Location, locate_last
from servable_lora.artifacts.folder_names import may_be_rotated, name_by_folder
from servable_lora.artifacts.prompt_record import FLAG_PATHS, PromptOptions
from servable_lora.artifacts.report import Report, Request
from servable_lora.engines.choice import TargetOptions
from servable_lora.engines.protocol import Check, Container, Engine, ServedAdapter
from servable_lora.errors import UsageError
from servable_lora.formats.scanning import digest
from servable_lora.rules.conventions import conventions, flag_name
from servable_lora.rules.judging import errors_of
from servable_lora.storage.object_storage import is_url
from servable_lora.text import shell_command
from servable_lora.workflows import copies
from servable_lora.workflows.example_request import example_request
from servable_lora.workflows.prompts import with_prompts
from servable_lora.workflows.reading import NamedProgress, Reader
from servable_lora.workflows.repair_command import RepairCommands
from servable_lora.workflows.reporting import as_served, report_of, serve_command

_PROMPT_FILES = {
    "--tokenizer": ["tokenizer.json", "tokenizer_config.json"],
    "--chat-template": [""],
    "--generation-config": ["generation_config.json"],
}


class ServePlan(NamedTuple):
    report: Report
    names: Sequence[str] = ()
    argv: Sequence[str] = ()
    """Empty if an adapter is known to be broken."""
    shown: Sequence[str] = ()
    """The same, without keys and tokens."""
    container: Callable[[], Container] | None = None
    requests: Sequence[Request] = ()
    """One for each adapter."""

    @property
    def models(self) -> list[str]:
        """For each adapter, the `model` with which a request gets it."""
        return [request.body["model"] for request in self.requests]


class NamedAdapter(NamedTuple):
    name: str | None
    path: str
    location: Location

    @classmethod
    def find(cls, word: str) -> "NamedAdapter":
        """From `[NAME=]PATH`."""
        name, path = split_name(word)
        return cls(name, path, locate_last(path, or_checkpoint=True))


def plan_serving(
    adapters: Sequence[NamedAdapter],
    more: Sequence[str],
    base: str | None,
    options: TargetOptions,
    progress: NamedProgress | None = None,
    naming: Callable[[Path], str] = name_by_folder,
) -> ServePlan:
    """`more` are the user's own flags, which come last and so win."""
    reader = Reader(base, TargetOptions(options.each), progress)
    given = options.engine().with_args(more)
    checks = [check.on_each()[0] for each in adapters for check in reader.read_found(each.path, [each.location])]
    report = Report(tuple(map(report_of, checks)))
    if merged := next((check for check in checks if check.is_merged), None):
        command = shell_command(serve_command(merged).argv)
        raise UsageError(f"{merged.folder} is a merged model, which needs no LoRA flags. Run: {command}")
    errors = [each.rule for check in checks for each in errors_of(check)]
    if not all(more and rule.server_setting for rule in errors) or not all(check.base for check in checks):
        commands, rows = RepairCommands(reader, base), zip(report.adapters, checks, strict=True)
        return ServePlan(Report(tuple(commands.add_to([row], check)[0] for row, check in rows)))

    _check_one_base(checks)
    given = checks[0].target.with_args(more)  # the manifest may name another version
    served = [
        as_served(check.updated(target=given), each.name, naming=naming)
        for check, each in zip(checks, adapters, strict=True)
    ]
    names = [adapter.name for adapter in served]
    taken = [name for name, path in given.served_names.items() if (name, path) not in [each[1:] for each in served]]
    if twice := next((name for name in names if [*names, *taken].count(name) > 1), None):
        raise UsageError(f"Two models would be called {twice}. Name the adapters: NAME=PATH.")

    # Check again for exactly this server: the user's flags, or another adapter's, may not suit.
    engine = _with_needed_flags(given, checks)
    report = Report(tuple(report_of(_on_server(check, engine, given)) for check in checks))
    if report.verdict == "unservable":
        return ServePlan(report)

    served = [_from_a_lasting_folder(adapter) for adapter in served]
    engine = _with_needed_flags(given, [adapter.check for adapter in served])
    shown, secrets = engine.serve_command(served), engine.secret_flags(more)
    requests = [example_request(each._replace(check=each.check.updated(target=engine))) for each in served]
    return ServePlan(report, names, [*shown, *secrets], shown, partial(engine.container, served, secrets), requests)


def _with_needed_flags(given: Engine, checks: Sequence[Check]) -> Engine:
    own = given.args or ()
    return given.with_args([*given.required_flags(checks), *_prompt_flags(checks, own), *own])


def _from_a_lasting_folder(adapter: ServedAdapter) -> ServedAdapter:
    """A server reads the folder again after evicting the adapter, and ends if rotation has deleted it."""
    if not may_be_rotated(adapter.check.folder, adapter.check.training):
        return adapter
    copy = copies.lasting_copy(adapter.name, adapter.check)
    return ServedAdapter(adapter.check.updated(folder=copy), adapter.name, str(copy))


def _on_server(check: Check, engine: Engine, given: Engine) -> Check:
    """A smoke test says nothing about flags that it did not run with."""
    found = with_prompts(check.updated(target=engine, smoke=check.smoke if given.has_only_irrelevant_flags else None))
    is_as_verified = given.prompt_options == PromptOptions()  # then `_prompt_flags` has compared the adapters' files
    return found.updated(prompts=check.prompts) if is_as_verified else found


def split_name(word: str) -> tuple[str | None, str]:
    name, equals, path = word.partition("=")
    is_name = "/" not in name or (not is_url(word) and (os.path.lexists(path) or is_url(path)))
    return (name, path) if equals and name and is_name and not os.path.lexists(word) else (None, word)


def _check_one_base(checks: Sequence[Check]) -> None:
    bases = {
        (os.path.realpath(base.id) if os.path.isabs(base.id) else base.id, base.revision)  # noqa: PTH117
        for base in (check.base for check in checks)
        if base
    }
    if gone := next((name for name, _ in bases if os.path.isabs(name) and not os.path.isdir(name)), None):  # noqa: PTH112, PTH117
        raise UsageError(f"The base model's folder {gone} is not on this machine. Pass its new place with --base.")
    if any(check.config_overrides != checks[0].config_overrides for check in checks):
        raise UsageError(
            "These adapters were trained with different changes to the model's config. Serve them separately."
        )
    if len({(check.task.kind, check.task.pooling) for check in checks}) > 1:
        raise UsageError("These adapters are for different tasks or kinds of pooling. Serve them separately.")
    if len(bases) > 1:
        names = ", ".join(sorted(f"{name} at {revision}" if revision else name for name, revision in bases))
        raise UsageError(
            f"A server has one base model, and these adapters are for {names}. If those are the same, pass --base."
        )


def _prompt_flags(checks: Sequence[Check], own: Sequence[str]) -> list[str]:
    """These apply to the whole server, so every adapter must need the same."""
    flags, engine = [], checks[0].target
    for flag in (flag for flag in FLAG_PATHS if flag_name(engine, flag) not in own):
        paths = [
            next((check.folder.absolute() / n.path for n in check.prompt_needs if n.flag == flag and n.path), None)
            for check in checks
        ]
        contents = {
            path and tuple(digest(path / name) for name in _PROMPT_FILES[flag] if (path / name).is_file())
            for path in paths
        }
        if len(contents) > 1:
            name = flag_name(engine, flag)
            raise UsageError(
                f"These adapters need different values of {name}, and a server has only one. "
                f"Serve them separately, or choose it yourself: -- {name} PATH."
            )
        flags += conventions(engine).prompt_flag(flag, str(paths[0])) if paths[0] else []
    return flags
