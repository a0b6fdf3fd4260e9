"""Getting a checkpoint's manifest into the push to the Hub."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from servable_lora.artifacts.manifest import MANIFEST_FILE, read_manifest, write_manifest
from servable_lora.training.log import log_failure, logger
from servable_lora.training.patching import Call, invoke, wrap_method
from servable_lora.training.saving.exports import copy_served_files
from servable_lora.training.upstream import Trainer

_PUSH = "_push_from_checkpoint"  # transformers/trainer.py, 4.55 to 5.27


def upload_manifests(trainer: Trainer) -> None:
    if not trainer.args.push_to_hub or trainer.args.hub_strategy == "end" or not trainer.is_world_process_zero():
        return
    if hasattr(type(trainer), _PUSH) and hasattr(trainer, "push_in_progress"):
        wrap_method(trainer, _PUSH, functools.partial(_push, trainer))
    elif trainer.is_in_train:
        logger.warning("With this version of transformers, only the final push to the Hub has a manifest.")


def _push(trainer: Trainer, original: Callable[..., Any], call: Call) -> Any:
    """`Trainer` uploads the output folder after copying a fixed list of the checkpoint's files there. Add ours."""
    running = trainer.push_in_progress
    if running is not None and not running.is_done() and not trainer.args.hub_always_push:
        return None  # as Trainer decides too. Asking it would leave a moment in which it could push without us
    with log_failure("add the manifest to the Hub push"):
        checkpoint, root = Path(call.args[0]), Path(trainer.args.output_dir)
        (root / MANIFEST_FILE).unlink(missing_ok=True)
        manifest = read_manifest(checkpoint)
        if manifest and (inner := read_manifest(checkpoint / manifest.adapter_path)):
            copy_served_files(checkpoint / manifest.adapter_path, inner, root / manifest.adapter_path)
            write_manifest(root, manifest)
    return invoke(original, call)
