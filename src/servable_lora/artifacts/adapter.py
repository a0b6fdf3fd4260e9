"""An adapter folder, read once."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from servable_lora.artifacts import keys
from servable_lora.artifacts.lora_config import CONFIG_FILE, LoraConfig, NotLoraError, parse_config
from servable_lora.errors import ReadError, SystemReadError
from servable_lora.formats.headers import read_header
from servable_lora.formats.scanning import Digest, Progress, Tensor, digest, scan
from servable_lora.formats.small_files import decode_object, folder_error, read_object, read_small, unreadable
from servable_lora.formats.tokenizer_files import Tokenizer, read_tokenizer
from servable_lora.storage import temporary

SAFETENSORS_FILE = "adapter_model.safetensors"
WEIGHTS_FILES = (SAFETENSORS_FILE, "adapter_model.bin", "adapter_model.pt")  # vLLM loads the first that it finds

INITIAL_COPIES = ("pissa_init", "initial_model")
"""Where LLaMA-Factory and ms-swift keep the adapter from before the first step."""

FLOAT16_MAX = 65504.0

_OTHER_FORMATS = {
    "consolidated/lora.safetensors": "mistral-finetune's",  # the rows of its q and k are in another order
    "lora.safetensors": "mistral-finetune's",
    "*[lL]o[rR][aA]*.gguf": "llama.cpp's GGUF",
    "*.nemo": "NeMo's",
    "lit_model.pth.lora": "LitGPT's",
    "adapter_[0-9]*.pt": "torchtune's own",
    "adapters.npz": "an early MLX",
    "pytorch_lora_weights.*": "Diffusers'",
}
_WEIGHTS_NAME = re.compile(r".+\.safetensors|(pytorch|adapter)_model.*\.bin")


class LoraPair(NamedTuple):
    """One module's lora_A and lora_B. They add `scale * b @ a` to its weight."""

    module: str
    keys: tuple[str, str]
    a: Tensor
    b: Tensor
    embedding: bool

    @property
    def is_matrices(self) -> bool:
        return len(self.a.shape) == len(self.b.shape) == 2 and 0 not in self.a.shape + self.b.shape

    @property
    def weight_shape(self) -> tuple[int, int]:
        """The shape of the base weight that this pair updates."""
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (inputs, outputs) if self.embedding else (outputs, inputs)


class MisnamedWeights(NamedTuple):
    """LoRA weights in a file that engines do not look for."""

    file: str
    with_base: bool
    """Whether the base model's weights are in it too."""


@dataclass
class Adapter:
    config: LoraConfig | None = None
    tensors: dict[str, Tensor] | None = None
    weights_file: str | None = None
    files: dict[str, Digest] = field(default_factory=dict)
    """The files that vLLM reads."""
    errors: dict[str, ReadError] = field(default_factory=dict)
    """Why a file that is there could not be read, by file name."""
    file_names: tuple[str, ...] = ()
    """Everything in the folder."""
    misnamed: MisnamedWeights | None = None
    private_files: tuple[str, ...] = ()
    """Those of `files` that only their owner may read."""
    tokenizer: Tokenizer | None = None
    """The one saved beside the adapter."""
    added_token_ids: Sequence[int] = ()
    """Those in `added_tokens.json`."""
    is_pissa_helper: bool = False
    folder_error: str | None = None
    """Why the folder as a whole cannot be checked."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The config as it is written."""
    erased: tuple[str, ...] = ()
    """The tensors that have lost values. Empty if the file is known to be as it was saved."""

    @cached_property
    def pairs(self) -> list[LoraPair]:
        tensors = self.tensors or {}
        found = {parts: key for key in sorted(tensors) if (parts := keys.split_lora_key(key))}
        return [
            LoraPair(keys.without_prefix(path), (a, b), tensors[a], tensors[b], embedding)
            for (path, letter, embedding), a in found.items()
            if letter == "A" and (b := found.get((path, "B", embedding)))
        ]

    @cached_property
    def heads(self) -> dict[str, Tensor]:
        """The tensors of a classification head."""
        return {key: tensor for key, tensor in (self.tensors or {}).items() if keys.is_head(key)}

    @cached_property
    def zero_pairs(self) -> dict[tuple[str, str], LoraPair]:
        """The pairs that do not change the model, by their keys."""
        return {p.keys: p for p in self.pairs if 0 in (p.a.max_abs, p.b.max_abs, self.lora.scale(p.module))}

    @property
    def has_zero_update(self) -> bool:
        """Whether it has LoRA weights, and none of them changes the model."""
        return bool(self.pairs) and len(self.zero_pairs) == len(self.pairs)

    @cached_property
    def beyond_float16(self) -> list[str]:
        """The tensors that overflow on a server in float16. Engines multiply lora_B by the scale as they load it."""
        return [
            key
            for pair in self.pairs
            for key, max_abs, scale in [
                (pair.keys[0], pair.a.max_abs, 1.0),
                (pair.keys[1], pair.b.max_abs, max(1.0, abs(self.lora.scale(pair.module)))),
            ]
            if max_abs and max_abs * scale > FLOAT16_MAX and pair.is_matrices
        ]

    @property
    def is_unlisted(self) -> bool:
        """Whether it is not even known which files the folder holds."""
        return self.folder_error is not None and not self.file_names

    @property
    def lora(self) -> LoraConfig:
        assert self.config is not None, "only for an adapter whose config could be read"
        return self.config


def keys_of(pairs: Iterable[LoraPair]) -> list[str]:
    return [key for pair in pairs for key in pair.keys]


def holds_adapter(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CONFIG_FILE, *WEIGHTS_FILES))


def digests_in(folder: Path) -> dict[str, Digest]:
    return {name: digest(folder / name) for name in (CONFIG_FILE, *WEIGHTS_FILES) if (folder / name).is_file()}


def read_adapter(folder: Path, also: Iterable[str] = (), progress: Progress | None = None) -> Adapter:
    """Read what can be read. What cannot is in `errors`, or is None. `also` names further files to hash."""
    try:
        file_names = tuple(sorted(path.name for path in folder.iterdir()))
    except (FileNotFoundError, NotADirectoryError):
        file_names = ()
    except OSError as error:
        return Adapter(folder_error=folder_error(error))
    adapter = Adapter(file_names=file_names, tokenizer=read_tokenizer(folder))
    adapter.is_pissa_helper = is_pissa_helper(Path(os.path.realpath(folder)))
    if "added_tokens.json" in file_names:
        with contextlib.suppress(ReadError):
            adapter.added_token_ids = [n for n in read_object(folder / "added_tokens.json").values() if type(n) is int]
    if CONFIG_FILE not in file_names and any(name.startswith(temporary.PREFIX) for name in file_names):
        adapter.folder_error = "A save into this folder is still running, or was interrupted"
    adapter.weights_file = next((name for name in WEIGHTS_FILES if name in file_names), None)
    further = (name for name in also if name not in WEIGHTS_FILES)
    for name in dict.fromkeys((CONFIG_FILE, adapter.weights_file, *further)):
        if name is None or not (name in file_names or os.path.lexists(folder / name)):
            continue
        try:
            _read_file(adapter, folder / name, name, progress)
        except OSError as error:
            adapter.errors[name] = unreadable(folder / name, error)
        except ReadError as error:
            adapter.errors[name] = error
    if adapter.weights_file is None:
        adapter.misnamed = _find_misnamed(folder, file_names)
        if CONFIG_FILE not in file_names and (name := _other_format(folder)):
            adapter.errors[CONFIG_FILE] = NotLoraError(f"This adapter is in {name} format")
    try:
        if adapter.config and (adapter.config.rank_pattern or adapter.config.alpha_pattern):
            for pair in adapter.pairs:  # so that no rule meets the time limit of the patterns
                adapter.config.scale(pair.module)
    except ReadError as error:
        adapter.config, adapter.errors[CONFIG_FILE] = None, error
    return adapter


def read_back(folder: Path, also: Iterable[str]) -> Adapter:
    """For writing a manifest. One that lacked a file's hash would report a mismatch from then on, so this raises."""
    adapter = read_adapter(folder, also)
    if adapter.is_unlisted:
        raise OSError(adapter.folder_error)
    for error in adapter.errors.values():
        if isinstance(error, SystemReadError):
            raise OSError(error)
    adapter.erased = ()  # the zeros of a file that has just been written are its values
    return adapter


def _read_file(adapter: Adapter, path: Path, name: str, progress: Progress | None) -> None:
    if not path.is_file():  # opening a named pipe would wait for ever
        raise ReadError(f"{name} has gone, is a broken link, or is not a regular file")
    if not path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        adapter.private_files += (name,)
    if name == CONFIG_FILE:
        raw = read_small(path)
        adapter.files[name] = Digest(len(raw), hashlib.sha256(raw).hexdigest())
        adapter.fields = decode_object(raw, CONFIG_FILE)
        adapter.config = parse_config(adapter.fields)
    elif name in WEIGHTS_FILES:
        adapter.tensors, adapter.files[name] = scan(path, progress)
        adapter.erased = tuple(key for key, tensor in adapter.tensors.items() if tensor.is_erased)
    else:
        adapter.files[name] = digest(path)


def _other_format(folder: Path) -> str | None:
    with contextlib.suppress(OSError):
        return next((name for pattern, name in _OTHER_FORMATS.items() if any(folder.glob(pattern))), None)
    return None


def _find_misnamed(folder: Path, names: Iterable[str]) -> MisnamedWeights | None:
    for name in names:
        if not (_WEIGHTS_NAME.fullmatch(name) and (folder / name).is_file()):
            continue
        with contextlib.suppress(ReadError):
            tensors = read_header(folder / name)
            if any(".lora_" in key for key in tensors):
                return MisnamedWeights(name, with_base=any("proj.base_layer." in key for key in tensors))
    return None


def is_pissa_helper(folder: Path) -> bool:
    """A step of LLaMA-Factory or ms-swift towards its converted adapter. Its config looks like plain LoRA's."""
    is_swift_s = folder.name == "initial_model" and os.path.exists(folder.parent / "args.json")  # noqa: PTH110
    return is_swift_s or folder.name in ("pissa_init", "pissa_backup")
