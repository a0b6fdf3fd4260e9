"""An adapter folder, read once."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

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
"""The folders where LLaMA-Factory and ms-swift keep the adapter as it was before the first step."""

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


class LoraPair(msgspec.Struct, frozen=True, gc=False):
    """One module's lora_A and lora_B. They add `scale * b @ a` to its weight."""

    module: str
    keys: tuple[str, str]
    a: Tensor
    b: Tensor
    embedding: bool

    @property
    def is_matrices(self) -> bool:
        """Whether both tensors have two dimensions and are not empty."""
        are_two_dimensional = len(self.a.shape) == len(self.b.shape) == 2
        return are_two_dimensional and 0 not in self.a.shape + self.b.shape

    @property
    def weight_shape(self) -> tuple[int, int]:
        """The shape of the base weight that this pair updates."""
        outputs = self.b.shape[0]
        inputs = self.a.shape[1]
        if self.embedding:
            return inputs, outputs
        return outputs, inputs


class MisnamedWeights(NamedTuple):
    """LoRA weights in a file that engines do not look for."""

    file: str
    with_base: bool
    """Whether the base model's weights are in it too."""


@dataclass(frozen=True, eq=False)
class Adapter:
    config: LoraConfig | None = None
    tensors: dict[str, Tensor] | None = None
    weights_file: str | None = None
    files: dict[str, Digest] = field(default_factory=dict)
    """The files that vLLM reads."""
    errors: dict[str, ReadError] = field(default_factory=dict)
    """Why a file that is there could not be read, by file name."""
    file_names: tuple[str, ...] = ()
    """The name of everything in the folder."""
    misnamed: MisnamedWeights | None = None
    private_files: tuple[str, ...] = ()
    """The names in `files` that only their owner may read."""
    tokenizer: Tokenizer | None = None
    """The tokenizer that is saved beside the adapter."""
    added_token_ids: Sequence[int] = ()
    """The token ids in `added_tokens.json`."""
    is_pissa_helper: bool = False
    folder_error: str | None = None
    """Why the folder as a whole cannot be checked."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The config as it is written."""
    erased: tuple[str, ...] = ()
    """The tensors that have lost values. Empty if the file is known to be as it was saved."""

    @cached_property
    def pairs(self) -> list[LoraPair]:
        """Each lora_A that has its lora_B, in the order of their keys."""
        tensors = self.tensors or {}
        pairs = []
        for a_ending, b_ending, embedding in keys.LORA_ENDINGS:
            for key_a in [key for key in tensors if key.endswith(a_ending)]:
                path = key_a.removesuffix(a_ending)
                key_b = path + b_ending
                if path and key_b in tensors:
                    module = keys.without_prefix(path)
                    pairs.append(LoraPair(module, (key_a, key_b), tensors[key_a], tensors[key_b], embedding))
        return sorted(pairs, key=lambda pair: pair.keys[0])

    @cached_property
    def outside_pairs(self) -> dict[str, Tensor]:
        """The tensors that are in no pair. Most adapters have none."""
        tensors = self.tensors or {}
        if len(tensors) == 2 * len(self.pairs):
            return {}
        paired = set(keys_of(self.pairs))
        return {key: tensor for key, tensor in tensors.items() if key not in paired}

    @cached_property
    def heads(self) -> dict[str, Tensor]:
        """The tensors of a classification head."""
        return {key: tensor for key, tensor in self.outside_pairs.items() if keys.is_head(key)}

    @cached_property
    def _forms(self) -> set[tuple[str, tuple[int, ...]]]:
        return {(tensor.dtype, tensor.shape) for tensor in (self.tensors or {}).values()}

    def keys_by_form(self, test: Callable[[Tensor], bool]) -> list[str]:
        """Return the keys of the tensors whose type and shape pass the test, which is asked once for each of those."""
        passing = {form for form in self._forms if test(Tensor(*form))}
        if not passing:
            return []
        return [key for key, tensor in (self.tensors or {}).items() if (tensor.dtype, tensor.shape) in passing]

    @cached_property
    def matrix_pairs(self) -> list[LoraPair]:
        """The pairs that are two matrices."""
        if not self.keys_by_form(lambda tensor: len(tensor.shape) != 2 or tensor.empty):
            return self.pairs
        return [pair for pair in self.pairs if pair.is_matrices]

    @cached_property
    def zero_pairs(self) -> dict[tuple[str, str], LoraPair]:
        """The pairs that do not change the model, by their keys."""
        if not self.pairs:
            return {}
        config = self.lora
        may_lack_scale = config.lora_alpha == 0 or bool(config.alpha_pattern)
        zero_pairs = {}
        for pair in self.pairs:
            if pair.a.max_abs == 0 or pair.b.max_abs == 0 or (may_lack_scale and config.scale(pair.module) == 0):
                zero_pairs[pair.keys] = pair
        return zero_pairs

    @property
    def has_zero_update(self) -> bool:
        """Whether it has LoRA weights, and none of them changes the model."""
        return bool(self.pairs) and len(self.zero_pairs) == len(self.pairs)

    @cached_property
    def beyond_float16(self) -> list[str]:
        """The tensors that overflow on a server in float16. Engines multiply lora_B by the scale as they load it."""
        if not self.pairs:
            return []
        config = self.lora
        scale = max(1.0, abs(config.scale()))
        overflowing = []
        for pair in self.matrix_pairs:
            if config.has_patterns:
                scale = max(1.0, abs(config.scale(pair.module)))
            if (pair.a.max_abs or 0) > FLOAT16_MAX:
                overflowing.append(pair.keys[0])
            if (pair.b.max_abs or 0) * scale > FLOAT16_MAX:
                overflowing.append(pair.keys[1])
        return overflowing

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
    """Read as much of the adapter in `folder` as possible.

    A part that cannot be read is listed in `errors`, or is None. `also` names further files to hash.
    """
    try:
        file_names = tuple(sorted(path.name for path in folder.iterdir()))
    except (FileNotFoundError, NotADirectoryError):
        file_names = ()
    except OSError as error:
        return Adapter(folder_error=folder_error(error))

    weights_file = next((name for name in WEIGHTS_FILES if name in file_names), None)
    contents = _Contents()
    for name in dict.fromkeys([CONFIG_FILE, weights_file, *(name for name in also if name not in WEIGHTS_FILES)]):
        if name is not None and (name in file_names or os.path.lexists(folder / name)):
            contents.read(folder / name, name, progress)

    has_config = CONFIG_FILE in file_names
    if weights_file is None and not has_config:
        other_format = _other_format(folder)
        if other_format:
            contents.errors[CONFIG_FILE] = NotLoraError(f"This adapter is in {other_format} format")
    is_unfinished = not has_config and any(name.startswith(temporary.PREFIX) for name in file_names)

    adapter = Adapter(
        config=contents.config,
        tensors=contents.tensors,
        weights_file=weights_file,
        files=contents.files,
        errors=contents.errors,
        file_names=file_names,
        misnamed=None if weights_file else _find_misnamed(folder, file_names),
        private_files=tuple(contents.private_files),
        tokenizer=read_tokenizer(folder),
        added_token_ids=_added_token_ids(folder, file_names),
        is_pissa_helper=is_pissa_helper(Path(os.path.realpath(folder))),
        folder_error="A save into this folder is still running, or was interrupted" if is_unfinished else None,
        fields=contents.fields,
        erased=tuple(key for key, tensor in (contents.tensors or {}).items() if tensor.is_erased),
    )
    return _with_patterns_matched(adapter)


def read_back(folder: Path, also: Iterable[str]) -> Adapter:
    """Read an adapter that has just been saved, in order to write its manifest.

    Raises `OSError` if the system cannot read the folder or a file. A manifest that lacked a file's hash would report
    a mismatch from then on.
    """
    adapter = read_adapter(folder, also)
    if adapter.is_unlisted:
        raise OSError(adapter.folder_error)
    for error in adapter.errors.values():
        if isinstance(error, SystemReadError):
            raise OSError(error)
    if adapter.erased:
        return replace(adapter, erased=())  # the zeros of a file that has just been written are its values
    return adapter


@dataclass
class _Contents:
    """What has been read of a folder so far."""

    config: LoraConfig | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] | None = None
    files: dict[str, Digest] = field(default_factory=dict)
    errors: dict[str, ReadError] = field(default_factory=dict)
    private_files: list[str] = field(default_factory=list)

    def read(self, path: Path, name: str, progress: Progress | None) -> None:
        """Add one file, or the reason why it cannot be read."""
        try:
            self._read(path, name, progress)
        except OSError as error:
            self.errors[name] = unreadable(path, error)
        except ReadError as error:
            self.errors[name] = error

    def _read(self, path: Path, name: str, progress: Progress | None) -> None:
        if not path.is_file():  # opening a named pipe would wait for ever
            raise ReadError(f"{name} has gone, is a broken link, or is not a regular file")
        if not path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
            self.private_files.append(name)

        if name == CONFIG_FILE:
            raw = read_small(path)
            self.files[name] = Digest(len(raw), hashlib.sha256(raw).hexdigest())
            self.fields = decode_object(raw, CONFIG_FILE)
            self.config = parse_config(self.fields)
        elif name in WEIGHTS_FILES:
            self.tensors, self.files[name] = scan(path, progress)
        else:
            self.files[name] = digest(path)


def _added_token_ids(folder: Path, file_names: Sequence[str]) -> Sequence[int]:
    if "added_tokens.json" in file_names:
        with contextlib.suppress(ReadError):
            return [number for number in read_object(folder / "added_tokens.json").values() if type(number) is int]
    return ()


def _with_patterns_matched(adapter: Adapter) -> Adapter:
    """Match the rank and alpha patterns against every module now, so that no rule reaches their time limit later."""
    config = adapter.config
    if config is None or not config.has_patterns:
        return adapter
    try:
        for pair in adapter.pairs:
            config.scale(pair.module)
    except ReadError as error:
        return replace(adapter, config=None, errors=adapter.errors | {CONFIG_FILE: error})
    return adapter


def _other_format(folder: Path) -> str | None:
    with contextlib.suppress(OSError):
        for pattern, name in _OTHER_FORMATS.items():
            if any(folder.glob(pattern)):
                return name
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
    """Whether LLaMA-Factory or ms-swift wrote this folder as a step towards its converted adapter.

    The config in such a folder looks like that of plain LoRA.
    """
    if folder.name == "initial_model":  # ms-swift
        return os.path.exists(folder.parent / "args.json")  # noqa: PTH110
    return folder.name in ("pissa_init", "pissa_backup")
