"""Getting a draft out of whatever a folder still holds."""

import codecs
from pathlib import Path
from typing import Any

from servable_lora.errors import ReadError
from servable_lora.model import keys
from servable_lora.model.adapter import SAFETENSORS_FILE, Adapter
from servable_lora.model.config import CONFIG_FILE
from servable_lora.model.evidence import Repair
from servable_lora.model.files import decode_object, read_object, read_small
from servable_lora.model.headers import read_header
from servable_lora.repair import arrays, names, shards
from servable_lora.repair.arrays import Array
from servable_lora.repair.draft import RefusalError
from servable_lora.text import count

_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_fields(folder: Path, given: Path | None, repairs: list[Repair]) -> dict[str, Any]:
    if given is None and not (folder / CONFIG_FILE).exists():
        raise RefusalError(
            f"There is no {CONFIG_FILE}, and the tensors do not show lora_alpha.",
            "Give the run's config with --config. LoraConfig(...).save_pretrained(folder) writes one.",
        )
    raw = read_small(given or folder / CONFIG_FILE)
    if given:
        repairs.append(Repair("given-config", f"Took the config from {given.name}."))
    if encoding := next((name for mark, name in _MARKS.items() if raw.startswith(mark)), None):
        raw = raw.decode(encoding, "replace").encode()
        repairs.append(Repair("byte-order-mark", "Wrote the config as plain UTF-8."))
    return decode_object(raw, CONFIG_FILE)


def read_tensors(folder: Path, adapter: Adapter, given_shards: Path | None, repairs: list[Repair]) -> dict[str, Array]:
    """The checkpoint's own shards are used if its weights are not whole, and others only if they are given."""
    source = shards.find(given_shards or folder)
    if given_shards and source is None:
        raise RefusalError(
            f"{given_shards.name} holds no shards.", "Give a checkpoint with global_step*/ or .distcp files."
        )
    file = adapter.weights_file or (adapter.stray and adapter.stray.file)
    try:
        found = _read_files(folder, file, is_stray=adapter.weights_file is None) if file else {}
    except ReadError:
        if source is None:
            raise
        found = {}
    if source and (given_shards or not _is_whole(found)):
        return _rebuilt(source, found, repairs)
    if found and file != SAFETENSORS_FILE:
        repairs.append(Repair("weights-file", f"Wrote the tensors of {file} as {SAFETENSORS_FILE}."))
    return found


def _read_files(folder: Path, file: str, *, is_stray: bool) -> dict[str, Array]:
    """A stray file may be one of several that an index lists."""
    indexes = (read_object(path).get("weight_map") for path in folder.glob("*.index.json") if is_stray)
    files = next((set(map(str, i.values())) for i in indexes if isinstance(i, dict) and file in i.values()), {file})
    if "-of-" in file and len(files) == 1 and not file.endswith("-of-00001" + Path(file).suffix):
        raise ReadError(f"{file} is one of several, and their index is missing")
    return {
        key: arrays.read(entry)
        for name in sorted(files)
        for key, entry in read_header(folder / Path(name).name).items()
    }


def _is_whole(tensors: dict[str, Array]) -> bool:
    factors = {parts: array for key, array in tensors.items() if (parts := keys.split_factor(names.saved_name(key)))}
    paired = all((path, letter, embedding) in factors for path, _, embedding in factors for letter in "AB")
    return (
        bool(factors) and paired and all(a.size for a in tensors.values()) and all(a.ndim > 1 for a in factors.values())
    )


def _rebuilt(source: Path, found: dict[str, Array], repairs: list[Repair]) -> dict[str, Array]:
    rebuilt = shards.read(source)
    survivors = {names.saved_name(key): array for key, array in found.items()}
    compared = [
        key for key, array in survivors.items() if key in rebuilt and array.size and array.ndim == rebuilt[key].ndim
    ]
    strangers = [key for key in survivors if key not in rebuilt and keys.split_factor(key) and not survivors[key].size]
    if differing := strangers or [key for key in compared if not arrays.same(survivors[key], rebuilt[key])]:
        raise RefusalError(
            f"{source.name} is from another step or run: its {keys.short(differing[0])} is not the one that was saved.",
            "Give the checkpoint of the step at which the adapter was saved, or run fix on that checkpoint itself.",
        )
    checked = f"The {len(compared)} that had survived are equal." if compared else "None had survived to compare with."
    repairs.append(Repair("rebuild", f"Rebuilt {count(len(rebuilt), 'tensor')} from {source.name}. {checked}"))
    # A copy of a frozen embedding is in no shard, and vLLM takes the base's.
    return {key: array for key, array in survivors.items() if array.size or not keys.copied_module(key)} | rebuilt
