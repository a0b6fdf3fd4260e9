"""The hold on a trainer's saves.

`on_save` is too late and too little: it fires after the Hub push and the rotation, and not at all for the final
save. So the trainer's `save_model` and the model's `save_pretrained` are wrapped.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft import PeftModel

from servable_lora.report import AdapterReport
from servable_lora.target.server import Target
from servable_lora.training import live
from servable_lora.training.buckets import NoRoomError
from servable_lora.training.job import Job
from servable_lora.training.log import contained, logger
from servable_lora.training.patching import Call, argument, invoke, replaced, wrap_method
from servable_lora.training.run import Run
from servable_lora.training.shards import Shards, StateDict
from servable_lora.training.staging import EmptyWeightsError, save_staged

_NO_COPY = (
    "No weights were written to %s: the model is sharded, and this rank holds no current copy of the adapter. "
    "Call trainer.save_model() on every rank, which gathers one. Any adapter that is in that folder is an earlier one."
)


class Saves:
    """Makes each save of one training run whole, and hands the reports on it to `on_reports`."""

    def __init__(self, trainer: Any, target: Target, on_reports: Callable[[list[AdapterReport]], None]) -> None:
        self.job, self._target, self._on_reports = Job.of(trainer), target, on_reports
        self.base_vocab_size: int | None = None
        """Agreed between the ranks, since it decides whether the embeddings are gathered."""
        self._shards = _shards_of(trainer, self.job)
        self._fell_back = False
        self._pending: dict[Path, bool] = {}  # the folders that `save_model` is writing, and whether it was refused
        wrap_method(trainer, "save_model", functools.partial(self._save_model, trainer))
        if self.job.model is not None:
            wrap_method(self.job.model, "save_pretrained", self._save_pretrained)

    @functools.cached_property
    def run(self) -> Run:
        return Run(self.job, self._target)

    def gather(self) -> None:
        """Give the writing ranks a whole copy of a sharded adapter. Every rank must call it."""
        if self._shards:
            self._shards.gather(self._names(), keep=self.job.writes)

    def release(self) -> None:
        if self._shards:
            self._shards.release()

    def _names(self) -> live.SavedNames:
        return live.SavedNames(self.job.model, self.base_vocab_size)

    def _save_model(self, trainer: Any, original: Callable[..., Any], call: Call) -> Any:
        model = self.job.model
        if model is None or live.lora_model(trainer.model) is not model:  # merged and unloaded, say
            return invoke(original, call)
        folder = Path(argument(call, "output_dir") or trainer.args.output_dir)
        # With push_to_hub, this call makes a second one and then uploads. That one takes the folder and certifies it.
        self._pending[folder] = False
        try:
            with contextlib.ExitStack() as stack:
                # Stand in for the whole-model gather, so that the ranks meet exactly where they would without us.
                for owner, name in self._shards.stock_gathers(trainer) if self._shards else ():
                    stack.enter_context(replaced(owner, name, functools.partial(self._stand_in, getattr(owner, name))))
                result = invoke(original, call)
        finally:
            refused = self._pending.pop(folder, True)
        if not refused:
            self._certify(folder)
        return result

    def _stand_in(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._shards is not None
        try:
            self.gather()
        except (NoRoomError, AttributeError, TypeError) as error:  # these strike every rank alike
            if self.job.writes and not self._fell_back:
                logger.warning("Could not gather the adapter alone (%s). The trainer's own gather is used.", error)
            self._fell_back = True
            return stock(*args, **kwargs)
        return self._shards.whole(self._names()) if self.job.writes else None

    def _save_pretrained(self, original: Callable[..., Any], call: Call) -> Any:
        """Adds no communication, because users call it on one rank as often as on all."""
        if argument(call, "push_to_hub"):  # transformers' own option, which uploads the folder that it is given
            return invoke(original, call)
        folder = Path(argument(call, "save_directory"))
        is_main = argument(call, "is_main_process", True)
        writes = is_main and self.job.writes
        changes = self._embedding_choice(call)

        if self._shards and not _is_whole(argument(call, "state_dict"), names := self._names()):
            if not writes:
                return None
            changes["state_dict"] = self._shards.whole(names)
            if changes["state_dict"] is None:
                return self._refuse(folder, _NO_COPY)
        if not is_main:
            return invoke(original, call, **changes)

        try:
            # When every rank saves to one folder, the others must not replace what the writing rank has verified.
            save_staged(folder, lambda to: invoke(original, call, save_directory=str(to), **changes), replace=writes)
        except EmptyWeightsError:
            return self._refuse(folder, "No weights were written to %s: the adapter's tensors were empty or missing.")
        if writes and folder not in self._pending:
            converted = argument(call, "path_initial_model_for_weight_conversion") is not None
            self._certify(folder, argument(call, "selected_adapters"), converted=converted)
        return None

    def _embedding_choice(self, call: Call) -> dict[str, Any]:
        """Left to itself, PEFT asks the Hub at every save whether the vocabulary has changed. We know."""
        if not isinstance(self.job.model, PeftModel) or argument(call, "save_embedding_layers", "auto") != "auto":
            return {}
        known_unchanged = self.base_vocab_size is not None and not self._names().has_embeddings
        return {"save_embedding_layers": False} if known_unchanged else {}

    def _refuse(self, folder: Path, message: str) -> None:
        logger.error(message, folder)
        if folder in self._pending:
            self._pending[folder] = True

    def _certify(self, folder: Path, names: list[str] | None = None, *, converted: bool = False) -> None:
        if self.job.writes:
            with contained(f"verify {folder}"):
                self._on_reports(self.run.certify(folder, names, converted=converted))


def _shards_of(trainer: Any, job: Job) -> Shards | None:
    if job.model is None or job.sharding != "zero3":
        return None
    from servable_lora.training import zero3

    return zero3.Zero3(job.model, job.args.device) if zero3.can_gather(trainer) else None


def _is_whole(state: StateDict | None, names: live.SavedNames) -> bool:
    """Whether the caller has gathered the adapter."""
    return bool(state) and all(tensor.numel() for name, tensor in (state or {}).items() if name in names)
