"""Getting a checkpoint's manifest into the Hub push."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from servable_lora.training import copies
from servable_lora.training.log import contained, logger
from servable_lora.training.patching import Call, invoke, wrap_method

_PUSH = "_push_from_checkpoint"  # transformers/trainer.py, 4.55 to 5.27


def upload_manifests(trainer: Any) -> None:
    if not trainer.args.push_to_hub or trainer.args.hub_strategy == "end" or not trainer.is_world_process_zero():
        return
    if hasattr(type(trainer), _PUSH) and hasattr(trainer, "push_in_progress"):
        wrap_method(trainer, _PUSH, functools.partial(_push, trainer))
    elif trainer.is_in_train:
        logger.warning("With this version of transformers, only the final push to the Hub has a manifest.")


def _push(trainer: Any, original: Callable[..., Any], call: Call) -> Any:
    running = trainer.push_in_progress
    if running is not None and not running.is_done() and not trainer.args.hub_always_push:
        return None  # as Trainer decides too. Asking it would leave a moment in which it could push without us
    with contained("add the manifest to the Hub push"):
        copies.prepare_upload(Path(call.args[0]), Path(trainer.args.output_dir))
    return invoke(original, call)
