"""The pickles of DeepSpeed and of torch's distributed checkpoints. No class that they name is imported or run."""

import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from servable_lora.errors import ReadError
from servable_lora.formats.pickles import MAX_ARGUMENTS, Unpickler, instructions
from servable_lora.formats.small_files import MAX_NAME_LENGTH, read_small

_PACKAGES = (
    "torch",
    "deepspeed",
    "accelerate",
    "transformers",
    "collections",
    "pathlib",
    "argparse",
    "numpy",
    "_codecs",
)
_BUILTINS = ("set", "frozenset", "slice", "bytearray", "complex")


class Placeholder(dict[object, object]):
    """Stands in for a class or for one of its objects, and records its arguments and its state."""

    __slots__ = ("arguments", "name", "state")
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, name: str, arguments: tuple[object, ...] = ()) -> None:
        self.name = name
        self.arguments = arguments
        self.state: Any = None

    def __call__(self, *arguments: object) -> "Placeholder":
        return Placeholder(self.name, arguments)


class CheckpointUnpickler(Unpickler):
    key_types = (*Unpickler.key_types, Placeholder)

    def find_class(self, module: str, name: str) -> object:
        if len(module) + len(name) > MAX_NAME_LENGTH:
            raise ValueError("a class has too long a name")
        if (module, name) == ("torch", "Size"):
            return lambda sizes: tuple(sizes[:MAX_ARGUMENTS])
        if name == "_rebuild_from_type_v2":  # a tensor with attributes
            return lambda rebuild, _type, arguments, _state: rebuild(*arguments[:MAX_ARGUMENTS])

        try:
            return super().find_class(module, name)
        except ReadError:
            package = module.partition(".")[0]
            if package in _PACKAGES or name in _BUILTINS:
                return Placeholder(f"{module}.{name}")
            raise

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Placeholder):
            self.stack[-1].state = state

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **Unpickler.dispatch,
        **instructions("FRAME", "MEMOIZE", "STACK_GLOBAL", "SHORT_BINUNICODE", "SHORT_BINBYTES", "BINBYTES"),
        pickle.NEWOBJ[0]: Unpickler.dispatch[pickle.REDUCE[0]],
        pickle.BUILD[0]: _build,
    }


def read_pickle(path: Path) -> Any:
    try:
        return CheckpointUnpickler(read_small(path), path, io.BytesIO(), {}, 0).load()
    except ReadError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise ReadError(f"{path.name} is truncated or damaged ({error})") from error
