"""What every reader of an untrusted file shares: its limits, and its way of reading JSON."""

import codecs
import errno
import json
from pathlib import Path
from typing import Any

from servable_lora.errors import ReadError, SystemReadError, UncheckedError

MAX_HEADER_BYTES = 100_000_000  # as in safetensors itself. It also bounds a JSON file and a pickle's index.
MAX_TENSORS = 500_000
MAX_NAME_LENGTH = 1000
MAX_NESTING = 64
MAX_JSON_VALUES = 2_000_000

_LFS_POINTER = b"version https://git-lfs"
_SYSTEM_FAULTS = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN),  # a disk or a network mount
    *(errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM),
}


class ByteOrderMarkError(ReadError):
    """A JSON file as some Windows editors save it, which engines and transformers do not read."""


def unreadable(path: Path, error: OSError) -> ReadError:
    kind = SystemReadError if error.errno in _SYSTEM_FAULTS else ReadError
    return kind(f"{path.name} cannot be read ({error.strerror or type(error).__name__})")


def folder_error(error: OSError) -> str:
    return f"The folder cannot be opened ({error.strerror})"


def refuse_placeholder(start: bytes, name: str) -> None:
    """Name what a download leaves in place of a file, given the file's first bytes."""
    if start.startswith(_LFS_POINTER):
        raise ReadError(f"{name} is a Git LFS pointer, not the file itself (run `git lfs pull`)")
    if start[:64].lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ReadError(f"{name} is a web page, not the file itself (download it with `hf download`)")


def refuse_many_tensors(number: int, name: str) -> None:
    if number > MAX_TENSORS:
        raise UncheckedError(f"{name} holds more than {MAX_TENSORS:,} tensors")


def refuse_large_json(raw: bytes, name: str) -> None:
    """A value can take 30 times as much memory as it has bytes."""
    if raw.count(b",") + raw.count(b"[") + raw.count(b"{") > MAX_JSON_VALUES:
        raise UncheckedError(f"{name} holds more than {MAX_JSON_VALUES:,} values")


def read_small(path: Path) -> bytes:
    """A file that is read whole."""
    if not path.is_file():  # opening a named pipe would wait for ever
        raise ReadError(f"{path.name} is missing, a broken link, or not a regular file")
    try:
        if path.stat().st_size > MAX_HEADER_BYTES:
            raise UncheckedError(f"{path.name} is larger than {MAX_HEADER_BYTES // 10**6} MB")
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error


def read_object(path: Path) -> dict[str, Any]:
    return decode_object(read_small(path), path.name)


def read_optional(path: Path) -> dict[str, Any]:
    """A JSON file that need not be there. Empty if it is missing or cannot be read."""
    try:
        return read_object(path)
    except ReadError:
        return {}


def decode_object(raw: bytes, name: str) -> dict[str, Any]:
    """As strict as vLLM and transformers, which read UTF-8 with the standard library."""
    refuse_placeholder(raw, name)
    refuse_large_json(raw, name)
    if raw.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ByteOrderMarkError(f"{name} starts with a byte-order mark (save it as plain UTF-8)")
    try:
        content = json.loads(raw.decode())
        if b"\\ud" in raw.lower():  # half of a surrogate pair is not text, and could not be written again
            json.dumps(content, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise ReadError(f"{name} is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise ReadError(f"{name} does not hold a JSON object")
    level: list[Any] = [content]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return content
    raise UncheckedError(f"{name} is nested more than {MAX_NESTING} levels deep")
