"""From paths to facts: each adapter, with its base model and its manifest. Nothing here knows an engine."""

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
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.lora_config import LoraConfig
from servable_lora.artifacts.manifest import Manifest
from servable_lora.artifacts.pooling import read_pooling
from servable_lora.artifacts.task import find_value_head
from servable_lora.errors import ReadError, UsageError
from servable_lora.formats.scanning import Progress
from servable_lora.formats.stored import Values
from servable_lora.storage.paths import StrPath

NamedProgress = Callable[[str, int, int], None]
"""Called with an adapter's path, the bytes of its weights that have been read, and their total."""

_WRITE_WAIT_SECONDS = 0.5
_READS = 4
_VERL_FOLDER = "lora_adapter"
_READ_AHEAD = min(os.cpu_count() or 1, 4)
_READ_AHEAD_BYTES = 1 << 24  # a smaller adapter's time goes to Python code, which threads do not speed up


class Reader:
    """Reads adapters for one call. It looks each base model up once, however many checkpoints share it."""

    def __init__(self, base: StrPath | None = None, progress: NamedProgress | None = None) -> None:
        self._given_base = None
        if base is not None:
            self._given_base = os.path.expanduser(base)  # noqa: PTH111 - it may be a Hub id
        self._progress = progress
        self._bases: dict[tuple[str, str | None, bool], BaseModel | ReadError] = {}
        self._ahead: dict[Path, Future[Adapter]] = {}
        self._starts: dict[object, dict[str, Values]] = {}

    def on_base(self, base: BaseModel | None) -> "Reader":
        """Return a reader that takes this base model for every adapter, unless the user has named one."""
        if base and not self._given_base:
            other = Reader(base.id)
            other._bases = {(base.id, None, True): base}
        else:
            other = Reader(self._given_base or None)
            other._bases = self._bases
        return other

    def read(self, path: StrPath | Iterable[StrPath]) -> Iterator[AdapterFacts]:
        """Yield every adapter in these paths."""
        if isinstance(path, str | os.PathLike):
            paths: list[StrPath] = [path]
        else:
            paths = list(path)
        if not paths or "" in paths:
            raise UsageError("The path is empty. Pass an adapter's folder or the output folder of a training run.")

        located = [(name, locate(name)) for name in paths]  # a wrong path is refused before any work
        for name, locations in located:
            yield from self.read_found(name, locations)

    def read_found(self, name: StrPath, locations: list[Location]) -> Iterator[AdapterFacts]:
        """Yield the adapters at these locations. The next few large ones are hashed meanwhile."""
        has_found_one = False
        pool = ThreadPoolExecutor(_READ_AHEAD)
        try:
            for number, location in enumerate(locations):
                for later in locations[number + 1 : number + _READ_AHEAD]:
                    if later.home not in self._ahead and _is_large(later):
                        self._ahead[later.home] = pool.submit(_read_files, later, None)
                facts = self._read_when_stable(location)
                if facts:
                    has_found_one = True
                    yield facts
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            self._ahead.clear()
        if not has_found_one:
            raise UsageError(f"The adapters in {name} were deleted while they were being read.")

    def read_one(self, location: Location) -> AdapterFacts:
        manifest = location.manifest
        self._check_given_base(manifest)
        if location.error:
            return AdapterFacts(location.folder, Adapter(folder_error=location.error), location.step)

        facts = _read_folder(location, self._adapter_at(location))
        if manifest is None:
            model = _exported_model(facts)
            if model:
                return dataclasses.replace(facts, base=model, is_export=True)
        if facts.adapter.config and facts.adapter.tensors:  # otherwise no rule asks for the base model
            facts = self.with_base(facts, facts.adapter.config, manifest)
        if manifest:
            facts = _with_manifest(facts, manifest)
        return facts

    def with_base(self, facts: AdapterFacts, config: LoraConfig, manifest: Manifest | None) -> AdapterFacts:
        """Add the base model, and how its weights compare with those of training."""
        base = self._find_base(facts, config, manifest)
        if isinstance(base, ReadError):
            return dataclasses.replace(facts, base_error=base)
        compared = None
        if manifest and manifest.fingerprint:
            compared = self._compare_weights(base, manifest)
        return dataclasses.replace(facts, base=base, base_error=None, base_weights=compared)

    def _read_when_stable(self, location: Location) -> AdapterFacts | None:
        """Read the adapter until its folder stops changing. Return None if it has gone.

        A trainer may be writing a checkpoint, or deleting an old one.
        """
        for _ in range(_READS):
            facts = self.read_one(location)
            if location.place and _may_be_incomplete(facts.adapter, location):
                time.sleep(_WRITE_WAIT_SECONDS)
            if not os.path.lexists(location.home):
                return None
            if state_of(location.home) == location.state:
                return facts
            location = look(location.home, location.place, location.step)
        return self.read_one(dataclasses.replace(location, error="The folder keeps changing"))

    def _check_given_base(self, manifest: Manifest | None) -> None:
        given = self._given_base
        is_recorded = manifest and manifest.base and manifest.base.id == given
        if given and not (is_recorded or may_exist(given)):
            raise UsageError(f"The base model {given} is not a folder, and cannot be a Hub id. Check --base.")

    def _adapter_at(self, location: Location) -> Adapter:
        """Read the adapter, or take the result of reading ahead. `progress` is called on the caller's thread only."""
        progress = None
        if self._progress:
            progress = partial(self._progress, str(location.folder))
        if location.home not in self._ahead:
            return _read_files(location, progress)

        adapter = self._ahead.pop(location.home).result()
        weights = adapter.files.get(adapter.weights_file or "")
        if progress and weights:
            progress(weights.size, weights.size)
        return adapter

    def _compare_weights(self, base: BaseModel, manifest: Manifest) -> fingerprint.WeightComparison | None:
        trained_on = manifest.base or base
        earlier = None
        if (base.id, base.revision) == (trained_on.id, trained_on.revision):
            earlier = manifest.base_weights

        key = (base.id, base.revision, tuple(manifest.fingerprint))
        if key not in self._starts:
            self._starts[key] = read_starts(base, manifest.fingerprint, from_hub=earlier is None)
        other_dtype = (base.dtype, base.quantization) != (trained_on.dtype, trained_on.quantization)
        compared = fingerprint.compare(manifest.fingerprint, self._starts[key], other_dtype=other_dtype)
        if compared:
            return compared
        # The base model is out of reach, so what training found stands: a commit on the Hub never changes.
        if earlier and (base.revision or earlier.differing):
            return earlier
        return None

    def _find_base(self, facts: AdapterFacts, config: LoraConfig, manifest: Manifest | None) -> BaseModel | ReadError:
        recorded = manifest.base if manifest else None
        if manifest and manifest.training and not (recorded or self._given_base):
            return ReadError("The training run could not tell which base model this adapter is for (see its manifest)")

        name = config.base_model_name_or_path
        revision = config.revision
        if recorded:
            name = recorded.id
            revision = recorded.revision
        if self._given_base and self._given_base != name:
            name = self._given_base
            revision = None
            recorded = None
        if not name and facts.inside_model:  # verl's config names none
            name = str(facts.folder.resolve().parent)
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
    if location.manifest is None:
        return read_adapter(location.folder, (), progress)
    adapter = read_adapter(location.folder, location.manifest.files, progress)
    if adapter.erased and adapter.files == location.manifest.files:
        return dataclasses.replace(adapter, erased=())  # its hash shows that the zeros were saved
    return adapter


def _read_folder(location: Location, adapter: Adapter) -> AdapterFacts:
    """Return what the adapter's own folder shows."""
    folder = location.folder
    manifest = location.manifest
    pooling = read_pooling(folder)
    if pooling is None and manifest:
        pooling = manifest.pooling

    real = folder.resolve()
    value_head = None
    if not _was_trained_to_generate(manifest):
        value_head = find_value_head(folder)
    return AdapterFacts(
        folder,
        adapter,
        location.step,
        pooling=pooling,
        value_head=value_head,
        inside_model=real.name == _VERL_FOLDER and os.path.isfile(real.with_name("config.json")),  # noqa: PTH113
        manifest_error=location.manifest_error,
    )


def _was_trained_to_generate(manifest: Manifest | None) -> bool:
    if manifest is None or manifest.training is None:
        return False
    return manifest.training.task == "generate"


def _is_large(location: Location) -> bool:
    if location.error:
        return False
    total_size = sum(size for _name, _inode, size, _written in location.state)
    return total_size > _READ_AHEAD_BYTES


def _may_be_incomplete(adapter: Adapter, location: Location) -> bool:
    """Whether the adapter lacks its config or its tensors, and its folder has just been written to."""
    if adapter.config and adapter.tensors:
        return False
    write_times = [written for _name, _inode, _size, written in location.state]
    with contextlib.suppress(OSError):
        write_times.append(location.home.stat().st_mtime_ns)
        return abs(time.time() - max(write_times) / 1e9) < _WRITE_WAIT_SECONDS
    return False


def _exported_model(facts: AdapterFacts) -> BaseModel | None:
    """Return the full model in the folder, if it is an export.

    Ollama's `Modelfile` shows that it is an export, and not a base model that was passed by mistake.
    """
    if "Modelfile" not in facts.adapter.file_names:
        return None
    if holds_adapter(facts.folder) or facts.adapter.misnamed or facts.value_head:
        return None
    try:
        model = read_folder(facts.folder, str(facts.folder.absolute()))
    except ReadError:
        return None
    if not model.modules:
        return None
    return model


def _with_manifest(facts: AdapterFacts, manifest: Manifest) -> AdapterFacts:
    untested = {key: record._replace(smoke=None) for key, record in manifest.engines.items()}
    facts = dataclasses.replace(
        facts, repairs=manifest.repairs, recorded_files=manifest.files, recorded_engines=untested
    )
    if facts.is_merged:
        return _with_merged_model(facts, manifest)

    # A recorded smoke test counts only while the files and the base model are the same.
    has_same_base = _id_of(facts.base) == _id_of(manifest.base)
    if has_same_base and facts.adapter.files == manifest.files:
        facts = dataclasses.replace(facts, recorded_engines=manifest.engines)
    return dataclasses.replace(
        facts,
        training=manifest.training,
        prompt=manifest.prompt,
        probe=manifest.probe,
        fingerprint=manifest.fingerprint,
        recorded_base=manifest.base,
    )


def _id_of(base: BaseModel | None) -> str | None:
    return base.id if base else None


def _with_merged_model(facts: AdapterFacts, manifest: Manifest) -> AdapterFacts:
    """Add the merged model that the manifest describes, or an error if the folder does not really hold one."""
    try:
        model = read_folder(facts.folder, str(facts.folder))
        if not (model.modules and "config.json" in manifest.files):
            raise ReadError("its weights are missing")
    except ReadError as error:
        errors = {"": ReadError(f"The manifest is for a merged model, but the folder does not hold one: {error}")}
        adapter = dataclasses.replace(facts.adapter, errors=facts.adapter.errors | errors)
        return dataclasses.replace(facts, adapter=adapter)
    return dataclasses.replace(facts, base=manifest.base or model)
