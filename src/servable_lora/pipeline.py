"""From paths to reports: read, then judge."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from servable_lora.base_weights import examine
from servable_lora.discovery import Location, locate
from servable_lora.errors import ReadError, UsageError
from servable_lora.model.adapter import Adapter, read_adapter
from servable_lora.model.base import BaseModel
from servable_lora.model.sources import AdapterAsBaseError, find_base
from servable_lora.report import AdapterReport, Report, Serve
from servable_lora.rules import Case, judge, verdict_of
from servable_lora.target.command import serve_command
from servable_lora.target.flags import parse_flags
from servable_lora.target.server import choose_target, parse_version

StrPath = str | os.PathLike[str]


def verify(
    path: StrPath | Iterable[StrPath],
    *,
    base: StrPath | None = None,
    vllm: str | None = None,
    vllm_args: str | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Report:
    """Judge whether vLLM serves an adapter, or each adapter of a training run, as it was trained.

    Args:
        path: An adapter's folder, a training run's output folder, an adapter's Hub id, or several of them.
        base: The base model's folder or Hub id. By default, the one that the adapter records.
        vllm: The vLLM version. By default the manifest's, else the installed one, else the newest known.
        vllm_args: The flags of a server that already exists. Without them, the report's command has what is needed.
        progress: Called with an adapter's path, the bytes of its weights read so far, and their total.

    Raises:
        UsageError: A path does not exist, or an argument is malformed. A bad adapter raises nothing.
    """
    version = None if vllm is None else parse_version(vllm)
    flags = None if vllm_args is None else parse_flags(vllm_args)
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths or "" in paths:
        raise UsageError("The path is empty. Give an adapter's folder or a training run's output folder.")
    locations = [location for each in paths for location in locate(each)]
    bases = _Bases(None if base is None else os.path.expanduser(base))  # noqa: PTH111 - it may be a Hub id

    reports = []
    for location in locations:
        manifest = location.manifest
        told = partial(progress, str(location.folder)) if progress else None
        adapter = read_adapter(location.folder, manifest.files if manifest else (), told)
        found = bases.find(adapter, location)
        case = Case(
            adapter=adapter,
            target=choose_target(version, flags, parse_version(manifest.target.vllm) if manifest else None),
            base=found if isinstance(found, BaseModel) else None,
            base_error=str(found) if isinstance(found, ReadError) else None,
            base_is_adapter=isinstance(found, AdapterAsBaseError),
            training=manifest.training if manifest else None,
            prompt=manifest.prompt if manifest else None,
            recorded_files=manifest.files if manifest else None,
            manifest_error=location.manifest_error,
        )
        reports.append(assess(case, location.folder, location.step))
    return Report(tuple(reports))


def assess(case: Case, folder: Path, step: int | None) -> AdapterReport:
    """Judge the adapter that was read from `folder`."""
    case = examine(case, folder)
    findings = judge(case)
    verdict = verdict_of(findings)
    serve = command(case, folder, str(folder.absolute())) if verdict == "servable" else None
    return AdapterReport(str(folder), verdict, str(case.target.version), "static", tuple(findings), serve, step)


def command(case: Case, folder: Path, path: str) -> Serve:
    """The command for a servable adapter, which it reaches as `path`."""
    assert case.base is not None
    return Serve(tuple(serve_command(case.base, case.target, case.needs, _name(folder), path)))


def _name(folder: Path) -> str:
    folder = folder.resolve()
    in_hub_cache = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.parent.parent.name.rpartition("--")[2] if in_hub_cache else folder.name


class _Bases:
    """Looks each base model up once, however many checkpoints share it."""

    def __init__(self, given: str | None) -> None:
        self.given = given
        self.seen: dict[tuple[str, str | None, bool], BaseModel | ReadError] = {}

    def find(self, adapter: Adapter, location: Location) -> BaseModel | ReadError | None:
        """The base, or why there is none."""
        if adapter.config is None or not adapter.tensors:
            return None  # no rule will ask
        recorded = location.manifest.base if location.manifest else None
        name, revision = adapter.config.base_model_name_or_path, adapter.config.revision
        if recorded:
            name, revision = recorded.id, recorded.revision
        if self.given and self.given != name:
            name, revision, recorded = self.given, None, None
        if not name:
            return ReadError("The adapter does not name its base model")
        key = (name, revision, recorded is None)
        if key not in self.seen:
            try:
                self.seen[key] = find_base(name, revision, recorded)
            except ReadError as error:
                self.seen[key] = type(error)(f"The base model {name} could not be read: {error}")
        return self.seen[key]
