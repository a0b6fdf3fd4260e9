"""Reading a config and tensors from whatever a damaged folder still holds."""

import json
from pathlib import Path
from typing import Any

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import SAFETENSORS_FILE, Adapter
from servable_lora.artifacts.evidence import Repair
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
        repairs.append(Repair("given-config", f"Took the config from {given.name}."))
    if (encoding := json.detect_encoding(raw)) != "utf-8":
        raw = raw.decode(encoding, "replace").encode()
        repairs.append(Repair("byte-order-mark", "Wrote the config as plain UTF-8."))
    return decode_object(raw, CONFIG_FILE)


def read_tensors(
    folder: Path, adapter: Adapter, given_shards: Path | None, repairs: list[Repair]
) -> dict[str, LazyArray]:
    """The checkpoint's own shards are used if its weights are not whole, and others only if they are given."""
    source = shards.find(given_shards or folder)
    if given_shards and source is None:
        raise RefusalError(
            f"{given_shards.name} holds no shards.",
            "Pass the folder of one checkpoint, such as checkpoint-100, that has global_step*/ or .distcp files.",
        )
    file = adapter.weights_file or (adapter.misnamed and adapter.misnamed.file)
    try:
        found = _read_files(folder, file, adapter) if file else {}
    except ReadError:
        if source is None:
            raise
        found = {}
    if source and (given_shards or not _is_whole(found)):
        return _rebuilt(source, found, repairs)
    if found and file != SAFETENSORS_FILE:
        repairs.append(Repair("weights-file", f"Wrote the tensors of {file} as {SAFETENSORS_FILE}."))
    return found


def _read_files(folder: Path, file: str, adapter: Adapter) -> dict[str, LazyArray]:
    """A misnamed file may be one of several that an index lists."""
    indexes = (read_object(path).get("weight_map") for path in folder.glob("*.index.json") if adapter.misnamed)
    files = next((set(map(str, i.values())) for i in indexes if isinstance(i, dict) and file in i.values()), {file})
    if "-of-" in file and len(files) == 1 and not file.endswith("-of-00001" + Path(file).suffix):
        raise ReadError(f"{file} is one of several, and their index is missing")
    scanned = {key: tensor.max_abs for key, tensor in (adapter.tensors or {}).items()}
    return {
        key: LazyArray.in_file(entry, scanned.get(key))
        for name in sorted(files)
        for key, entry in read_header(folder / Path(name).name).items()
    }


def _is_whole(tensors: dict[str, LazyArray]) -> bool:
    lora = {parts: array for key, array in tensors.items() if (parts := keys.split_lora_key(names.saved_name(key)))}
    paired = all((path, letter, embedding) in lora for path, _, embedding in lora for letter in "AB")
    filled = all(0 not in array.shape for array in tensors.values())
    return bool(lora) and paired and filled and all(len(array.shape) > 1 for array in lora.values())


def _rebuilt(source: Path, found: dict[str, LazyArray], repairs: list[Repair]) -> dict[str, LazyArray]:
    rebuilt = shards.read(source)
    intact = {names.saved_name(key): array for key, array in found.items()}
    empty = {key for key, array in intact.items() if 0 in array.shape}
    compared = [k for k in intact if k in rebuilt and k not in empty and len(intact[k].shape) == len(rebuilt[k].shape)]
    unknown = [key for key in intact if key in empty and key not in rebuilt and keys.split_lora_key(key)]
    if differing := unknown or [key for key in compared if not intact[key].equals(rebuilt[key])]:
        raise RefusalError(
            f"{source.name} is from another step or run: its {keys.short(differing[0])} is not the one that was saved.",
            "Pass the checkpoint of the step at which the adapter was saved, or run fix on that checkpoint itself.",
        )
    checked = f"The {len(compared)} intact ones are equal." if compared else "There was no intact one to compare with."
    repairs.append(Repair("rebuild", f"Rebuilt {count(len(rebuilt), 'tensor')} from {source.name}. {checked}"))
    # A copy of a frozen embedding is in no shard, and the server uses the base model's.
    return {key: array for key, array in intact.items() if key not in empty or not keys.copied_module(key)} | rebuilt
