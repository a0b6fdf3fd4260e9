"""Reading what `torch.save` writes, without torch and without running anything that the file names."""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

from servable_lora.errors import ReadError, UncheckedError
from servable_lora.formats import small_files
from servable_lora.formats.stored import StoredTensor

MAX_INSTRUCTIONS = 4_000_000  # each can take 70 bytes of memory, and a tensor takes about 30 of them
MAX_ARGUMENTS = 64


class _Type(NamedTuple):
    name: str
    width: int


class _Storage(NamedTuple):
    type: _Type
    start: int
    size: int


_TYPES = {
    "torch.DoubleStorage": _Type("F64", 8),
    "torch.FloatStorage": _Type("F32", 4),
    "torch.HalfStorage": _Type("F16", 2),
    "torch.BFloat16Storage": _Type("BF16", 2),
    "torch.LongStorage": _Type("I64", 8),
    "torch.IntStorage": _Type("I32", 4),
    "torch.ShortStorage": _Type("I16", 2),
    "torch.CharStorage": _Type("I8", 1),
    "torch.ByteStorage": _Type("U8", 1),
    "torch.BoolStorage": _Type("BOOL", 1),
}
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # a zip member's mark, and the lengths of its name and its extra field


def read_state_dict(path: Path) -> dict[str, StoredTensor]:
    content = read_archive(path)
    if not isinstance(content, dict) or not all(type(k) is str and type(v) is StoredTensor for k, v in content.items()):
        raise ReadError(f"{path.name} does not hold a dictionary of tensors")
    small_files.refuse_many_tensors(len(content), path.name)
    return content


def read_archive(path: Path, reader: "type[Unpickler] | None" = None, start: int = 0, length: int | None = None) -> Any:
    """The saved object, with a `StoredTensor` for each tensor. With a `length`, the archive is a part of the file."""
    with path.open("rb") as whole:
        whole.seek(start)
        file = whole if length is None else io.BytesIO(whole.read(min(length, path.stat().st_size)))
        if file.read(1) == pickle.PROTO:
            raise UncheckedError(f"{path.name} is in the format that PyTorch wrote before 1.6")
        try:
            with zipfile.ZipFile(file) as archive:
                members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
                if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
                    raise UncheckedError(f"{path.name} has been compressed")
                if members["data.pkl"].file_size > small_files.MAX_HEADER_BYTES:
                    raise UncheckedError(f"{path.name} has an index above {small_files.MAX_HEADER_BYTES // 10**6} MB")
                if "byteorder" in members and archive.open(members["byteorder"]).read(8) != b"little":
                    raise UncheckedError(f"{path.name} was written on a big-endian machine")
                return (reader or Unpickler)(archive.read(members["data.pkl"]), path, file, members, start).load()
        except ReadError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise ReadError(f"{path.name} is truncated or was not written by torch.save ({error})") from error


def instructions(*names: str) -> dict[int, Callable[[Any], None]]:
    return {code: pickle._Unpickler.dispatch[code] for code in (getattr(pickle, name)[0] for name in names)}


class _Counted(dict[int, Callable[[Any], None]]):
    """A table of instructions that serves only so many."""

    left = MAX_INSTRUCTIONS
    name = ""

    def __getitem__(self, code: int) -> Callable[[Any], None]:
        self.left -= 1
        if self.left < 0:
            raise UncheckedError(f"{self.name} is a pickle of more than {MAX_INSTRUCTIONS:,} instructions")
        return super().__getitem__(code)


class Unpickler(pickle._Unpickler):
    """Python's own, not the C one, in which a few bytes can ask for gigabytes and no instruction can be replaced."""

    key_types: ClassVar[tuple[type, ...]] = (str, int, type(None))
    stack: list[Any]
    pop_mark: Callable[[], list[Any]]

    def __init__(
        self, index: bytes, path: Path, file: BinaryIO, members: dict[str, zipfile.ZipInfo], start: int
    ) -> None:
        super().__init__(io.BytesIO(index))
        vars(self)["dispatch"] = counted = _Counted(self.dispatch)
        counted.name = path.name
        self._path, self._file, self._members = path, file, members
        self._start, self._size = start, path.stat().st_size

    def find_class(self, module: str, name: str) -> object:
        allowed: dict[str, object] = {
            **_TYPES,
            "collections.OrderedDict": lambda: {},
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
        }
        if (found := allowed.get(f"{module}.{name}")) is not None:
            return found
        if module.partition(".")[0] in ("torch", "collections", "_codecs") or name in ("set", "bytearray", "complex"):
            raise UncheckedError(f"{self._path.name} holds more than plain tensors ({module}.{name})")
        raise ReadError(f"{self._path.name} would run {module}.{name} as it is loaded, which is refused")

    def persistent_load(self, reference: Any) -> _Storage:
        _, kind, key, *_ = reference
        if type(kind) is not _Type or type(key) is not str:
            raise ValueError("a storage is malformed")
        member = self._members[f"data/{key}"]
        self._file.seek(member.header_offset)
        mark, *lengths = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        start = self._start + self._file.tell() + sum(lengths)
        if mark != b"PK\3\4" or start + member.file_size > self._size:
            raise ValueError("a storage lies outside the file")
        return _Storage(kind, start, member.file_size)

    def _tensor(self, storage: Any, offset: Any, shape: Any, strides: Any, *_: object) -> StoredTensor:
        numbers = (offset, *shape, *strides)
        if type(storage) is not _Storage or len(numbers) > 64 or not all(type(n) is int and n >= 0 for n in numbers):
            raise ValueError("a tensor is malformed")
        width, size = storage.type.width, math.prod(shape)
        span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if size else 0
        if size and max(offset + span, size) * width > storage.size:
            raise ValueError("a tensor is larger than its storage")
        in_order = all(n == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape))
        start = storage.start + (offset * width if size else 0)
        view = tuple(strides) if size and not in_order else None
        return StoredTensor(self._path, storage.type.name, tuple(shape), start, start + span * width, view)

    def _call(self) -> None:
        arguments = self.stack.pop()
        if len(arguments) > MAX_ARGUMENTS:  # a call copies them, and the file can repeat it in a few bytes
            raise ValueError("a call has too many arguments")
        self.stack[-1] = self.stack[-1](*arguments)

    def _set_items(self, items: list[Any]) -> None:
        if not all(isinstance(key, self.key_types) for key in items[::2]):  # hashing nested tuples can take for ever
            raise ValueError("a key is not a name or a number")
        self.stack[-1].update(zip(items[::2], items[1::2], strict=True))

    # What protocol 2 needs for plain data: `torch.save` writes it, and `weights_only` reads no other.
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **instructions("PROTO", "STOP", "MARK", "GLOBAL", "BINPERSID", "NONE", "NEWTRUE", "NEWFALSE"),
        **instructions("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "EMPTY_DICT", "EMPTY_LIST"),
        **instructions("APPEND", "APPENDS", "EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
        **instructions("BINPUT", "LONG_BINPUT", "BINGET", "LONG_BINGET"),
        pickle.REDUCE[0]: _call,
        pickle.SETITEM[0]: lambda self: self._set_items([self.stack.pop(-2), self.stack.pop()]),
        pickle.SETITEMS[0]: lambda self: self._set_items(self.pop_mark()),
        pickle.BUILD[0]: lambda self: self.stack.pop(),  # the attributes of a state dict are of no use
    }
