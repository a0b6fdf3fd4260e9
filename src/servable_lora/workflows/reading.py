"""From paths to the input of the rules: each adapter, with its base model and its manifest."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from servable_lora.artifacts import fingerprint
from servable_lora.artifacts.adapter import Adapter, holds_adapter, read_adapter
from servable_lora.artifacts.base_lookup import find_base, may_exist, read_starts
from servable_lora.artifacts.base_model import BaseModel, read_folder
from servable_lora.artifacts.discovery import Location, locate, look, state_of
from servable_lora.artifacts.lora_config import LoraConfig
from servable_lora.artifacts.manifest import Manifest
from servable_lora.artifacts.pooling import read_pooling
from servable_lora.artifacts.task import find_value_head
from servable_lora.engines.choice import TargetOptions
from servable_lora.engines.protocol import Check
from servable_lora.errors import ReadError, UsageError
from servable_lora.formats.scanning import Progress
from servable_lora.formats.stored import Values
from servable_lora.rules import CheckInput
from servable_lora.rules.conventions import key_of
from servable_lora.rules.inputs import Second
from servable_lora.storage.paths import StrPath
from servable_lora.workflows.base_values import with_base_values

NamedProgress = Callable[[str, int, int], None]
"""Called with an adapter's path, the bytes of its weights that have been read, and their total."""

_WRITE_WAIT_SECONDS = 0.5
_READS = 4
_VERL_FOLDER = "lora_adapter"
_READ_AHEAD = min(os.cpu_count() or 1, 4)
_READ_AHEAD_BYTES = 1 << 24  # a smaller adapter's time goes to Python code, which threads do not speed up


class Reader:
    """Reads adapters for one call. It looks each base model up once, however many checkpoints share it."""

    def __init__(self, base: StrPath | None, options: TargetOptions, progress: NamedProgress | None = None) -> None:
        self._given = None if base is None else os.path.expanduser(base)  # noqa: PTH111 - it may be a Hub id
        self._options, self._progress = options, progress
        self._bases: dict[tuple[str, str | None, bool], BaseModel | ReadError] = {}
        self._ahead: dict[Path, Future[Adapter]] = {}
        self._starts: dict[object, dict[str, Values]] = {}

    def on_base(self, base: BaseModel | None) -> "Reader":
        """One that takes this base model for every adapter, unless the user has named one."""
        other = Reader(self._given or (base.id if base else None), self._options)
        other._bases = {(base.id, None, True): base} if base and not self._given else self._bases
        return other

    def read(self, path: StrPath | Iterable[StrPath]) -> Iterator[Check]:
        paths = [path] if isinstance(path, str | os.PathLike) else list(path)
        if not paths or "" in paths:
            raise UsageError("The path is empty. Pass an adapter's folder or the output folder of a training run.")
        for name, locations in [(each, locate(each)) for each in paths]:
            yield from self.read_found(name, locations)

    def read_found(self, name: StrPath, locations: list[Location]) -> Iterator[Check]:
        found, pool = False, ThreadPoolExecutor(_READ_AHEAD)
        try:
            for number, location in enumerate(locations):
                for later in locations[number + 1 : number + _READ_AHEAD]:
                    if later.home not in self._ahead and _is_large(later):
                        self._ahead[later.home] = pool.submit(_read_files, later, None)
                if check := self._read_when_stable(location):
                    found = True
                    yield check
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            self._ahead.clear()
        if not found:
            raise UsageError(f"The adapters in {name} were deleted while they were being read.")

    def _read_when_stable(self, location: Location) -> Check | None:
        """A trainer may be writing a checkpoint, or deleting an old one. None if it has gone."""
        for _ in range(_READS):
            check = self.read_one(location)
            if location.place and _may_be_incomplete(check.adapter, location):
                time.sleep(_WRITE_WAIT_SECONDS)
            if not os.path.lexists(location.home):
                return None
            if state_of(location.home) == location.state:
                return check
            location = look(location.home, location.place, location.step)
        return self.read_one(dataclasses.replace(location, error="The folder keeps changing"))

    def read_one(self, location: Location) -> Check:
        folder, manifest = location.folder, location.manifest
        is_recorded = manifest and manifest.base and manifest.base.id == self._given
        if self._given and not (is_recorded or may_exist(self._given)):
            raise UsageError(f"The base model {self._given} is not a folder, and cannot be a Hub id. Check --base.")
        engine, *others = self._options.engines(None if location.error else manifest)
        second = Second(others[0]) if others else None
        if location.error:
            return CheckInput(folder, Adapter(folder_error=location.error), engine, location.step, second=second)
        adapter = self._adapter_at(location)
        if manifest and adapter.files == manifest.files:
            adapter.erased = ()  # its hash shows that any zeros were saved
        if manifest and manifest.target.cpu_build and manifest.target.args == engine.args:
            engine = engine.as_cpu_build()
        check = CheckInput(
            folder, adapter, engine, location.step, manifest_error=location.manifest_error, second=second
        )
        pooling = read_pooling(folder) or (manifest.pooling if manifest else None)
        generates = manifest and manifest.training and manifest.training.task == "generate"
        check = check.updated(pooling=pooling, value_head=None if generates else find_value_head(folder))
        if folder.resolve().name == _VERL_FOLDER and os.path.isfile(folder.resolve().with_name("config.json")):  # noqa: PTH113
            check = check.updated(inside_model=True)
        if not manifest and (model := _exported_model(check)):
            return check.updated(base=model, is_export=True)
        if adapter.config and adapter.tensors:  # otherwise no rule asks for the base model
            check = self.with_base(check, adapter.config, manifest)
        return with_base_values(_with_manifest(check, manifest) if manifest else check)

    def _adapter_at(self, location: Location) -> Adapter:
        """`progress` is called on the caller's thread only."""
        progress = self._progress and partial(self._progress, str(location.folder))
        if location.home not in self._ahead:
            return _read_files(location, progress)
        adapter = self._ahead.pop(location.home).result()
        if progress and (weights := adapter.files.get(adapter.weights_file or "")):
            progress(weights.size, weights.size)
        return adapter

    def with_base(self, check: Check, config: LoraConfig, manifest: Manifest | None) -> Check:
        found = self._find_base(check, config, manifest)
        if isinstance(found, ReadError):
            return check.updated(base_error=found)
        compared = self._compare_weights(found, manifest) if manifest and manifest.fingerprint else None
        return check.updated(base=found, base_error=None, base_weights=compared)

    def _compare_weights(self, base: BaseModel, manifest: Manifest) -> fingerprint.WeightComparison | None:
        """If the recorded base model is out of reach, what training found stands: a commit on the Hub never changes."""
        then, earlier = manifest.base or base, manifest.base_weights
        is_recorded = earlier is not None and (base.id, base.revision) == (then.id, then.revision)
        if (key := (base.id, base.revision, tuple(manifest.fingerprint))) not in self._starts:
            self._starts[key] = read_starts(base, manifest.fingerprint, from_hub=not is_recorded)
        other_dtype = (base.dtype, base.quantization) != (then.dtype, then.quantization)
        found = fingerprint.compare(manifest.fingerprint, self._starts[key], other_dtype=other_dtype)
        return found or (earlier if is_recorded and earlier and (base.revision or earlier.differing) else None)

    def _find_base(self, check: Check, config: LoraConfig, manifest: Manifest | None) -> BaseModel | ReadError:
        recorded = manifest.base if manifest else None
        if manifest and manifest.training and not (recorded or self._given):
            return ReadError("The training run could not tell which base model this adapter is for (see its manifest)")
        name, revision = config.base_model_name_or_path, config.revision
        if recorded:
            name, revision = recorded.id, recorded.revision
        if self._given and self._given != name:
            name, revision, recorded = self._given, None, None
        if not name and check.inside_model:  # verl's config names none
            name = str(check.folder.resolve().parent)
        if not name:
            return ReadError("The adapter does not name its base model")
        key = (name, revision, recorded is None)
        if key not in self._bases:
            try:
                self._bases[key] = find_base(name, revision, recorded)
            except ReadError as error:
                self._bases[key] = type(error)(f"The base model {name} could not be read: {error}")
        return self._bases[key]


def _read_files(location: Location, progress: Progress | None) -> Adapter:
    return read_adapter(location.folder, location.manifest.files if location.manifest else (), progress)


def _is_large(location: Location) -> bool:
    return not location.error and sum(size for *_, size, _ in location.state) > _READ_AHEAD_BYTES


def _may_be_incomplete(adapter: Adapter, location: Location) -> bool:
    if adapter.config and adapter.tensors:
        return False
    with contextlib.suppress(OSError):
        last = max([location.home.stat().st_mtime_ns, *(written for *_, written in location.state)])
        return abs(time.time() - last / 1e9) < _WRITE_WAIT_SECONDS
    return False


def _exported_model(check: Check) -> BaseModel | None:
    """Ollama's `Modelfile` shows that it is an export, and not a base model that was passed by mistake."""
    names = check.adapter.file_names
    if "Modelfile" in names and not (holds_adapter(check.folder) or check.adapter.misnamed or check.value_head):
        with contextlib.suppress(ReadError):
            return model if (model := read_folder(check.folder, str(check.folder.absolute()))).modules else None
    return None


def _with_merged_model(check: Check, manifest: Manifest) -> Check:
    """That the manifest says so does not make a folder a model."""
    try:
        model = read_folder(check.folder, str(check.folder))
        if not (model.modules and "config.json" in manifest.files):
            raise ReadError("its weights are missing")
    except ReadError as error:
        errors = {"": ReadError(f"The manifest is for a merged model, but the folder does not hold one: {error}")}
        return check.updated(adapter=dataclasses.replace(check.adapter, errors=check.adapter.errors | errors))
    return check.updated(base=manifest.base or model)


def _with_manifest(check: Check, manifest: Manifest) -> Check:
    """A recorded smoke test counts only while the files, the base model and the server are the same."""
    check = check.updated(repairs=manifest.repairs, recorded_files=manifest.files)
    if check.is_merged:
        return _with_merged_model(check, manifest)
    tested = {("vllm", manifest.target.vllm, manifest.target.args): manifest.smoke}
    if own := manifest.sglang:
        tested["sglang", own.version, own.args] = own.smoke
    has_same_base = (check.base and check.base.id) == (manifest.base and manifest.base.id)
    if has_same_base and check.adapter.files == manifest.files:
        smokes = (tested.get((key_of(c.target), str(c.target.version), c.target.args)) for c in check.on_each())
        check = check.with_smokes(*(smoke if smoke and smoke.outcome != "not-run" else None for smoke in smokes))
    return check.updated(
        training=manifest.training,
        prompt=manifest.prompt,
        probe=manifest.probe,
        fingerprint=manifest.fingerprint,
        recorded_base=manifest.base,
    )
