"""Calling PEFT's save on a hidden folder, so that its files reach their place whole or not at all."""

import contextlib
import filecmp
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.utils import save_and_load

from servable_lora.artifacts.adapter import SAFETENSORS_FILE, WEIGHTS_FILES
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.artifacts.manifest import MANIFEST_FILE
from servable_lora.artifacts.model_card import CARD_FILE, mark_as_unverified
from servable_lora.formats.headers import read_header
from servable_lora.storage import atomic, temporary
from servable_lora.storage.free_names import NumberedNames
from servable_lora.storage.store import LocalStore
from servable_lora.training.log import logger
from servable_lora.training.patching import Call, argument, replaced
from servable_lora.training.upstream import LoraModel

_FILTER = "_filter_state_dict_for_adapter_name"


class EmptyWeightsError(Exception):
    """The save would have written weights without values."""


def save_staged(folder: Path, save: Callable[[Path], object], *, is_writer: bool) -> None:
    """Run `save` on a hidden folder and move its files into `folder`.

    When every rank saves to one folder, they all have the same bytes. The writing rank may already have verified its
    files, so another rank replaces only what differs.
    """
    temporary.remove_abandoned(folder)
    with temporary.hidden_folder(folder) as hidden:
        stage = hidden / "adapter"  # on resuming, Trainer loads every direct subfolder that holds weights
        stage.mkdir(parents=True)
        if (folder / CARD_FILE).is_file():  # PEFT updates the model card that it finds
            shutil.copyfile(folder / CARD_FILE, stage / CARD_FILE)
            mark_as_unverified(stage)
        save(stage)

        files = sorted(path for path in stage.rglob("*") if path.is_file())
        if any(_is_empty(path) for path in files if path.name == SAFETENSORS_FILE):
            raise EmptyWeightsError
        for parent in {path.parent for path in files}:
            siblings = [path for path in files if path.parent == parent]
            _publish(siblings, folder / parent.relative_to(stage), is_writer)


def _is_empty(path: Path) -> bool:
    entries = read_header(path).values()
    return not entries or any(0 in entry.shape for entry in entries)


def _publish(files: list[Path], folder: Path, is_writer: bool) -> None:
    """Move the files into the folder.

    The order is such that a killed process never leaves new weights beside an old config, or the reverse.
    """
    folder.mkdir(parents=True, exist_ok=True)
    config = files[0].with_name(CONFIG_FILE)
    manifest = folder / MANIFEST_FILE
    manifest_before = _identity(manifest)
    changed = [path for path in files if is_writer or _differs(path, folder / path.name)]
    if is_writer and config in files and not _is_same(config, folder / CONFIG_FILE):
        (folder / CONFIG_FILE).unlink(missing_ok=True)

    config_last = sorted(changed, key=lambda path: path == config)
    for path in config_last:
        if path.name in WEIGHTS_FILES and config in files:
            with atomic.unless_unsupported():
                shutil.copymode(config, path)  # safetensors ignores the umask, and lets only the owner read
        atomic.move(path, folder / path.name)
        if path.name in WEIGHTS_FILES:
            preferred_names = WEIGHTS_FILES[: WEIGHTS_FILES.index(path.name)]
            _set_aside(folder, preferred_names)

    adapter_has_changed = any(path.name in (CONFIG_FILE, *WEIGHTS_FILES) for path in changed)
    if adapter_has_changed and _identity(manifest) == manifest_before:
        manifest.unlink(missing_ok=True)  # it describes the files that have gone


def _set_aside(folder: Path, names: tuple[str, ...]) -> None:
    """Rename these files of an earlier save, which PEFT and the engines would load instead of the new weights."""
    for name in names:
        free = NumberedNames(f"{name}.old", ".").free_name(LocalStore(folder).exists)
        with contextlib.suppress(FileNotFoundError):
            shutil.move(folder / name, folder / free)
            logger.warning(
                "%s is from an earlier save, and would hide the new weights. It is now named %s.", folder / name, free
            )


def _differs(new: Path, old: Path) -> bool:
    if new.name == CARD_FILE:  # to which the writing rank may have added its verdict
        return not old.exists()
    return not _is_same(new, old)


def _is_same(new: Path, old: Path) -> bool:
    with contextlib.suppress(OSError):
        return filecmp.cmp(new, old, shallow=False)
    return False


def _identity(path: Path) -> tuple[int, int] | None:
    """Return a value that changes when the file is replaced or written to, or None if there is no such file."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def embedding_choice(model: LoraModel, call: Call, *, resized: bool) -> dict[str, Any]:
    """Return the argument that keeps PEFT from asking the Hub at every save whether the vocabulary has changed."""
    is_undecided = isinstance(model, PeftModel) and argument(call, "save_embedding_layers", "auto") == "auto"
    if is_undecided and not resized:
        return {"save_embedding_layers": False}
    return {}


@contextlib.contextmanager
def skipping_idle_filter() -> Iterator[None]:
    """Skip PEFT's search for the tensors of other adapters, if the model has no others.

    It compares each tensor's name with each layer's, which takes half of a save's time even on a small model
    (peft/utils/save_and_load.py, 0.22).
    """
    stock = getattr(save_and_load, _FILTER, None)
    if stock is None:
        yield
        return

    def only_if_needed(*args: Any, **kwargs: Any) -> Any:
        has_no_other_adapter = len(args) > 1 and isinstance(args[0], dict) and args[1] == []
        if has_no_other_adapter:
            return dict(args[0])
        return stock(*args, **kwargs)

    with replaced(save_and_load, _FILTER, only_if_needed):
        yield


@contextlib.contextmanager
def sorted_sets(model: LoraModel) -> Iterator[None]:
    """Replace each set in the model's PEFT configs by a sorted list, until the `with` block ends.

    The order in which PEFT writes a set differs between processes, so ranks that share a folder would write different
    bytes.
    """
    with contextlib.ExitStack() as stack:
        for config in model.peft_config.values():
            for name, value in list(vars(config).items()):
                if isinstance(value, set):
                    stack.enter_context(replaced(config, name, sorted(value)))
        yield
