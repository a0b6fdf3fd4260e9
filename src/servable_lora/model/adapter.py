"""An adapter folder, read once."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from servable_lora.errors import ReadError
from servable_lora.model import keys
from servable_lora.model.config import CONFIG_FILE, LoraConfig, decode_config
from servable_lora.model.tokenizer import read_token_count
from servable_lora.model.weights import Digest, Tensor, digest, scan, unreadable

SAFETENSORS_FILE = "adapter_model.safetensors"
WEIGHTS_FILES = (SAFETENSORS_FILE, "adapter_model.bin", "adapter_model.pt")  # vLLM loads the first that it finds


@dataclass(frozen=True)
class Pair:
    """One module's two factors. Its update is `scale * b @ a`."""

    module: str
    keys: tuple[str, str]
    a: Tensor
    b: Tensor
    embedding: bool

    @property
    def is_matrices(self) -> bool:
        return all(len(factor.shape) == 2 and not factor.empty for factor in (self.a, self.b))

    @property
    def weight_shape(self) -> tuple[int, int]:
        """The shape of the base weight that this pair updates."""
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (inputs, outputs) if self.embedding else (outputs, inputs)


@dataclass
class Adapter:
    config: LoraConfig | None = None
    tensors: dict[str, Tensor] | None = None
    weights_file: str | None = None
    files: dict[str, Digest] = field(default_factory=dict)
    """The files that vLLM reads."""
    errors: dict[str, ReadError] = field(default_factory=dict)
    """Why a file that is there could not be read, by file name."""
    neighbours: tuple[str, ...] = ()
    """Everything in the folder."""
    token_count: int | None = None
    """The size of the tokenizer saved beside the adapter."""

    @cached_property
    def pairs(self) -> list[Pair]:
        tensors = self.tensors or {}
        factors = {parts: key for key in sorted(tensors) if (parts := keys.split_factor(key))}
        return [
            Pair(keys.without_prefix(path), (a, b), tensors[a], tensors[b], embedding)
            for (path, letter, embedding), a in factors.items()
            if letter == "A" and (b := factors.get((path, "B", embedding)))
        ]


def holds_adapter(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CONFIG_FILE, *WEIGHTS_FILES))


def read_adapter(folder: Path, also: Iterable[str] = ()) -> Adapter:
    """Read what can be read. What cannot is in `errors`, or is None. `also` names further files to hash."""
    neighbours = tuple(sorted(path.name for path in folder.iterdir())) if folder.is_dir() else ()
    adapter = Adapter(neighbours=neighbours, token_count=read_token_count(folder))
    adapter.weights_file = next((name for name in WEIGHTS_FILES if name in neighbours), None)
    further = (name for name in also if name not in WEIGHTS_FILES)
    for name in dict.fromkeys((CONFIG_FILE, adapter.weights_file, *further)):
        if name is None or not os.path.lexists(folder / name):
            continue
        try:
            _read_file(adapter, folder, name)
        except OSError as error:
            adapter.errors[name] = unreadable(folder / name, error)
        except ReadError as error:
            adapter.errors[name] = error
    return adapter


def _read_file(adapter: Adapter, folder: Path, name: str) -> None:
    path = folder / name
    if not path.is_file():  # opening a named pipe would wait for ever
        raise ReadError(f"{name} is a broken link, or is not a regular file")
    if name == CONFIG_FILE:
        raw = path.read_bytes()
        adapter.files[name] = Digest(len(raw), hashlib.sha256(raw).hexdigest())
        adapter.config = decode_config(raw)
    elif name == SAFETENSORS_FILE:
        adapter.tensors, adapter.files[name] = scan(path)
    else:
        adapter.files[name] = digest(path)
