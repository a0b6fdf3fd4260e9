"""Finding a base model: a folder, the Hub cache, a manifest, or the Hub's metadata."""

import contextlib
import math
import os
import random
import re
from collections.abc import Collection
from pathlib import Path

import msgspec
import numpy as np

from servable_lora.artifacts import keys, pooling
from servable_lora.artifacts.adapter import holds_adapter
from servable_lora.artifacts.base_model import (
    BaseModel,
    describe,
    input_embedding,
    read_entries,
    read_folder,
    weights_files,
)
from servable_lora.artifacts.fingerprint import VALUES
from servable_lora.errors import ReadError
from servable_lora.formats import tokenizer_files
from servable_lora.formats.scanning import Tensor
from servable_lora.formats.small_files import read_object
from servable_lora.formats.stored import FLOAT_BYTES, Values, as_values, read_start
from servable_lora.storage import hub, modelscope
from servable_lora.text import some

_HUB_READS = 64  # each is a request
_SNAPSHOT = re.compile(r"models--(\w[\w.-]*)/snapshots/([0-9a-f]{40})/?$")


class AdapterAsBaseError(ReadError):
    """What was named as the base model is an adapter."""


def as_revision(named: str | None) -> str | None:
    return None if named == "unsloth" else named  # Unsloth writes its name there, and there is no such branch


def local_folder(name: str, revision: str | None) -> Path | None:
    """Where this machine keeps the model: the folder `name`, or its snapshot in the Hub cache."""
    if os.path.isdir(name):  # noqa: PTH112 - unlike `Path.is_dir`, it is False for a path that may not be entered
        return Path(name)
    return hub.cached(name, revision, "config.json")


def whole_snapshot(base: BaseModel) -> Path | None:
    """The snapshot of a model from the Hub, if the cache has every file that a server needs to start on it."""
    folder = hub.cached(base.id, base.revision, "config.json") if base.revision else None
    if folder is None:
        return None
    try:
        is_multimodal = not read_object(folder / "config.json").keys().isdisjoint({"vision_config", "audio_config"})
        has_weights = bool(weights_files(folder))
    except ReadError:
        return None
    needed = [("tokenizer_config.json",), tokenizer_files.VOCABULARIES]
    if is_multimodal:
        needed.append(("preprocessor_config.json", "processor_config.json"))
    has_other_files = all(any((folder / name).is_file() for name in names) for names in needed)
    return folder.absolute() if has_weights and has_other_files else None


def may_exist(name: str) -> bool:
    """Whether `find_base` has anywhere to look for it."""
    if os.path.isdir(name) or hub.is_id(name):  # noqa: PTH112
        return True
    return bool(_SNAPSHOT.search(name.replace("\\", "/")) or modelscope.cached(name))


def has_same_name(one: str, other: str) -> bool:
    """Whether two folders or Hub ids end in the same name of a model."""
    names = (re.sub(r"/snapshots/\w+/?$", "", name).lower().rstrip("/") for name in (one, other))
    return len({modelscope.with_dots(re.split("/|--", name)[-1]) for name in names}) == 1


def read_local(name: str, revision: str | None) -> BaseModel | None:
    folder = local_folder(name, revision)
    if folder is None:
        return None
    if holds_adapter(folder) and not (folder / "config.json").exists():
        raise AdapterAsBaseError("it is an adapter, not a model")
    if folder == Path(name):
        return read_folder(folder, str(folder.absolute()))
    return read_folder(folder, name, revision=folder.name)


def read_loaded(name: str, revision: str | None, cache: Path | None) -> BaseModel:
    """The model that this process has loaded as `name`, from `cache` if that is not the usual one."""
    if os.path.isdir(name) and (local := read_local(name, None)):  # noqa: PTH112
        return local
    snapshot = hub.cached(name, revision, "config.json", cache) if revision else _only_weights(name, cache)
    if snapshot is None:
        raise ReadError("it is not a folder, and is not in the Hub cache (if you use cache_dir, set HF_HUB_CACHE too)")
    return read_folder(snapshot, str(snapshot.absolute())) if cache else read_folder(snapshot, name, snapshot.name)


def _only_weights(name: str, cache: Path | None) -> Path | None:
    """Recent transformers does not say which commit it loaded. That matters only if their weights differ."""
    weights = {
        snapshot: frozenset(map(os.path.realpath, {entry.path for entry in entries.values()}))
        for snapshot in (hub.snapshots(name, cache) if hub.is_id(name) else ())
        if (snapshot / "config.json").exists() and (entries := read_entries(snapshot))
    }
    if len(set(weights.values())) > 1:
        raise ReadError(
            f"the Hub cache has other weights for it at each of {some([path.name for path in weights])}, and which "
            "were loaded is not known (name the commit as `revision` in the LoraConfig)"
        )
    main = hub.cached(name, None, "config.json", cache)
    return main if main in weights or not weights else next(iter(weights))


def find_base(name: str, revision: str | None, recorded: BaseModel | None) -> BaseModel:
    """The model as a folder or a cache here has it, else as a manifest recorded it, else as the Hub describes it."""
    if (elsewhere := _SNAPSHOT.search(name.replace("\\", "/"))) and local_folder(name, None) is None:
        name, revision = elsewhere[1].replace("--", "/"), elsewhere[2]  # another machine's cache
        recorded = recorded and msgspec.structs.replace(recorded, id=name, revision=revision)
    local = read_local(name, revision := as_revision(revision))
    if local and local.modules and (recorded is None or local.has_all_shapes):
        return local
    # A commit is the Hub's, and ModelScope's copy of the model may be of another.
    mirrored = None if revision or os.path.isdir(name) else modelscope.cached(name)  # noqa: PTH112
    if mirrored and weights_files(mirrored):
        return read_folder(mirrored, str(mirrored))
    if recorded:
        return recorded
    if local and local.revision is None:
        raise ReadError("its folder does not hold a whole model: a weights file is missing")
    if not hub.is_id(name):
        raise ReadError("there is no such folder on this machine")
    try:
        snapshot = hub.fetch(name, revision, "config.json")
    except ReadError as error:
        raise ReadError(f"there is no such folder, and {error}") from error
    hub.fetch_present(name, snapshot, [*tokenizer_files.SMALL_FILES, "generation_config.json", *pooling.FILES])
    tensors = {key: Tensor(found.dtype, found.shape) for key, found in hub.fetch_tensors(name, snapshot).items()}
    return describe(snapshot, name, snapshot.name, tensors)


def read_starts(base: BaseModel, names: Collection[str], *, from_hub: bool = False) -> dict[str, Values]:
    """The first values of those of these tensors that are within reach. No weights file is downloaded.

    A tensor that the files have lost is given as NaN, which equals nothing.
    """
    if base.quantization:  # a quantizer may also rescale the layers that it leaves as floats
        names = [name for name in names if input_embedding({name: None}) or name.endswith("lm_head.weight")]
    folder = local_folder(base.id, base.revision)
    with contextlib.suppress(OSError, ReadError):
        if folder and (entries := read_entries(folder)):
            found = {name: read_start(entries[name], VALUES) for name in names if name in entries}
            lost = _lost(names, entries) if 2 * len(found) > len(names) else []  # or the layers have other names
            unequal = dict.fromkeys(lost, np.full(VALUES, np.nan, np.float32))
            return {name: values for name, values in found.items() if values is not None} | unequal
        if folder and from_hub and base.revision:
            tensors = hub.fetch_tensors(base.id, folder)
            known = [name for name in names if name in tensors and tensors[name].dtype in FLOAT_BYTES]
            chosen = random.Random(0).sample(known, min(len(known), _HUB_READS))
            sizes = [
                (tensors[n], min(VALUES, math.prod(tensors[n].shape)) * FLOAT_BYTES[tensors[n].dtype]) for n in chosen
            ]
            starts = hub.fetch_starts(base.id, folder, sizes)
            return {name: as_values(raw, tensors[name].dtype) for name, raw in zip(chosen, starts, strict=True)}
    return {}


def _lost(names: Collection[str], present: Collection[str]) -> list[str]:
    """A copy of a model may leave out a tied head or a vision encoder, and store its experts in another layout."""
    absent = (name for name in names if name not in present)
    return [name for name in absent if not (keys.is_tower(name) or "lm_head" in name or ".experts." in name)]
