"""`serve`: one server command for several adapters."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from servable_lora.artifacts.discovery import Location, locate_last
from servable_lora.artifacts.folder_names import may_be_rotated, name_by_folder
from servable_lora.artifacts.prompt_record import FLAG_PATHS, PromptOptions
from servable_lora.artifacts.report import AdapterReport, Report, Request
from servable_lora.engines import registry
from servable_lora.engines.choice import EngineChoices
from servable_lora.engines.launcher import Container, DeploySetup, ServedAdapter
from servable_lora.engines.mounts import outermost
from servable_lora.errors import UsageError
from servable_lora.formats.command_line import without
from servable_lora.formats.scanning import Digest, digest
from servable_lora.rules import Check, EngineModel
from servable_lora.rules.check import errors_on_any
from servable_lora.storage.object_storage import is_url
from servable_lora.text import shell_command
from servable_lora.workflows import copies
from servable_lora.workflows.measuring import checks_for
from servable_lora.workflows.prompts import with_prompts_compared
from servable_lora.workflows.reading import NamedProgress, Reader
from servable_lora.workflows.repair_command import RepairCommands
from servable_lora.workflows.reporting import as_served, example_request, report_of, serve_command

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_PROMPT_FILES = {
    "--tokenizer": ["tokenizer.json", "tokenizer_config.json"],
    "--chat-template": [""],
    "--generation-config": ["generation_config.json"],
}


class ServePlan(NamedTuple):
    report: Report
    names: Sequence[str] = ()
    argv: Sequence[str] = ()
    """The server's command. It is empty if an adapter is known to be broken."""
    shown: Sequence[str] = ()
    """The same command, without keys and tokens."""
    container: Callable[[], Container] | None = None
    requests: Sequence[Request] = ()
    """An example request for each adapter."""
    setup: DeploySetup = DeploySetup([])
    copies_folder: Path | None = None
    """With `--for-deploy`, where later deployments should put their copies."""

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
        """Locate the adapter that a `[NAME=]PATH` argument names."""
        name, path = split_name(word)
        return cls(name, path, locate_last(path, or_checkpoint=True))


def plan_serving(
    adapters: Sequence[NamedAdapter],
    more: Sequence[str],
    base: str | None,
    choices: EngineChoices,
    progress: NamedProgress | None = None,
    naming: Callable[[Path], str] = name_by_folder,
    *,
    for_deploy: bool = False,
) -> ServePlan:
    """Verify the adapters, and work out the command that serves them together.

    `more` are the user's own flags, which come last and so win.
    """
    choice = choices.each[0]
    choice.engine().with_args(more)  # a malformed flag is refused before any adapter is read
    reader = Reader(base, progress)
    checks = []
    for adapter in adapters:
        (facts,) = reader.read_found(adapter.path, [adapter.location])
        checks += checks_for(facts, EngineChoices((choice,)))
    _refuse_merged_models(checks)

    if not _may_be_served(checks, has_own_flags=bool(more)):
        commands = RepairCommands(reader, base)
        rows: list[AdapterReport] = []
        for check in checks:
            rows += commands.add_to([report_of(check)], [check])
        return ServePlan(Report(tuple(rows)))

    _check_one_base(checks)
    setup = DeploySetup([])
    if for_deploy:
        setup = registry.launcher_for(checks[0].engine).deploy_setup(checks)
        more = [*setup.flags, "--host", _LOOPBACK[0], *more]
    given = checks[0].engine.with_args(more)  # the manifest may name another version
    served = [
        as_served(check.with_engine(given), adapter.name, naming=naming)
        for check, adapter in zip(checks, adapters, strict=True)
    ]
    _check_names(served, given)

    # Check again for exactly this server: the user's flags, or another adapter's, may not suit.
    engine = _with_needed_flags(given, checks)
    report = Report(tuple(report_of(_on_server(check, engine, given)) for check in checks))
    if report.verdict == "unservable":
        return ServePlan(report)

    secrets = engine.command_line.secrets_in(more)
    if for_deploy:
        _check_for_deployments(
            engine, has_key=bool(setup.secret_flags) or any(word.startswith("--api") for word in secrets)
        )
    served = [_from_a_lasting_folder(adapter, always=for_deploy) for adapter in served]
    engine = _with_needed_flags(given, [adapter.check for adapter in served])
    launcher = registry.launcher_for(engine)
    shown = launcher.serve_command(served)
    copies_folder = Path(served[0].path).parent if for_deploy else None

    def container() -> Container:
        plain = launcher.container(served, [*secrets, *setup.secret_flags])
        if copies_folder is None:
            return plain
        volumes = outermost([*plain.volumes, str(copies_folder)])
        return plain._replace(variables={**plain.variables, **setup.variables}, volumes=volumes)

    return ServePlan(
        report=report,
        names=[adapter.name for adapter in served],
        argv=[*shown, *secrets],
        shown=shown,
        container=container,
        requests=[example_request(adapter._replace(check=adapter.check.with_engine(engine))) for adapter in served],
        setup=setup,
        copies_folder=copies_folder,
    )


def _check_for_deployments(engine: EngineModel, *, has_key: bool) -> None:
    assert engine.flags is not None
    if engine.under_load.separate_adapter_lists or engine.under_load.replicas > 1:
        raise UsageError(
            "A deployment reaches only one process behind a URL. Start a server for each replica, or leave out "
            "--for-deploy."
        )
    has_key = has_key or bool(os.environ.get(registry.registration(engine.key).key_variable))
    if engine.flags.value("--host") not in _LOOPBACK and not has_key:
        raise UsageError(
            "With this --host, anyone who reaches the server could load adapters into it. Add --api-key, or leave "
            "out --host."
        )


def split_name(word: str) -> tuple[str | None, str]:
    """Split `[NAME=]PATH`. A path or a URL may have a `=` in it too."""
    name, equals, path = word.partition("=")
    if not (equals and name) or os.path.lexists(word):
        return None, word
    if "/" not in name:
        return name, path
    if not is_url(word) and (os.path.lexists(path) or is_url(path)):
        return name, path
    return None, word


def _refuse_merged_models(checks: Sequence[Check]) -> None:
    for check in checks:
        if check.facts.is_merged:
            command = shell_command(serve_command(check).argv)
            raise UsageError(f"{check.folder} is a merged model, which needs no LoRA flags. Run: {command}")


def _may_be_served(checks: Sequence[Check], *, has_own_flags: bool) -> bool:
    """Whether the adapters have no errors, apart from those that the user's own flags may remove."""
    if any(check.base is None for check in checks):
        return False
    return all(has_own_flags and error.rule.server_setting for error in errors_on_any(checks))


def _check_one_base(checks: Sequence[Check]) -> None:
    bases = set()
    for check in checks:
        assert check.base is not None
        name = check.base.id
        if os.path.isabs(name):  # noqa: PTH117
            name = os.path.realpath(name)
            if not os.path.isdir(name):  # noqa: PTH112
                raise UsageError(
                    f"The base model's folder {name} is not on this machine. Pass its new place with --base."
                )
        if check.base.revision:
            name = f"{name} at {check.base.revision}"
        bases.add(name)

    if any(check.facts.config_overrides != checks[0].facts.config_overrides for check in checks):
        raise UsageError(
            "These adapters were trained with different changes to the model's config. Serve them separately."
        )
    if any(check.facts.image_arguments != checks[0].facts.image_arguments for check in checks):
        raise UsageError("These adapters were trained with different sizes of images. Serve them separately.")
    if len({(check.task.kind, check.task.pooling) for check in checks}) > 1:
        raise UsageError("These adapters are for different tasks or kinds of pooling. Serve them separately.")
    if len(bases) > 1:
        names = ", ".join(sorted(bases))
        raise UsageError(
            f"A server has one base model, and these adapters are for {names}. If those are the same, pass --base."
        )


def _check_names(served: Sequence[ServedAdapter], given: EngineModel) -> None:
    assert given.flags is not None
    names = [adapter.name for adapter in served]
    ours = [(adapter.name, adapter.path) for adapter in served]
    in_flags = dict(given.flags.served_names)
    taken = [name for name, path in in_flags.items() if (name, path) not in ours]
    for name in names:
        if names.count(name) > 1 or name in taken:
            raise UsageError(f"Two models would be called {name}. Name the adapters: NAME=PATH.")


def _with_needed_flags(given: EngineModel, checks: Sequence[Check]) -> EngineModel:
    own = given.args or ()
    required = registry.launcher_for(given).required_flags(checks)
    if "--max-lora-rank" in own:
        required = without(required, ("--max-lora-rank",))
    return given.with_args([*required, *_prompt_flags(checks, own), *own])


def _prompt_flags(checks: Sequence[Check], own: Sequence[str]) -> list[str]:
    """Return the flags for the adapters' prompt files. A server has one set, so every adapter must need the same."""
    engine = checks[0].engine
    flags = []
    for flag in FLAG_PATHS:
        name = engine.command_line.own_name(flag)
        if name in own:
            continue
        paths = [_needed_path(check, flag) for check in checks]
        contents = {_content(path, flag) for path in paths}
        if len(contents) > 1:
            raise UsageError(
                f"These adapters need different values of {name}, and a server has only one. "
                f"Serve them separately, or choose it yourself: -- {name} PATH."
            )
        if paths[0]:
            flags += engine.command_line.prompt_flag(flag, str(paths[0]))
    return flags


def _needed_path(check: Check, flag: str) -> Path | None:
    for need in check.prompt_needs:
        if need.flag == flag and need.path:
            return check.folder.absolute() / need.path
    return None


def _content(path: Path | None, flag: str) -> tuple[Digest, ...] | None:
    if path is None:
        return None
    files = (path / name for name in _PROMPT_FILES[flag])
    return tuple(digest(file) for file in files if file.is_file())


def _on_server(check: Check, engine: EngineModel, given: EngineModel) -> Check:
    assert given.flags is not None
    check = check.with_engine(engine)
    if given.flags.relevant:  # a smoke test says nothing about flags that it did not run with
        check = check.with_smoke(None)
    if given.prompt_options == PromptOptions():  # then `_prompt_flags` has compared the adapters' files
        return check
    return with_prompts_compared(check)


def _from_a_lasting_folder(adapter: ServedAdapter, *, always: bool) -> ServedAdapter:
    """Return the adapter, or a copy of it if checkpoint rotation could delete its folder.

    A server reads the folder again after evicting the adapter, and ends if the folder has gone.
    """
    if not (always or may_be_rotated(adapter.check.folder, adapter.check.facts.training)):
        return adapter
    copy = copies.lasting_copy(adapter.name, adapter.check)
    return ServedAdapter(adapter.check.in_folder(copy), adapter.name, str(copy))
