"""Wrapping the trainer's `save_model` and the model's `save_pretrained`, so that each save gets a `SaveSession`.

`on_save` would not do: it fires after the Hub push and the checkpoint rotation, and not at all for the final save.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from servable_lora.artifacts import model_card
from servable_lora.artifacts.adapter import is_pissa_helper
from servable_lora.artifacts.base_model import MODEL_FILES
from servable_lora.repair import value_head
from servable_lora.training.log import log_failure, logger
from servable_lora.training.patching import Call, argument, invoke, replaced, wrap_method
from servable_lora.training.run_state import RunState
from servable_lora.training.saving import hub_push
from servable_lora.training.saving.session import SaveSession
from servable_lora.training.upstream import Trainer


class SaveWrappers:
    def __init__(self, trainer: Trainer, training: RunState) -> None:
        self._training = training
        self._open: dict[Path, SaveSession] = {}  # by folder, while `save_model` runs
        self._unfinished: SaveSession | None = None
        wrap_method(trainer, "save_model", functools.partial(self._save_model, trainer))
        wrap_method(training.info.model, "save_pretrained", self._save_pretrained)
        wrap_method(trainer, "create_model_card", functools.partial(_create_model_card, trainer))
        hub_push.wrap_pushes(trainer, merges=training.options.merge)

    def _save_model(self, trainer: Trainer, original: Callable[..., Any], call: Call) -> Any:
        training = self._training
        if not training.enabled:
            return invoke(original, call)
        holds_our_model = id(training.info.model) in map(id, trainer.model.modules())
        if not holds_our_model:  # for example, after the user has merged the adapter
            return invoke(original, call)

        folder = Path(argument(call, "output_dir") or trainer.args.output_dir)
        by_trainer = argument(call, "_internal_call", False)
        is_checkpoint = by_trainer and trainer.is_in_train and folder.name == f"checkpoint-{trainer.state.global_step}"
        if folder in self._open:  # with push_to_hub, `save_model` calls itself again before it uploads
            self._open[folder].verifies = False
        gathers = []
        if training.shards:
            gathers = training.shards.stock_gathers(trainer)
        session = SaveSession(training, folder, is_checkpoint, gathers)
        self._open[folder] = session

        def write() -> Any:
            if training.shards and not gathers:
                _save_what_stock_omits(trainer, session)
            return invoke(original, call)

        with contextlib.ExitStack() as stack:
            stack.callback(self._open.pop, folder, None)
            if training.history.halted and trainer.args.push_to_hub and not by_trainer:
                logger.warning("This save is not pushed to the Hub, because a bad checkpoint ended the run.")
                stack.enter_context(replaced(trainer.args, "push_to_hub", False))
            if training.info.has_value_head:
                return self._begin_reward_model(session, write)
            return session.run(write)

    def _begin_reward_model(self, session: SaveSession, write: Callable[[], Any]) -> Any:
        """Begin the save of a reward model and read its value head. A later `save_pretrained` finishes the save.

        LLaMA-Factory's `save_model` writes the value head as if it were the model. Afterwards it deletes that file,
        calls `save_pretrained`, and only then gives the head its own file.
        """
        result = session.save(write)
        if self._training.info.settings.writes and session.verifies:
            with log_failure("read the value head"):
                session.value_head = value_head.read(session.folder, MODEL_FILES)
                self._unfinished = session
        return result

    def _save_pretrained(self, original: Callable[..., Any], call: Call) -> Any:
        if not self._training.enabled or argument(call, "push_to_hub"):  # with which transformers uploads the folder
            return invoke(original, call)
        folder = Path(argument(call, "save_directory"))
        if folder in self._open:
            return self._open[folder].write_adapters(original, call)

        session = self._unfinished
        if session and session.folder == folder:
            self._unfinished = None
            result = session.write_adapters(original, call)
            session.verify()
            return result

        initial = argument(call, "path_initial_model_for_weight_conversion")
        session = SaveSession(
            self._training,
            folder,
            selected_adapters=argument(call, "selected_adapters"),
            converted_against=Path(initial) if initial else None,
            verifies=not (is_pissa_helper(folder) or _is_weight_sync(folder, call)),
        )
        with log_failure(f"gather the adapter for {folder}"):
            call = session.gather_if_every_rank_saves(call)
        return session.run(functools.partial(session.write_adapters, original, call))


def _create_model_card(trainer: Trainer, original: Callable[..., Any], call: Call) -> Any:
    """Keep our section when the trainer writes the whole card anew, as it does before a push."""
    folder = Path(trainer.args.output_dir)
    section = []
    if trainer.is_world_process_zero():
        with log_failure("read the model card"):
            section = model_card.read_section(folder)

    result = invoke(original, call)
    if section:
        with log_failure("add the verdict to the model card"):
            model_card.write_section(folder, section)
    return result


def _is_weight_sync(folder: Path, call: Call) -> bool:
    """Whether this save only hands the current weights to vLLM.

    The asynchronous trainers of TRL and Axolotl do that at every step, and soon delete the folder.
    """
    is_temporary = folder.name.startswith(".") or folder.parent.name.startswith("lora_sync_")
    return is_temporary and argument(call, "state_dict") is not None


def _save_what_stock_omits(trainer: Trainer, session: SaveSession) -> None:
    """Save the adapter under FSDP's sharded state dict, with which the stock `save_model` writes nothing.

    It gathers only for a checkpoint, because only then do all ranks call `save_model`.
    """
    with log_failure(f"save the adapter to {session.folder}"):
        if session.is_checkpoint:
            session.training.gather()
        if session.training.info.settings.writes:
            session.training.info.model.save_pretrained(str(session.folder))
            if trainer.processing_class is not None and session.verifies:
                trainer.processing_class.save_pretrained(str(session.folder))
