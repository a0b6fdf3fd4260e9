"""Listing the tensors of a weights file, without reading their values."""

from pathlib import Path
from typing import BinaryIO

import msgspec
from safetensors import SafetensorError, safe_open

from servable_lora.errors import ReadError, UncheckedError
from servable_lora.formats import small_files
from servable_lora.formats.stored import StoredTensor


class _Record(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Return the file's tensors. As in vLLM, the file's name decides its format."""
    try:
        if not path.is_file():  # opening a named pipe would wait for ever
            raise ReadError(f"{path.name} is missing, a broken link, or not a regular file")
        with path.open("rb") as file:
            small_files.refuse_placeholder(file.read(64), path.name)
            is_pickle = path.suffix in (".bin", ".pt")
            entries = _read_pickle(path) if is_pickle else _read_safetensors(path, file)
    except OSError as error:
        raise small_files.unreadable(path, error) from error

    longest_name = max(map(len, entries), default=0)
    if longest_name > small_files.MAX_NAME_LENGTH:
        raise UncheckedError(f"{path.name} has a tensor name of more than {small_files.MAX_NAME_LENGTH:,} characters")
    return entries


def _read_pickle(path: Path) -> dict[str, StoredTensor]:
    from servable_lora.formats.pickles import read_state_dict  # few files need it

    return read_state_dict(path)


def _read_safetensors(path: Path, file: BinaryIO) -> dict[str, StoredTensor]:
    file.seek(0)
    start = file.read(8)
    length = int.from_bytes(start, "little")
    header = b""
    if length <= small_files.MAX_HEADER_BYTES:
        header = file.read(length)

    if start.startswith(b"PK\3\4") and not header.startswith(b"{"):
        raise ReadError(f"{path.name} is a PyTorch pickle under a safetensors name (rename it to end in .bin)")
    small_files.refuse_many_tensors(header.count(b'"data_offsets"'), path.name)

    try:
        with safe_open(path, framework="numpy"):  # the check that vLLM makes: a sound header that covers the file
            pass
        return _decode_header(path, header, data_start=8 + length)
    except (SafetensorError, msgspec.DecodeError) as error:
        raise ReadError(f"{path.name} is truncated or is not a safetensors file ({error})") from error


def _decode_header(path: Path, header: bytes, data_start: int) -> dict[str, StoredTensor]:
    raw_records = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
    raw_records.pop("__metadata__", None)

    decoder = msgspec.json.Decoder(_Record)
    entries = {}
    for name, raw in raw_records.items():
        record = decoder.decode(raw)
        start, end = record.data_offsets
        entries[name] = StoredTensor(path, record.dtype, record.shape, data_start + start, data_start + end)
    return entries
