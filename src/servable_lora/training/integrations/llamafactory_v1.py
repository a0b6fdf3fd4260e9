"""LLaMA-Factory's trainer under `USE_V1=1`, which is a loop of its own. `servable_lora_hook` calls this."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from servable_lora.training.integrations.entry import ENTRY, arguments_from, without_traceback
from servable_lora.training.integrations.llamafactory import Config, take_entry
from servable_lora.training.log import log_failure, logger
from servable_lora.training.loop import Loop
from servable_lora.training.own_templates import LlamaFactoryV1Template
from servable_lora.training.patching import Call, invoke, replaced, wrap_method
from servable_lora.training.run_info import Framework
from servable_lora.training.sharding.ranks import from_every_rank
from servable_lora.training.trained_prompt import Renderer


def parse_with_entry(get_args: Callable[..., Any], config: Config) -> Any:
    """Parse the config, and store our `Loop` in the training arguments, since the trainer is built from those alone."""
    with without_traceback():
        entry, rest = take_entry(config)
        arguments = arguments_from(entry)
        loop = None if arguments is None else Loop(**arguments)

    parsed = get_args(rest)
    training_args = parsed[2]
    vars(training_args)[ENTRY] = loop
    return parsed


def fit_with_entry(fit: Callable[[Any], None], trainer: Any) -> None:
    loop: Loop = vars(trainer.args).pop(ENTRY)
    loop._framework = Framework(
        add_lora=f"Set peft_config.name: lora, or remove the {ENTRY} entry.",
        train_anyway=f"To train anyway, set {ENTRY}.preflight=warn.",
    )
    renderer = Renderer.of_tokenizer(trainer.renderer.processor)
    if renderer:
        renderer = dataclasses.replace(renderer, own=LlamaFactoryV1Template(trainer.renderer))

    with without_traceback():
        loop.begin(trainer.model, trainer.args.output_dir, renderer, trainer.global_step)
        if not loop.is_attached:
            return fit(trainer)

        checkpoints = getattr(trainer, "_checkpoint", None)
        if hasattr(sys.modules[type(checkpoints).__module__], "rotate_checkpoints"):
            wrap_method(checkpoints, "save", functools.partial(_save_checkpoint, trainer, loop))
        else:
            logger.warning("With this version of LLaMA-Factory, only the final save is verified.")
        wrap_method(trainer, "save_model", functools.partial(_save_model, trainer, loop))

        fit(trainer)
        loop.state.global_step = trainer.global_step
        return loop.end()


def _save_checkpoint(trainer: Any, loop: Loop, stock: Callable[..., None], call: Call) -> None:
    """Save a checkpoint and verify it. Old checkpoints are removed only after that.

    Without sharding, LLaMA-Factory writes the adapter to `model/`. Otherwise its checkpoint has only shards.
    """
    with replaced(trainer.args, "save_total_limit", None):  # a bad checkpoint must not displace a good one
        invoke(stock, call)

    loop.state.global_step = trainer.global_step
    folder = Path(trainer.args.output_dir, f"checkpoint-{trainer.global_step}")
    with log_failure(f"verify {folder}"):
        loop.save(folder if trainer.args.dist_config else folder / "model", is_checkpoint=True)
    loop.release()

    if loop.must_stop():
        trainer.num_training_steps = trainer.global_step
    elif trainer.args.save_total_limit is not None and loop.args.should_save:
        rotate = sys.modules[type(trainer._checkpoint).__module__].rotate_checkpoints
        rotate(trainer.args.output_dir, trainer.args.save_total_limit)


def _save_model(trainer: Any, loop: Loop, stock: Callable[..., None], call: Call) -> None:
    invoke(stock, call)
    from_every_rank(None)  # under DDP every rank writes that folder, and none may do so after us
    with log_failure(f"verify {trainer.args.output_dir}"):
        loop.save(Path(trainer.args.output_dir), is_final=True)
