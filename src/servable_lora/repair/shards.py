"""An adapter's tensors from a DeepSpeed or FSDP checkpoint. Only their own bytes are read."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from servable_lora.errors import ReadError
from servable_lora.formats.checkpoint_pickles import CheckpointUnpickler, read_pickle
from servable_lora.formats.pickles import read_archive
from servable_lora.formats.stored import FLOAT_BYTES, StoredTensor
from servable_lora.repair import arrays, names
from servable_lora.repair.arrays import Array, LazyArray


def find(folder: Path) -> Path | None:
    """The shards' own folder, given it or their checkpoint's."""
    if (folder / ".metadata").is_file() or any(folder.glob("*mp_rank_*_states.pt")):
        return folder
    if (folder / "latest").is_file():
        tag = (folder / "latest").read_text(errors="replace")[:200].strip()
        if re.fullmatch(r"\w[\w.-]*", tag) and (folder / tag).is_dir():
            return folder / tag
    found = [
        path for pattern in ("global_step*", "pytorch_model_fsdp_0") for path in folder.glob(pattern) if path.is_dir()
    ]
    return found[0] if len(found) == 1 else None


def read(folder: Path) -> dict[str, LazyArray]:
    """By the names that PEFT would have saved them under."""
    try:
        tensors = _fsdp(folder) if any(folder.glob("*.distcp")) or (folder / ".metadata").exists() else _zero(folder)
        for tensor in tensors.values():
            _ = tensor.summary  # reads it once, so that damage shows here
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise ReadError(
            f"{folder.name} is not laid out as a known checkpoint ({type(error).__name__}: {error})"
        ) from error
    if len(adapters := set(filter(None, map(names.adapter_name, tensors)))) > 1:
        raise ReadError(f"{folder.name} holds several trained adapters ({', '.join(sorted(adapters))})")
    return {names.saved_name(key): array for key, array in tensors.items()}


def _present(path: Path) -> Path:
    if not path.is_file():
        raise ReadError(f"{path.parent.name}/{path.name} is missing (every rank's file is needed, from every node)")
    return path


def _load(path: Path) -> Any:
    return read_archive(_present(path), CheckpointUnpickler)


def _model_state(path: Path) -> Any:
    if (state := _load(path))["mp_world_size"] != 1:
        raise ReadError(f"{path.parent.name} is from a run with model parallelism, which is not read")
    return state


def _zero(folder: Path) -> dict[str, LazyArray]:
    """As deepspeed/utils/zero_to_fp32.py reads it (0.18 to 0.20)."""
    if not any(folder.glob("zero_pp_rank_*_model_states.pt")):  # up to stage 2, this has the weights whole
        state = _model_state(folder / "mp_rank_00_model_states.pt")
        trained = [name for group in state["param_shapes"] for name in group]
        return {
            name: LazyArray.in_file(state["module"][name])
            for name in [*trained, *_frozen_lora(state["module"], trained)]
        }

    state = _model_state(folder / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    ranks = range(state["dp_world_size"])
    prefix = "bf16_" if any(folder.glob("bf16_zero_pp_rank_*")) else ""
    optimizers = (_load(folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt") for rank in ranks)
    flats = [optimizer["optimizer_state_dict"]["fp32_flat_groups"] for optimizer in optimizers]
    shapes = {name: shape for group in state["param_shapes"] for name, shape in group.items()}
    shares = [-(-math.prod(shape) // len(ranks)) for shape in shapes.values()]  # each rank's part, with its padding
    if any(sum(math.prod(group.shape) for group in groups) != sum(shares) for groups in flats):
        raise ReadError(f"the shards in {folder.name} do not add up to its parameters")

    tensors = {}
    for (name, shape), share, end in zip(shapes.items(), shares, itertools.accumulate(shares), strict=True):
        parts = [part for groups in flats for part in _span(groups, end - share, end)]
        # The optimizer keeps float32 copies. The model ran on them rounded to its own type.
        tensors[name] = _joined(parts, shape, state["module"][name])
    if frozen := _frozen_lora(state.get("frozen_param_shapes") or (), shapes):
        states = [_load(folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt") for rank in ranks]
        for name in frozen:
            parts = [each["frozen_param_fragments"][name] for each in states]
            tensors[name] = _joined(parts, state["frozen_param_shapes"][name], parts[0])
    return tensors


def _joined(parts: Sequence[StoredTensor], shape: tuple[int, ...], like: StoredTensor) -> LazyArray:
    def load() -> Array:
        padded = np.concatenate([arrays.read(part).ravel() for part in parts])
        return padded[: math.prod(shape)].reshape(shape).astype(arrays.dtype_of(like))

    return LazyArray(arrays.dtype_of(like), tuple(shape), load)


def _frozen_lora(candidates: Iterable[str], trained: Iterable[str]) -> list[str]:
    """The trained adapter's own LoRA weights that were not trained, as in LoRA-FA."""
    trained = set(trained)
    adapters = set(filter(None, map(names.adapter_name, trained)))
    return [name for name in candidates if name not in trained and names.adapter_name(name) in adapters]


def _span(groups: Sequence[StoredTensor], start: int, end: int) -> Iterable[StoredTensor]:
    """These elements of the flat groups, taken as one."""
    for group in groups:
        size, width = math.prod(group.shape), FLOAT_BYTES[group.dtype]
        if (first := max(start, 0)) < (last := min(end, size)):
            place = {"start": group.start + first * width, "end": group.start + last * width}
            yield msgspec.structs.replace(group, shape=(last - first,), **place)
        start, end = start - size, end - size


def _fsdp(folder: Path) -> dict[str, LazyArray]:
    """`.metadata` says where each piece of a tensor lies, and each piece is a `torch.save` of its own."""
    metadata = read_pickle(_present(folder / ".metadata")).state
    sizes = {key: item.state["size"] for key, item in metadata["state_dict_metadata"].items() if item.state}
    if any(map(names.adapter_name, sizes)):  # the whole model's state dict, and not only what PEFT would save
        sizes = {key: size for key, size in sizes.items() if names.adapter_name(key)}
    pieces: dict[str, dict[tuple[int, ...], StoredTensor]] = {key: {} for key in sizes}
    for index, place in ((index.state, place.state) for index, place in metadata["storage_data"].items()):
        if index["fqn"] in sizes:
            path = _present(folder / Path(place["relative_path"]).name)
            entry = read_archive(path, CheckpointUnpickler, place["offset"], place["length"])
            pieces[index["fqn"]][index["offset"]] = entry
    dtypes = {key: arrays.dtype_of([*found.values()][0]) for key, found in pieces.items()}  # noqa: RUF015
    return {
        key.removeprefix("model."): LazyArray(dtypes[key], size, functools.partial(_assembled, key, size, pieces[key]))
        for key, size in sizes.items()
    }


def _assembled(key: str, shape: tuple[int, ...], pieces: dict[tuple[int, ...], StoredTensor]) -> Array:
    if sum(math.prod(piece.shape) for piece in pieces.values()) != math.prod(shape):
        raise ReadError(f"the pieces of {key} do not add up to it")
    whole = np.zeros(shape, arrays.dtype_of(next(iter(pieces.values()))))
    for offset, piece in pieces.items():
        whole[tuple(slice(at, at + length) for at, length in zip(offset, piece.shape, strict=True))] = arrays.read(
            piece
        )
    return whole
