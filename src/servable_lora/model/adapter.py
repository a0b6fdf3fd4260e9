"""An adapter folder, read once."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from servable_lora import atomic
from servable_lora.errors import ReadError
from servable_lora.model import keys
from servable_lora.model.config import CONFIG_FILE, LoraConfig, decode_config
from servable_lora.model.files import read_small, unopened, unreadable
from servable_lora.model.headers import read_header
from servable_lora.model.tokenizer import Tokenizer, read_tokenizer
from servable_lora.model.weights import Digest, Progress, Tensor, digest, scan

SAFETENSORS_FILE = "adapter_model.safetensors"
WEIGHTS_FILES = (SAFETENSORS_FILE, "adapter_model.bin", "adapter_model.pt")  # vLLM loads the first that it finds

PISSA_HELPERS = ("pissa_init", "pissa_backup")
"""LLaMA-Factory's steps towards `pissa_converted`. Their configs pass for plain LoRA's (train/callbacks.py)."""

_WEIGHTS_NAME = re.compile(r".+\.safetensors|(pytorch|adapter)_model.*\.bin")


class Pair(NamedTuple):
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


class Stray(NamedTuple):
    """LoRA factors in a file that vLLM does not look for."""

    file: str
    with_base: bool
    """Whether the base's weights are in it too."""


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
    stray: Stray | None = None
    tokenizer: Tokenizer | None = None
    """The one saved beside the adapter."""
    is_pissa_helper: bool = False
    folder_error: str | None = None
    """Why the folder as a whole cannot be judged."""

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


def digests_in(folder: Path) -> dict[str, Digest]:
    return {name: digest(folder / name) for name in (CONFIG_FILE, *WEIGHTS_FILES) if (folder / name).is_file()}


def read_adapter(folder: Path, also: Iterable[str] = (), progress: Progress | None = None) -> Adapter:
    """Read what can be read. What cannot is in `errors`, or is None. `also` names further files to hash."""
    try:
        neighbours = tuple(sorted(path.name for path in folder.iterdir()))
    except (FileNotFoundError, NotADirectoryError):
        neighbours = ()
    except OSError as error:
        return Adapter(folder_error=unopened(error))
    adapter = Adapter(neighbours=neighbours, tokenizer=read_tokenizer(folder))
    adapter.is_pissa_helper = Path(os.path.realpath(folder)).name in PISSA_HELPERS
    if CONFIG_FILE not in neighbours and any(name.startswith(atomic.TEMPORARY) for name in neighbours):
        adapter.folder_error = "A save into the folder is under way, or was cut off"
    adapter.weights_file = next((name for name in WEIGHTS_FILES if name in neighbours), None)
    further = (name for name in also if name not in WEIGHTS_FILES)
    for name in dict.fromkeys((CONFIG_FILE, adapter.weights_file, *further)):
        if name is None or not (name in neighbours or os.path.lexists(folder / name)):
            continue
        try:
            _read_file(adapter, folder / name, name, progress)
        except OSError as error:
            adapter.errors[name] = unreadable(folder / name, error)
        except ReadError as error:
            adapter.errors[name] = error
    if adapter.weights_file is None:
        adapter.stray = _find_stray(folder, neighbours)
    return adapter


def _read_file(adapter: Adapter, path: Path, name: str, progress: Progress | None) -> None:
    if not path.is_file():  # opening a named pipe would wait for ever
        raise ReadError(f"{name} has gone, is a broken link, or is not a regular file")
    if name == CONFIG_FILE:
        raw = read_small(path)
        adapter.files[name] = Digest(len(raw), hashlib.sha256(raw).hexdigest())
        adapter.config = decode_config(raw)
    elif name in WEIGHTS_FILES:
        adapter.tensors, adapter.files[name] = scan(path, progress)
    else:
        adapter.files[name] = digest(path)


def _find_stray(folder: Path, names: Iterable[str]) -> Stray | None:
    for name in names:
        if not (_WEIGHTS_NAME.fullmatch(name) and (folder / name).is_file()):
            continue
        with contextlib.suppress(ReadError):
            tensors = read_header(folder / name)
            if any(".lora_" in key for key in tensors):
                return Stray(name, with_base=any("proj.base_layer." in key for key in tensors))
    return None
