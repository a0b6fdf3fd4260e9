"""Calling PEFT's `save_pretrained`, or repeating its last save with new values.

At every save PEFT works out again which tensors belong to an adapter, in time that grows with the square of their
number. Once the gather of the whole model is gone, that is most of a save (docs/benchmarks.md has the measurement).
The answer changes only if the model or the call does.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel, get_peft_model_state_dict, peft_model
from safetensors import safe_open
from safetensors.torch import save_file

from servable_lora.artifacts.adapter import SAFETENSORS_FILE
from servable_lora.training import live_model
from servable_lora.training.patching import Call, argument, replaced
from servable_lora.training.upstream import LoraModel, StateDict

_DEFAULTS = {"safe_serialization": True, "is_main_process": True}


class _Weights(NamedTuple):
    names: dict[str, str]
    """Each tensor's name in the state dict, by its name in the file."""
    metadata: dict[str, str] | None


class PeftWriter:
    """Writes the same bytes as `model.save_pretrained`, and calls it unless it has seen just such a call before."""

    def __init__(self, model: LoraModel) -> None:
        self._model = model
        self._inputs: object = None
        self._files: dict[Path, bytes | _Weights] = {}

    def embedding_choice(self, call: Call, *, resized: bool) -> dict[str, Any]:
        """Left to itself, PEFT asks the Hub at every save whether the vocabulary has changed."""
        undecided = isinstance(self._model, PeftModel) and argument(call, "save_embedding_layers", "auto") == "auto"
        return {"save_embedding_layers": False} if undecided and not resized else {}

    @contextlib.contextmanager
    def sorted_sets(self) -> Iterator[None]:
        """PEFT writes a set in its process's order. Ranks that share a folder would then write different bytes."""
        with contextlib.ExitStack() as stack:
            for config in self._model.peft_config.values():
                for name in [name for name, value in vars(config).items() if isinstance(value, set)]:
                    stack.enter_context(replaced(config, name, sorted(getattr(config, name))))
            yield

    def prepare(self, names: Sequence[str]) -> None:
        """Watch PEFT save a state dict of these names, with one value in each tensor."""
        stock, options = type(self._model).save_pretrained, {"save_embedding_layers": False}
        if is_stock(stock):
            state = {name: torch.zeros(1, 1, device="cpu") for name in names}
            with tempfile.TemporaryDirectory() as folder:
                self.save(
                    Path(folder), state, options, lambda to: stock(self._model, str(to), state_dict=state, **options)
                )

    def write(self, stock: Callable[..., object], options: dict[str, Any] | None, folder: Path) -> None:
        """`stock` is the user's call. `options` are its arguments, if it may be repeated without PEFT."""
        if options is None:
            stock(save_directory=str(folder))
            return
        others = {name: options[name] for name in options.keys() - {"save_directory", "state_dict", "kwargs"}}
        self.save(folder, options["state_dict"], others, lambda to: stock(save_directory=str(to)))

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
        return set(state), repr(self._model.peft_config)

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
        for adapter, inner in live_model.adapter_folders(self._model).items():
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
