"""The limits and the JSON reader that all readers of untrusted files share."""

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
    """A JSON file starts with a byte-order mark. Some Windows editors add one; engines and transformers refuse it."""


def unreadable(path: Path, error: OSError) -> ReadError:
    kind = SystemReadError if error.errno in _SYSTEM_FAULTS else ReadError
    reason = error.strerror or type(error).__name__
    return kind(f"{path.name} cannot be read ({reason})")


def folder_error(error: OSError) -> str:
    return f"The folder cannot be opened ({error.strerror})"


def refuse_placeholder(start: bytes, name: str) -> None:
    """Raise `ReadError` if a file's first bytes show that a download has left something else in its place."""
    if start.startswith(_LFS_POINTER):
        raise ReadError(f"{name} is a Git LFS pointer, not the file itself (run `git lfs pull`)")
    if start[:64].lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ReadError(f"{name} is a web page, not the file itself (download it with `hf download`)")


def refuse_many_tensors(number: int, name: str) -> None:
    if number > MAX_TENSORS:
        raise UncheckedError(f"{name} holds more than {MAX_TENSORS:,} tensors")


def refuse_large_json(raw: bytes, name: str) -> None:
    """Refuse JSON with too many values. Once decoded, a value can take 30 times as much memory as it has bytes."""
    value_count = raw.count(b",") + raw.count(b"[") + raw.count(b"{")
    if value_count > MAX_JSON_VALUES:
        raise UncheckedError(f"{name} holds more than {MAX_JSON_VALUES:,} values")


def read_small(path: Path) -> bytes:
    """Return the whole content of a regular file, unless it is too large."""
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
    """Return the object in a JSON file, or an empty one if the file is missing or cannot be read."""
    try:
        return read_object(path)
    except ReadError:
        return {}


def decode_object(raw: bytes, name: str) -> dict[str, Any]:
    """Decode a JSON object as strictly as vLLM and transformers, which read UTF-8 with the standard library."""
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
    _refuse_deep_nesting(content, name)
    return content


def _refuse_deep_nesting(content: dict[str, Any], name: str) -> None:
    level: list[dict[str, Any] | list[Any]] = [content]
    for _ in range(MAX_NESTING):
        next_level = []
        for container in level:
            children = container.values() if isinstance(container, dict) else container
            for child in children:
                if isinstance(child, dict | list):
                    next_level.append(child)
        if not next_level:
            return
        level = next_level
    raise UncheckedError(f"{name} is nested more than {MAX_NESTING} levels deep")
