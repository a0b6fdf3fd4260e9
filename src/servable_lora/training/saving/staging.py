"""Letting PEFT write to a hidden folder, so that its files reach their place whole or not at all."""

import shutil
from collections.abc import Callable
from pathlib import Path

from servable_lora.artifacts.adapter import SAFETENSORS_FILE
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.artifacts.manifest import MANIFEST_FILE
from servable_lora.formats.headers import read_header
from servable_lora.storage import atomic


class EmptyWeightsError(Exception):
    """The save would have written weights without values."""


def save_staged(folder: Path, save: Callable[[Path], object], *, replace: bool) -> None:
    """Run `save` on a hidden folder and move its files into `folder`. Without `replace`, existing files stay."""
    hidden = folder / atomic.temporary_name()
    stage = hidden / "adapter"  # on resuming, Trainer loads every direct subfolder that holds weights
    try:
        try:
            stage.mkdir(parents=True)
            if (folder / "README.md").is_file():  # PEFT updates the model card that it finds
                shutil.copyfile(folder / "README.md", stage / "README.md")
        except OSError:
            save(folder)  # to succeed or fail as it would without us
            return
        save(stage)
        files = sorted(path for path in stage.rglob("*") if path.is_file())
        if any(_is_empty(path) for path in files if path.name == SAFETENSORS_FILE):
            raise EmptyWeightsError
        _publish({path: folder / path.relative_to(stage) for path in files}, replace)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _is_empty(path: Path) -> bool:
    entries = read_header(path).values()
    return not entries or any(0 in entry.shape for entry in entries)


def _publish(moves: dict[Path, Path], replace: bool) -> None:
    """In an order that never shows new weights beside an old config, or the reverse, if the process is killed."""
    configs = {source: destination for source, destination in moves.items() if source.name == CONFIG_FILE}
    for source, destination in configs.items():
        if replace and destination.is_file() and destination.read_bytes() != source.read_bytes():
            destination.unlink()
    for source, destination in sorted(moves.items(), key=lambda move: move[0] in configs):
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            atomic.move(source, destination, replace=replace)
        except OSError:  # object stores mounted as folders may not sync or rename
            shutil.copyfile(source, destination)
    for destination in configs.values() if replace else ():
        destination.with_name(MANIFEST_FILE).unlink(missing_ok=True)  # it describes the files that have gone
