"""What a push to the Hub holds: each checkpoint's manifest, and no merged model."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from servable_lora.artifacts import model_card
from servable_lora.artifacts.copying import copy_files
from servable_lora.artifacts.folder_names import MERGED_FOLDER
from servable_lora.artifacts.manifest import MANIFEST_FILE, read_manifest, write_manifest
from servable_lora.storage import temporary
from servable_lora.training.log import log_failure, logger
from servable_lora.training.patching import Call, invoke, replaced, wrap_method
from servable_lora.training.upstream import Trainer

_PUSH = "_push_from_checkpoint"  # transformers/trainer.py, 4.55 to 5.27
_STILL_TO_COME = ("merged", "merged-[0-9]*", f"{temporary.PREFIX}*")
"""The names that a merge will create.

A push that waits behind another lists its files later, when the merge may have begun or ended.
"""


def wrap_pushes(trainer: Trainer, *, merges: bool) -> None:
    push = functools.partial(_push_without_merged_models, trainer, merges)
    wrap_method(trainer, "push_to_hub", push)

    pushes_checkpoints = trainer.args.push_to_hub and trainer.args.hub_strategy != "end"
    if not pushes_checkpoints or not trainer.is_world_process_zero():
        return
    if hasattr(type(trainer), _PUSH) and hasattr(trainer, "push_in_progress"):
        wrap_method(trainer, _PUSH, functools.partial(_push, trainer, push))
    elif trainer.is_in_train:
        logger.warning("With this version of transformers, only the final push to the Hub has a manifest.")


def _push(trainer: Trainer, push: Callable[..., Any], original: Callable[..., Any], call: Call) -> Any:
    """Push a checkpoint together with its manifest and the files that the manifest lists.

    `Trainer` copies only a fixed list of the checkpoint's files to the output folder, which it then uploads.
    """
    running = trainer.push_in_progress
    if running is not None and not running.is_done() and not trainer.args.hub_always_push:
        # Trainer skips this push too. If we called it, the running push could end first, and it would push without us.
        return None

    with log_failure("add the manifest to the Hub push"):
        checkpoint = Path(call.args[0])
        root = Path(trainer.args.output_dir)
        (root / MANIFEST_FILE).unlink(missing_ok=True)
        model_card.mark_as_unverified(root)
        manifest = read_manifest(checkpoint)
        if manifest:
            adapter_folder = checkpoint / manifest.adapter_path
            adapter_manifest = read_manifest(adapter_folder)
            if adapter_manifest:
                copy_files(adapter_folder, adapter_manifest.files, root / manifest.adapter_path, adapter_manifest)
                write_manifest(root, manifest)
                model_card.write_section(root, model_card.read_section(checkpoint))
    return push(original, call)


def _push_without_merged_models(trainer: Trainer, merges: bool, original: Callable[..., Any], call: Call) -> Any:
    """Push without any merged model, because that holds the whole base model, which may be gated or private."""
    output = Path(trainer.args.output_dir)
    ours = (manifest.parent for manifest in output.glob(f"merged*/{MANIFEST_FILE}"))
    merged = [folder for folder in ours if MERGED_FOLDER.fullmatch(folder.name)]
    if not (merged or merges) or not trainer.is_world_process_zero():
        return invoke(original, call)
    with _left_out_of_uploads(merged, _STILL_TO_COME if merges else ()):
        return invoke(original, call)


@contextlib.contextmanager
def _left_out_of_uploads(folders: list[Path], more_names: Sequence[str]) -> Iterator[None]:
    """Keep these folders and names out of what `Trainer` uploads.

    It has no option for that, so the function with which it uploads is replaced during the push.
    """
    names = [*(folder.name for folder in folders), *more_names]

    def upload(stock: Callable[..., Any], /, *args: Any, ignore_patterns: Sequence[str] = (), **options: Any) -> Any:
        patterns = [*ignore_patterns, *names, *(f"{name}/*" for name in names)]
        return stock(*args, ignore_patterns=patterns, **options)

    module: Any = sys.modules["transformers.trainer"]
    with contextlib.ExitStack() as stack:
        if hasattr(module, "hf_api"):
            api = copy.copy(module.hf_api())
            api.upload_folder = functools.partial(upload, api.upload_folder)
            stack.enter_context(replaced(module, "hf_api", lambda: api))
        elif hasattr(module, "upload_folder"):
            stack.enter_context(replaced(module, "upload_folder", functools.partial(upload, module.upload_folder)))
        else:
            for folder in folders:
                hidden = folder.rename(folder.with_name(f"_{folder.name}"))  # `Trainer` uploads no such name
                logger.warning("%s is now named %s, so that it is not pushed to the Hub.", folder, hidden.name)
        yield
