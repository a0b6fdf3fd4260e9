"""Repeating PEFT's last save with new values.

At every save PEFT works out anew which tensors are an adapter's, in time that grows with the square of their number.
Once the whole-model gather is gone, that is most of a save. The answer changes only if the model or the call does.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from peft import get_peft_model_state_dict, peft_model
from safetensors import safe_open
from safetensors.torch import save_file

from servable_lora.model.adapter import SAFETENSORS_FILE
from servable_lora.training import live
from servable_lora.training.shards import StateDict

_DEFAULTS = {"safe_serialization": True, "is_main_process": True}


class _Weights(NamedTuple):
    names: dict[str, str]
    """Each tensor's name in the state dict, by its name in the file."""
    metadata: dict[str, str] | None


class Repeats:
    """Writes the same bytes as `model.save_pretrained`, and calls it unless it has seen just such a call before."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._inputs: object = None
        self._files: dict[Path, bytes | _Weights] = {}

    def save(self, folder: Path, state: StateDict, options: dict[str, Any], stock: Callable[[Path], object]) -> None:
        """`stock` calls PEFT's own `save_pretrained` with `state` and `options`."""
        if not _is_plain(folder, state, options):
            stock(folder)
        elif self._describe(state) == self._inputs and self._files:
            self._write(folder, state)
        else:
            stock(folder)
            self._inputs, self._files = self._describe(state), {}
            with contextlib.suppress(Exception):  # PEFT has done the save, and will then do the next one too
                self._files = self._learn(folder, state)

    def _describe(self, state: StateDict) -> object:
        return list(state), repr(self._model.peft_config)

    def _write(self, folder: Path, state: StateDict) -> None:
        for name, content in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
            else:
                save_file(
                    {key: state[source] for key, source in content.names.items()}, folder / name, content.metadata
                )

    def _learn(self, folder: Path, state: StateDict) -> dict[Path, bytes | _Weights]:
        """What PEFT wrote, or nothing if it did more than pick tensors and rename them."""
        files: dict[Path, bytes | _Weights] = {}
        sources = {id(tensor): name for name, tensor in state.items()}
        for adapter, inner in live.adapter_folders(self._model).items():
            picked = get_peft_model_state_dict(self._model, state, adapter, save_embedding_layers=False)
            with safe_open(folder / inner / SAFETENSORS_FILE, framework="pt") as file:
                if set(file.keys()) != set(picked) or any(id(tensor) not in sources for tensor in picked.values()):
                    return {}
                names = {key: sources[id(tensor)] for key, tensor in picked.items()}
                files[Path(inner, SAFETENSORS_FILE)] = _Weights(names, file.metadata())
        others = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        return files | {name: (folder / name).read_bytes() for name in others if name not in files}


def is_stock(save_pretrained: Any) -> bool:
    """Whether this method is PEFT's own, and not a subclass's or another library's patch."""
    code = getattr(save_pretrained, "__code__", None)
    return code is not None and code.co_filename == peft_model.__file__


def _is_plain(folder: Path, state: StateDict, options: dict[str, Any]) -> bool:
    """Whether PEFT has no option to follow, no model card to update, and no tensor to copy first."""
    return (
        _DEFAULTS | options == _DEFAULTS | {"save_embedding_layers": False}
        and folder.is_dir()
        and not any(folder.iterdir())
        and len({tensor.data_ptr() for tensor in state.values() if tensor.is_contiguous()}) == len(state)
    )
