"""Read an adapter's tensors from a DeepSpeed or FSDP checkpoint, without reading the bytes of other tensors."""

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
    """Return the folder that holds the shards. `folder` is either that folder or the checkpoint's."""
    if (folder / ".metadata").is_file() or any(folder.glob("*mp_rank_*_states.pt")):
        return folder
    if (folder / "latest").is_file():
        tag = (folder / "latest").read_text(errors="replace")[:200].strip()
        if re.fullmatch(r"\w[\w.-]*", tag) and (folder / tag).is_dir():
            return folder / tag

    candidates: list[Path] = []
    for pattern in ("global_step*", "pytorch_model_fsdp_0"):
        candidates += [path for path in folder.glob(pattern) if path.is_dir()]
    return candidates[0] if len(candidates) == 1 else None


def read(folder: Path) -> dict[str, LazyArray]:
    """Return the adapter's tensors, by the names that PEFT would have saved them under."""
    try:
        is_fsdp = any(folder.glob("*.distcp")) or (folder / ".metadata").exists()
        tensors = _fsdp(folder) if is_fsdp else _zero(folder)
        for tensor in tensors.values():
            _ = tensor.summary  # reads it once, so that damage shows here
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise ReadError(
            f"{folder.name} is not laid out as a known checkpoint ({type(error).__name__}: {error})"
        ) from error

    adapters = names.adapter_names(tensors)
    if len(adapters) > 1:
        raise ReadError(f"{folder.name} holds several trained adapters ({', '.join(sorted(adapters))})")
    return {names.saved_name(key): array for key, array in tensors.items()}


def _present(path: Path) -> Path:
    if not path.is_file():
        raise ReadError(f"{path.parent.name}/{path.name} is missing (every rank's file is needed, from every node)")
    return path


def _load(path: Path) -> Any:
    return read_archive(_present(path), CheckpointUnpickler)


def _model_state(path: Path) -> Any:
    state = _load(path)
    if state["mp_world_size"] != 1:
        raise ReadError(f"{path.parent.name} is from a run with model parallelism, which is not read")
    return state


def _zero(folder: Path) -> dict[str, LazyArray]:
    """Read a DeepSpeed checkpoint as deepspeed/utils/zero_to_fp32.py does (0.18 to 0.20)."""
    if any(folder.glob("zero_pp_rank_*_model_states.pt")):
        return _zero_stage_3(folder)

    state = _model_state(folder / "mp_rank_00_model_states.pt")  # up to stage 2, this has the weights whole
    trained = [name for group in state["param_shapes"] for name in group]
    frozen = _frozen_lora(state["module"], trained)
    return {name: LazyArray.in_file(state["module"][name]) for name in [*trained, *frozen]}


def _zero_stage_3(folder: Path) -> dict[str, LazyArray]:
    state = _model_state(folder / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    ranks = range(state["dp_world_size"])
    prefix = "bf16_" if any(folder.glob("bf16_zero_pp_rank_*")) else ""
    groups_by_rank = []
    for rank in ranks:
        optimizer = _load(folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        groups_by_rank.append(optimizer["optimizer_state_dict"]["fp32_flat_groups"])

    shapes = {name: shape for group in state["param_shapes"] for name, shape in group.items()}
    shares = [-(-math.prod(shape) // len(ranks)) for shape in shapes.values()]  # each rank's part, with its padding
    for groups in groups_by_rank:
        if sum(math.prod(group.shape) for group in groups) != sum(shares):
            raise ReadError(f"the shards in {folder.name} do not add up to its parameters")

    tensors = {}
    for (name, shape), share, end in zip(shapes.items(), shares, itertools.accumulate(shares), strict=True):
        parts = [part for groups in groups_by_rank for part in _span(groups, end - share, end)]
        # The optimizer keeps float32 copies. The model ran on them rounded to its own type.
        tensors[name] = _joined(parts, shape, state["module"][name])

    frozen = _frozen_lora(state.get("frozen_param_shapes") or (), shapes)
    if frozen:
        rank_states = [_load(folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt") for rank in ranks]
        for name in frozen:
            parts = [rank_state["frozen_param_fragments"][name] for rank_state in rank_states]
            tensors[name] = _joined(parts, state["frozen_param_shapes"][name], parts[0])
    return tensors


def _joined(parts: Sequence[StoredTensor], shape: tuple[int, ...], like: StoredTensor) -> LazyArray:
    def load() -> Array:
        padded = np.concatenate([arrays.read(part).ravel() for part in parts])
        return padded[: math.prod(shape)].reshape(shape).astype(arrays.dtype_of(like))

    return LazyArray(arrays.dtype_of(like), tuple(shape), load)


def _frozen_lora(candidates: Iterable[str], trained: Iterable[str]) -> list[str]:
    """Return the names of the trained adapter's own LoRA weights that were not trained, as in LoRA-FA."""
    trained = set(trained)
    adapters = names.adapter_names(trained)
    return [name for name in candidates if name not in trained and names.adapter_name(name) in adapters]


def _span(groups: Sequence[StoredTensor], start: int, end: int) -> Iterable[StoredTensor]:
    """Yield the pieces that hold the elements from `start` to `end`, counted as if the flat groups were one array."""
    for group in groups:
        size = math.prod(group.shape)
        width = FLOAT_BYTES[group.dtype]
        first = max(start, 0)
        last = min(end, size)
        if first < last:
            yield msgspec.structs.replace(
                group, shape=(last - first,), start=group.start + first * width, end=group.start + last * width
            )
        start -= size
        end -= size


def _fsdp(folder: Path) -> dict[str, LazyArray]:
    """Read an FSDP checkpoint.

    `.metadata` says where each piece of a tensor lies, and each piece is a `torch.save` of its own.
    """
    metadata = read_pickle(_present(folder / ".metadata")).state
    sizes = {key: item.state["size"] for key, item in metadata["state_dict_metadata"].items() if item.state}
    if any(map(names.adapter_name, sizes)):  # the whole model's state dict, and not only what PEFT would save
        sizes = {key: size for key, size in sizes.items() if names.adapter_name(key)}

    pieces: dict[str, dict[tuple[int, ...], StoredTensor]] = {key: {} for key in sizes}
    for pickled_index, pickled_place in metadata["storage_data"].items():
        index = pickled_index.state
        place = pickled_place.state
        if index["fqn"] in sizes:
            path = _present(folder / Path(place["relative_path"]).name)
            entry = read_archive(path, CheckpointUnpickler, place["offset"], place["length"])
            pieces[index["fqn"]][index["offset"]] = entry

    tensors = {}
    for key, size in sizes.items():
        entries = list(pieces[key].values())
        dtype = arrays.dtype_of(entries[0])  # `read` reports the IndexError if there is no piece
        load = functools.partial(_assembled, key, size, pieces[key])
        tensors[key.removeprefix("model.")] = LazyArray(dtype, size, load)
    return tensors


def _assembled(key: str, shape: tuple[int, ...], pieces: dict[tuple[int, ...], StoredTensor]) -> Array:
    if sum(math.prod(piece.shape) for piece in pieces.values()) != math.prod(shape):
        raise ReadError(f"the pieces of {key} do not add up to it")

    first_piece = next(iter(pieces.values()))
    whole = np.zeros(shape, arrays.dtype_of(first_piece))
    for offset, piece in pieces.items():
        values = arrays.read(piece)
        region = tuple(slice(start, start + length) for start, length in zip(offset, piece.shape, strict=True))
        whole[region] = values
        del values  # so that only one piece is in memory at a time
    return whole
