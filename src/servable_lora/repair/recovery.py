"""Read a config and tensors from whatever a damaged folder still holds."""

import json
from pathlib import Path
from typing import Any

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import SAFETENSORS_FILE, Adapter
from servable_lora.artifacts.evidence import Repair, RepairKind
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.errors import ReadError, RefusalError
from servable_lora.formats.headers import read_header
from servable_lora.formats.small_files import decode_object, read_object, read_small
from servable_lora.repair import names, shards
from servable_lora.repair.arrays import LazyArray
from servable_lora.text import count


def read_fields(folder: Path, given: Path | None, repairs: list[Repair]) -> dict[str, Any]:
    if given is None and not (folder / CONFIG_FILE).exists():
        raise RefusalError(
            f"There is no {CONFIG_FILE}, and the tensors do not show lora_alpha.",
            "Pass the run's config with --config. LoraConfig(...).save_pretrained(folder) writes one.",
        )

    raw = read_small(given or folder / CONFIG_FILE)
    if given:
        repairs.append(Repair(RepairKind.GIVEN_CONFIG.value, f"Took the config from {given.name}."))
    encoding = json.detect_encoding(raw)
    if encoding != "utf-8":
        raw = raw.decode(encoding, "replace").encode()
        repairs.append(Repair(RepairKind.BYTE_ORDER_MARK.value, "Wrote the config as plain UTF-8."))
    return decode_object(raw, CONFIG_FILE)


def read_tensors(
    folder: Path, adapter: Adapter, given_shards: Path | None, repairs: list[Repair]
) -> dict[str, LazyArray]:
    """Return the adapter's tensors, from its weights file or from shards.

    The checkpoint's own shards are used if its weights are not whole. Other shards are used only if they are given.
    """
    source = shards.find(given_shards or folder)
    if given_shards and source is None:
        raise RefusalError(
            f"{given_shards.name} holds no shards.",
            "Pass the folder of one checkpoint, such as checkpoint-100, that has global_step*/ or .distcp files.",
        )

    file = adapter.weights_file
    if not file and adapter.misnamed:
        file = adapter.misnamed.file
    saved = {}
    if file:
        try:
            saved = _read_files(folder, file, adapter)
        except ReadError:
            if source is None:
                raise

    if source and (given_shards or not _is_whole(saved)):
        return _rebuilt(source, saved, repairs)
    if saved and file != SAFETENSORS_FILE:
        repairs.append(Repair(RepairKind.WEIGHTS_FILE.value, f"Wrote the tensors of {file} as {SAFETENSORS_FILE}."))
    return saved


def _read_files(folder: Path, file: str, adapter: Adapter) -> dict[str, LazyArray]:
    """Return the tensors of `file`. A misnamed file may be one of several that an index lists, and all are read."""
    files = {file}
    if adapter.misnamed:
        files = _files_listed_with(folder, file)
    is_one_of_several = "-of-" in file and not file.endswith("-of-00001" + Path(file).suffix)
    if is_one_of_several and len(files) == 1:
        raise ReadError(f"{file} is one of several, and their index is missing")

    known_max_abs = {key: tensor.max_abs for key, tensor in (adapter.tensors or {}).items()}
    tensors = {}
    for name in sorted(files):
        for key, entry in read_header(folder / Path(name).name).items():
            tensors[key] = LazyArray.in_file(entry, known_max_abs.get(key))
    return tensors


def _files_listed_with(folder: Path, file: str) -> set[str]:
    """Return all files of the first index that lists `file`, or only `file` if no index does."""
    for path in folder.glob("*.index.json"):
        weight_map = read_object(path).get("weight_map")
        if isinstance(weight_map, dict) and file in weight_map.values():
            return {str(name) for name in weight_map.values()}
    return {file}


def _is_whole(tensors: dict[str, LazyArray]) -> bool:
    lora = {}
    for key, array in tensors.items():
        parts = keys.split_lora_key(names.saved_name(key))
        if parts:
            lora[parts] = array
    if not lora:
        return False

    all_paired = all((path, "A", embedding) in lora and (path, "B", embedding) in lora for path, _, embedding in lora)
    any_empty = any(0 in array.shape for array in tensors.values())
    any_flat = any(len(array.shape) <= 1 for array in lora.values())
    return all_paired and not any_empty and not any_flat


def _rebuilt(source: Path, saved: dict[str, LazyArray], repairs: list[Repair]) -> dict[str, LazyArray]:
    """Return the saved tensors with those from the shards in their place. Refuse shards that disagree with them."""
    rebuilt = shards.read(source)
    saved = {names.saved_name(key): array for key, array in saved.items()}
    empty = {key for key, array in saved.items() if 0 in array.shape}

    intact = []
    not_in_shards = []
    for key, array in saved.items():
        if key in empty:
            if key not in rebuilt and keys.split_lora_key(key):
                not_in_shards.append(key)
        elif key in rebuilt and len(array.shape) == len(rebuilt[key].shape):
            intact.append(key)

    differing = not_in_shards or [key for key in intact if not saved[key].equals(rebuilt[key])]
    if differing:
        raise RefusalError(
            f"{source.name} is from another step or run: its {keys.short(differing[0])} is not the one that was saved.",
            "Pass the checkpoint of the step at which the adapter was saved, or run fix on that checkpoint itself.",
        )

    checked = f"The {len(intact)} intact ones are equal." if intact else "There was no intact one to compare with."
    repairs.append(
        Repair(RepairKind.REBUILD.value, f"Rebuilt {count(len(rebuilt), 'tensor')} from {source.name}. {checked}")
    )

    # A copy of a frozen embedding is in no shard, and the server uses the base model's.
    empty_copies = {key for key in empty if keys.copied_module(key)}
    kept = {key: array for key, array in saved.items() if key not in empty_copies}
    return kept | rebuilt
