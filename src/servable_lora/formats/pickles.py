"""Reading what `torch.save` writes, without torch and without running anything that the file names."""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable, Sequence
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
    content: dict[str, StoredTensor] = read_archive(path)
    if not _is_state_dict(content):
        raise ReadError(f"{path.name} does not hold a dictionary of tensors")
    small_files.refuse_many_tensors(len(content), path.name)
    return content


def _is_state_dict(content: object) -> bool:
    if not isinstance(content, dict):
        return False
    return all(type(name) is str and type(tensor) is StoredTensor for name, tensor in content.items())


def read_archive(path: Path, reader: "type[Unpickler] | None" = None, start: int = 0, length: int | None = None) -> Any:
    """Return the saved object, with a `StoredTensor` in place of each tensor.

    If `length` is given, the archive is only that many bytes of the file, from `start`.
    """
    with path.open("rb") as whole:
        whole.seek(start)
        file: BinaryIO = whole
        if length is not None:
            file = io.BytesIO(whole.read(min(length, path.stat().st_size)))
        if file.read(1) == pickle.PROTO:
            raise UncheckedError(f"{path.name} is in the format that PyTorch wrote before 1.6")

        try:
            with zipfile.ZipFile(file) as archive:
                members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
                _refuse_unsupported(archive, members, path.name)
                index = archive.read(members["data.pkl"])
                unpickler_class = reader or Unpickler
                return unpickler_class(index, path, file, members, start).load()
        except ReadError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise ReadError(f"{path.name} is truncated or was not written by torch.save ({error})") from error


def _refuse_unsupported(archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo], name: str) -> None:
    if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
        raise UncheckedError(f"{name} has been compressed")
    if members["data.pkl"].file_size > small_files.MAX_HEADER_BYTES:
        raise UncheckedError(f"{name} has an index above {small_files.MAX_HEADER_BYTES // 10**6} MB")
    if "byteorder" in members and archive.open(members["byteorder"]).read(8) != b"little":
        raise UncheckedError(f"{name} was written on a big-endian machine")


def instructions(*names: str) -> dict[int, Callable[[Any], None]]:
    """Return Python's own handlers for these pickle instructions, by opcode."""
    codes = [getattr(pickle, name)[0] for name in names]
    return {code: pickle._Unpickler.dispatch[code] for code in codes}


class _Counted(dict[int, Callable[[Any], None]]):
    """A table of instruction handlers that raises an error after `MAX_INSTRUCTIONS` look-ups."""

    left = MAX_INSTRUCTIONS
    name = ""

    def __getitem__(self, code: int) -> Callable[[Any], None]:
        self.left -= 1
        if self.left < 0:
            raise UncheckedError(f"{self.name} is a pickle of more than {MAX_INSTRUCTIONS:,} instructions")
        return super().__getitem__(code)


class Unpickler(pickle._Unpickler):
    """An unpickler that accepts only plain data and tensors.

    It extends the unpickler that is written in Python. In the C one, a few bytes can ask for gigabytes, and no
    instruction can be replaced.
    """

    key_types: ClassVar[tuple[type, ...]] = (str, int, type(None))
    stack: list[Any]
    pop_mark: Callable[[], list[Any]]

    def __init__(
        self, index: bytes, path: Path, file: BinaryIO, members: dict[str, zipfile.ZipInfo], start: int
    ) -> None:
        super().__init__(io.BytesIO(index))
        counted = _Counted(self.dispatch)
        counted.name = path.name
        vars(self)["dispatch"] = counted

        self._path = path
        self._file = file
        self._members = members
        self._start = start
        self._size = path.stat().st_size

    def find_class(self, module: str, name: str) -> object:
        allowed: dict[str, object] = {
            **_TYPES,
            "collections.OrderedDict": lambda: {},
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
        }
        replacement = allowed.get(f"{module}.{name}")
        if replacement is not None:
            return replacement

        package = module.partition(".")[0]
        if package in ("torch", "collections", "_codecs") or name in ("set", "bytearray", "complex"):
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
        is_well_formed = type(storage) is _Storage and len(numbers) <= 64
        if not is_well_formed or not all(type(number) is int and number >= 0 for number in numbers):
            raise ValueError("a tensor is malformed")

        width = storage.type.width
        size = math.prod(shape)
        start = storage.start
        span = 0
        if size:
            span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
            if max(offset + span, size) * width > storage.size:
                raise ValueError("a tensor is larger than its storage")
            start += offset * width

        in_row_order = _is_in_row_order(shape, strides)
        view = tuple(strides) if size and not in_row_order else None
        return StoredTensor(self._path, storage.type.name, tuple(shape), start, start + span * width, view)

    def _call(self) -> None:
        arguments = self.stack.pop()
        if len(arguments) > MAX_ARGUMENTS:  # a call copies them, and the file can repeat it in a few bytes
            raise ValueError("a call has too many arguments")
        self.stack[-1] = self.stack[-1](*arguments)

    def _set_items(self, items: list[Any]) -> None:
        keys = items[::2]
        if not all(isinstance(key, self.key_types) for key in keys):  # hashing nested tuples can take for ever
            raise ValueError("a key is not a name or a number")
        self.stack[-1].update(zip(keys, items[1::2], strict=True))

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


def _is_in_row_order(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(length == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, length in enumerate(shape))
