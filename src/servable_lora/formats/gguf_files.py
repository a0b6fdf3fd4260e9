"""Reading a GGUF file's settings and the list of its tensors, with the `gguf` package."""

import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from servable_lora.errors import ReadError, UsageError
from servable_lora.formats.small_files import MAX_JSON_VALUES, refuse_placeholder, unreadable

STOP_TOKENS_BY_NAME = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>"),
}
"""llama.cpp stops at these whatever the file says (src/llama-vocab.cpp, `special_eog_ids`)."""

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_ARRAY_START = struct.Struct("<IQ")  # the type of its items, and their number
_LENGTH = struct.Struct("<Q")


def stop_ids_in(setting: Callable[[str], Any]) -> set[int]:
    """Return the ids of the tokens that a GGUF file's settings name as the end of an answer."""
    ids = {setting(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")}
    ids.update(setting("tokenizer.ggml.eos_token_ids") or ())
    return ids - {None}


def parts_of(path: Path) -> list[Path]:
    """Return all the files of a model that is split, or else only this one."""
    match = _PART.fullmatch(path.name)
    if match is None:
        return [path]
    stem, total = match.groups()
    return [path.with_name(f"{stem}-{number:05}-of-{total}.gguf") for number in range(1, int(total) + 1)]


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.tensors: dict[str, tuple[Path, Any]] = {}
        """Each tensor's file, and its `gguf.ReaderTensor`."""
        readers = [(part, _open(part)) for part in parts_of(path) or [path]]
        for part, reader in readers:
            self.tensors |= {tensor.name: (part, tensor) for tensor in reader.tensors}
        self._reader = readers[0][1]

    def setting(self, name: str) -> Any:
        """Return a setting's value, or None if the file lacks it."""
        field = self._reader.get_field(name)
        if field is None:
            return None
        try:
            return self._reader.contents_of(field)
        except ValueError:
            raise ReadError(f"{name} in the GGUF file is not UTF-8 text") from None


def _open(path: Path) -> Any:
    if not path.is_file():
        raise ReadError(f"{path.name} is missing, a broken link, or not a regular file")
    reader_class = _quick_reader()
    try:
        with path.open("rb") as file:
            refuse_placeholder(file.read(64), path.name)
        return reader_class(path)
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise ReadError(f"{path.name} is truncated or is not a GGUF file ({str(error)[:200]})") from None


def _quick_reader() -> Any:
    try:
        import gguf
        import numpy as np
    except ImportError:
        raise UsageError("Reading GGUF needs the gguf package. Install servable-lora with its `gguf` extra.") from None

    array_type = gguf.GGUFValueType.ARRAY

    class QuickReader(gguf.GGUFReader):  # type: ignore[misc]
        """Keeps a list as its bytes. The package makes arrays of each item, which takes seconds for a vocabulary."""

        def _get_field_parts(self, start: int, raw_type: int) -> Any:
            if raw_type != array_type:
                return super()._get_field_parts(start, raw_type)
            if self.byte_order != "I":
                raise ValueError("it is for big-endian machines")

            rest = memoryview(self.data)[start:]
            item_type, number = _ARRAY_START.unpack_from(rest)
            if number > MAX_JSON_VALUES:
                raise ValueError(f"a list has more than {MAX_JSON_VALUES:,} items")
            size = _ARRAY_START.size
            if item_type == gguf.GGUFValueType.STRING:
                for _ in range(number):
                    size += _LENGTH.size + _LENGTH.unpack_from(rest, size)[0]
            else:
                size += number * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
            if size > len(rest):
                raise ValueError("a list does not end")
            return size, [self.data[start : start + size]], [0], [array_type]

        def contents_of(self, field: Any) -> Any:
            if field.types != [array_type]:
                return field.contents()

            raw = field.parts[-1].tobytes()
            item_type, number = _ARRAY_START.unpack_from(raw)
            end = _ARRAY_START.size
            if item_type != gguf.GGUFValueType.STRING:
                return np.frombuffer(raw, self.gguf_scalar_to_np[item_type], offset=end).tolist()
            texts = []
            for _ in range(number):
                start = end + _LENGTH.size
                end = start + _LENGTH.unpack_from(raw, end)[0]
                texts.append(raw[start:end].decode(errors="replace"))
            return texts

    return QuickReader
