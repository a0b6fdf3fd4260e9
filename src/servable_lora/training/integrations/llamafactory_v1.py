"""LLaMA-Factory's trainer under `USE_V1=1`, which is a loop of its own. `servable_lora_hook` calls this."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from servable_lora.training import loop
from servable_lora.training.integrations.entry import ENTRY, without_traceback
from servable_lora.training.integrations.llamafactory import Config, callback_from, take_entry
from servable_lora.training.log import log_failure, logger
from servable_lora.training.loop import LoopProgress
from servable_lora.training.own_templates import LlamaFactoryV1Template
from servable_lora.training.patching import Call, invoke, replaced, wrap_method
from servable_lora.training.run import Run
from servable_lora.training.run_info import Framework
from servable_lora.training.sharding.ranks import from_every_rank
from servable_lora.training.trained_prompt import Renderer


def parse_with_entry(get_args: Callable[..., Any], config: Config) -> Any:
    """Parse the config, and store our `Run` in the training arguments, since the trainer is built from those alone."""
    with without_traceback():
        entry, rest = take_entry(config)
        callback = callback_from(entry)

    parsed = get_args(rest)
    training_args = parsed[2]
    vars(training_args)[ENTRY] = callback._run if callback else None
    return parsed


def fit_with_entry(fit: Callable[[Any], None], trainer: Any) -> None:
    run: Run = vars(trainer.args).pop(ENTRY)
    run.framework = Framework(
        add_lora=f"Set peft_config.name: lora, or remove the {ENTRY} entry.",
        train_anyway=f"To train anyway, set {ENTRY}.preflight=warn.",
    )
    renderer = Renderer.of_tokenizer(trainer.renderer.processor)
    if renderer:
        renderer = dataclasses.replace(renderer, own=LlamaFactoryV1Template(trainer.renderer))

    with without_traceback():
        progress = LoopProgress(trainer.global_step)
        splits_rows = bool(trainer.args.dist_config) and trainer.args.dist_config.get("cp_size", 1) > 1
        loop.begin(run, trainer.model, Path(trainer.args.output_dir), renderer, progress, splits_rows=splits_rows)
        if run.state is None:
            fit(trainer)
            return

        checkpoints = getattr(trainer, "_checkpoint", None)
        if hasattr(sys.modules[type(checkpoints).__module__], "rotate_checkpoints"):
            wrap_method(checkpoints, "save", functools.partial(_save_checkpoint, trainer, run, progress))
        else:
            logger.warning("With this version of LLaMA-Factory, only the final save is verified.")
        wrap_method(trainer, "save_model", functools.partial(_save_model, trainer, run))
        wrap_method(trainer.callback_handler, "on_step_begin", functools.partial(_begin_step, run))
        wrap_method(trainer.callback_handler, "on_step_end", functools.partial(_end_step, trainer, run, progress))

        fit(trainer)
        progress.global_step = trainer.global_step
        run.end()


def _begin_step(run: Run, stock: Callable[..., None], call: Call) -> None:
    invoke(stock, call)
    run.begin_step()


def _end_step(trainer: Any, run: Run, progress: LoopProgress, stock: Callable[..., None], call: Call) -> None:
    progress.global_step = trainer.global_step
    run.end_step()
    invoke(stock, call)


def _save_checkpoint(trainer: Any, run: Run, progress: LoopProgress, stock: Callable[..., None], call: Call) -> None:
    """Save a checkpoint and verify it. Old checkpoints are removed only after that.

    Without sharding, LLaMA-Factory writes the adapter to `model/`. Otherwise its checkpoint has only shards.
    """
    with replaced(trainer.args, "save_total_limit", None):  # a bad checkpoint must not displace a good one
        invoke(stock, call)

    progress.global_step = trainer.global_step
    folder = Path(trainer.args.output_dir, f"checkpoint-{trainer.global_step}")
    with log_failure(f"verify {folder}"):
        run.save(folder if trainer.args.dist_config else folder / "model", is_checkpoint=True)
    run.release()

    if run.after_checkpoint():
        trainer.num_training_steps = trainer.global_step
    elif trainer.args.save_total_limit is not None and run.state and run.state.info.settings.writes:
        rotate = sys.modules[type(trainer._checkpoint).__module__].rotate_checkpoints
        rotate(trainer.args.output_dir, trainer.args.save_total_limit)


def _save_model(trainer: Any, run: Run, stock: Callable[..., None], call: Call) -> None:
    invoke(stock, call)
    from_every_rank(None)  # under DDP every rank writes that folder, and none may do so after us
    with log_failure(f"verify {trainer.args.output_dir}"):
        run.save(Path(trainer.args.output_dir), is_final=True)
