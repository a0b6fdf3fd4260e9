"""Finding a base model: a folder, the Hub cache, a manifest, or the Hub's metadata."""

import contextlib
import math
import os
import random
import re
from collections.abc import Collection, Mapping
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
from servable_lora.formats.stored import FLOAT_BYTES, StoredTensor, Values, as_values, read_start
from servable_lora.storage import hub, modelscope
from servable_lora.text import some

_HUB_READS = 64  # each is a request
_SNAPSHOT = re.compile(r"models--(\w[\w.-]*)/snapshots/([0-9a-f]{40})/?$")


class AdapterAsBaseError(ReadError):
    """What was named as the base model is an adapter."""


def as_revision(named: str | None) -> str | None:
    if named == "unsloth":  # Unsloth writes its name there, and there is no such branch
        return None
    return named


def local_folder(name: str, revision: str | None) -> Path | None:
    """Return the folder that holds the model on this machine: `name` itself, or its snapshot in the Hub cache."""
    if os.path.isdir(name):  # noqa: PTH112 - unlike `Path.is_dir`, it is False for a path that may not be entered
        return Path(name)
    return hub.cached(name, revision, "config.json")


def whole_snapshot(base: BaseModel) -> Path | None:
    """Return the snapshot of a model from the Hub, if the cache has every file that a server needs to start on it."""
    if not base.revision:
        return None
    folder = hub.cached(base.id, base.revision, "config.json")
    if folder is None:
        return None

    try:
        config = read_object(folder / "config.json")
        has_weights = bool(weights_files(folder))
    except ReadError:
        return None

    needed = [("tokenizer_config.json",), tokenizer_files.VOCABULARIES]  # one file of each group
    is_multimodal = "vision_config" in config or "audio_config" in config
    if is_multimodal:
        needed.append(("preprocessor_config.json", "processor_config.json"))
    for names in needed:
        if not any((folder / name).is_file() for name in names):
            return None
    return folder.absolute() if has_weights else None


def may_exist(name: str) -> bool:
    """Whether `find_base` has anywhere to look for a model of this name."""
    if os.path.isdir(name) or hub.is_id(name):  # noqa: PTH112
        return True
    return bool(_SNAPSHOT.search(name.replace("\\", "/")) or modelscope.cached(name))


def has_same_name(one: str, other: str) -> bool:
    """Whether two folders or Hub ids end in the same model name."""
    return _model_name(one) == _model_name(other)


def _model_name(folder_or_id: str) -> str:
    repository = re.sub(r"/snapshots/\w+/?$", "", folder_or_id).lower().rstrip("/")
    last_part = re.split("/|--", repository)[-1]
    return modelscope.with_dots(last_part)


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
    """Read the model that this process has loaded as `name`. `cache` is its Hub cache, if that is not the usual one."""
    if os.path.isdir(name):  # noqa: PTH112
        local = read_local(name, None)
        if local:
            return local

    snapshot = hub.cached(name, revision, "config.json", cache) if revision else _only_weights(name, cache)
    if snapshot is None:
        raise ReadError("it is not a folder, and is not in the Hub cache (if you use cache_dir, set HF_HUB_CACHE too)")
    if cache:
        return read_folder(snapshot, str(snapshot.absolute()))
    return read_folder(snapshot, name, snapshot.name)


def _only_weights(name: str, cache: Path | None) -> Path | None:
    """Return a snapshot of the model, provided that all its snapshots with weights have the same ones.

    Recent versions of transformers do not say which commit they loaded. That matters only if the weights differ.
    """
    weights = _weights_by_snapshot(name, cache)
    if len(set(weights.values())) > 1:
        raise ReadError(
            f"the Hub cache has other weights for it at each of {some([path.name for path in weights])}, and which "
            "were loaded is not known (name the commit as `revision` in the LoraConfig)"
        )

    main = hub.cached(name, None, "config.json", cache)
    if main in weights or not weights:
        return main
    return next(iter(weights))


def _weights_by_snapshot(name: str, cache: Path | None) -> dict[Path, frozenset[str]]:
    """Return the real paths of the weights files, for each cached snapshot that holds the whole model."""
    if not hub.is_id(name):
        return {}

    weights = {}
    for snapshot in hub.snapshots(name, cache):
        if not (snapshot / "config.json").exists():
            continue
        files = {entry.path for entry in read_entries(snapshot).values()}
        if files:
            weights[snapshot] = frozenset(os.path.realpath(file) for file in files)
    return weights


def find_base(name: str, revision: str | None, recorded: BaseModel | None) -> BaseModel:
    """Describe the model from the first source that has it.

    The sources are a folder or a cache on this machine, then what a manifest has `recorded`, then the Hub.
    """
    snapshot_path = _SNAPSHOT.search(name.replace("\\", "/"))
    if snapshot_path and local_folder(name, None) is None:  # the path is in another machine's cache
        name = snapshot_path[1].replace("--", "/")
        revision = snapshot_path[2]
        if recorded:
            recorded = msgspec.structs.replace(recorded, id=name, revision=revision)

    revision = as_revision(revision)
    local = read_local(name, revision)
    if local and local.modules and (recorded is None or local.has_all_shapes):
        return local

    # A revision is one of the Hub's commits, and ModelScope's copy of the model may be of another commit.
    if not revision and not os.path.isdir(name):  # noqa: PTH112
        mirrored = modelscope.cached(name)
        if mirrored and weights_files(mirrored):
            return read_folder(mirrored, str(mirrored))

    if recorded:
        return recorded
    if local and local.revision is None:
        raise ReadError("its folder does not hold a whole model: a weights file is missing")
    if not hub.is_id(name):
        raise ReadError("there is no such folder on this machine")
    return _describe_from_hub(name, revision)


def _describe_from_hub(name: str, revision: str | None) -> BaseModel:
    try:
        snapshot = hub.fetch(name, revision, "config.json")
    except ReadError as error:
        raise ReadError(f"there is no such folder, and {error}") from error

    hub.fetch_present(name, snapshot, [*tokenizer_files.SMALL_FILES, "generation_config.json", *pooling.FILES])
    remote_tensors = hub.fetch_tensors(name, snapshot)
    tensors = {key: Tensor(remote.dtype, remote.shape) for key, remote in remote_tensors.items()}
    return describe(snapshot, name, snapshot.name, tensors)


def read_starts(base: BaseModel, names: Collection[str], *, from_hub: bool = False) -> dict[str, Values]:
    """Return the first values of each named tensor that can be reached. No weights file is downloaded.

    A tensor that the files have lost is given as NaN, which equals nothing.
    """
    if base.quantization:  # a quantizer may also rescale the layers that it leaves as floats
        names = [name for name in names if input_embedding({name: None}) or name.endswith("lm_head.weight")]

    folder = local_folder(base.id, base.revision)
    if folder is None:
        return {}

    with contextlib.suppress(OSError, ReadError):
        entries = read_entries(folder)
        if entries:
            return _starts_from_files(entries, names)
        if from_hub and base.revision:
            return _starts_from_hub(base.id, folder, names)
    return {}


def _starts_from_files(entries: Mapping[str, StoredTensor], names: Collection[str]) -> dict[str, Values]:
    present = {name: read_start(entries[name], VALUES) for name in names if name in entries}
    starts = {name: values for name, values in present.items() if values is not None}

    has_most_names = 2 * len(present) > len(names)
    if has_most_names:  # otherwise the layers have other names, and are not lost
        starts |= dict.fromkeys(_lost(names, entries), np.full(VALUES, np.nan, np.float32))
    return starts


def _starts_from_hub(model_id: str, snapshot: Path, names: Collection[str]) -> dict[str, Values]:
    tensors = hub.fetch_tensors(model_id, snapshot)
    readable = [name for name in names if name in tensors and tensors[name].dtype in FLOAT_BYTES]
    chosen = random.Random(0).sample(readable, min(len(readable), _HUB_READS))

    sizes = []
    for name in chosen:
        tensor = tensors[name]
        value_count = min(VALUES, math.prod(tensor.shape))
        sizes.append((tensor, value_count * FLOAT_BYTES[tensor.dtype]))

    starts = hub.fetch_starts(model_id, snapshot, sizes)
    return {name: as_values(raw, tensors[name].dtype) for name, raw in zip(chosen, starts, strict=True)}


def _lost(names: Collection[str], present: Collection[str]) -> list[str]:
    """Return the names that are not `present`, and that every copy of the model should have.

    A copy may leave out a tied head or a vision encoder, and may store its experts in another layout.
    """
    lost = []
    for name in names:
        if name in present:
            continue
        may_be_absent = keys.is_tower(name) or "lm_head" in name or ".experts." in name
        if not may_be_absent:
            lost.append(name)
    return lost
