"""From paths to subjects: each adapter, with its base and its record."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from servable_lora.base_weights import examine
from servable_lora.discovery import Location, locate, look, state_of
from servable_lora.errors import ReadError, UsageError
from servable_lora.manifest import Manifest
from servable_lora.model.adapter import Adapter, read_adapter
from servable_lora.model.base import BaseModel
from servable_lora.model.config import LoraConfig
from servable_lora.model.sources import AdapterAsBaseError, find_base
from servable_lora.model.weights import Progress
from servable_lora.pipeline import Subject
from servable_lora.rules import Case
from servable_lora.target.server import Wish, parse_version

StrPath = str | os.PathLike[str]
NamedProgress = Callable[[str, int, int], None]
"""Told an adapter's path, the bytes of its weights read so far, and their total."""

_SETTLING_SECONDS = 0.5
_READS = 4


def read(
    path: StrPath | Iterable[StrPath],
    base: StrPath | None,
    wish: Wish,
    progress: NamedProgress | None = None,
) -> Iterator[Subject]:
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths or "" in paths:
        raise UsageError("The path is empty. Give an adapter's folder or a training run's output folder.")
    found, bases = [(each, locate(each)) for each in paths], Bases(base)
    for name, locations in found:
        yield from read_found(name, locations, bases, wish, progress)


def read_found(
    name: StrPath, locations: list[Location], bases: "Bases", wish: Wish, progress: NamedProgress | None
) -> Iterator[Subject]:
    subject = None
    for subject in filter(None, (_read_settled(location, bases, wish, progress) for location in locations)):
        yield subject
    if subject is None:
        raise UsageError(f"The adapters in {name} were deleted while they were being read.")


def _read_settled(location: Location, bases: "Bases", wish: Wish, progress: NamedProgress | None) -> Subject | None:
    """A trainer may be writing a checkpoint, or rotating it out. None if it has gone."""
    for _ in range(_READS):
        subject = read_one(location, bases, wish, partial(progress, str(location.folder)) if progress else None)
        if location.place and _may_be_half_done(subject.case.adapter, location):
            time.sleep(_SETTLING_SECONDS)
        if not os.path.lexists(location.home):
            return None
        if state_of(location.home) == location.state:
            return subject
        location = look(location.home, location.place, location.step)
    return read_one(dataclasses.replace(location, error="The folder keeps changing"), bases, wish)


def _may_be_half_done(adapter: Adapter, location: Location) -> bool:
    if adapter.config and adapter.tensors:
        return False
    with contextlib.suppress(OSError):
        last = max([location.home.stat().st_mtime_ns, *(written for *_, written in location.state)])
        return abs(time.time() - last / 1e9) < _SETTLING_SECONDS
    return False


def read_one(location: Location, bases: "Bases", wish: Wish, progress: Progress | None = None) -> Subject:
    if location.error:
        return Subject(Case(Adapter(folder_error=location.error), wish.target()), location.folder, location.step)
    manifest = location.manifest
    adapter = read_adapter(location.folder, manifest.files if manifest else (), progress)
    case = Case(
        adapter=adapter,
        target=wish.target(parse_version(manifest.target.vllm) if manifest else None),
        manifest_error=location.manifest_error,
        **(bases.fields(adapter.config, location) if adapter.config and adapter.tensors else {}),  # or no rule asks
    )
    case = _with_record(case, manifest) if manifest else case
    return Subject(examine(case, location.folder), location.folder, location.step)


def _with_record(case: Case, manifest: Manifest) -> Case:
    """A recorded smoke test counts for as long as the question is the one that it answered."""
    flags, smoke = case.target.flags, manifest.smoke
    case = dataclasses.replace(case, repairs=manifest.repairs, recorded_files=manifest.files)
    if case.is_merged:
        return dataclasses.replace(case, base=manifest.base)
    same = (
        case.adapter.files == manifest.files
        and (str(case.target.version), flags and flags.argv) == (manifest.target.vllm, manifest.target.args)
        and (case.base and case.base.id) == (manifest.base and manifest.base.id)
    )
    return dataclasses.replace(
        case,
        training=manifest.training,
        prompt=manifest.prompt,
        probe=manifest.probe,
        smoke=smoke if same and smoke and smoke.outcome != "not-run" else None,
    )


class Bases:
    """Looks each base model up once, however many checkpoints share it."""

    def __init__(self, given: StrPath | None) -> None:
        self.given = None if given is None else os.path.expanduser(given)  # noqa: PTH111 - it may be a Hub id
        self.seen: dict[tuple[str, str | None, bool], BaseModel | ReadError] = {}

    def fields(self, config: LoraConfig, location: Location) -> dict[str, Any]:
        """A case's base, or why it has none."""
        if isinstance(found := self._find(config, location), BaseModel):
            return {"base": found, "base_error": None}
        return {"base_error": str(found), "base_is_adapter": isinstance(found, AdapterAsBaseError)}

    def _find(self, config: LoraConfig, location: Location) -> BaseModel | ReadError:
        recorded = location.manifest.base if location.manifest else None
        if location.manifest and location.manifest.training and not (recorded or self.given):
            return ReadError("The training run could not tell which base this adapter is for (see its manifest)")
        name, revision = config.base_model_name_or_path, config.revision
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
