"""The hold on a trainer's saves.

`on_save` is too late and too little: it fires after the Hub push and the rotation, and not at all for the final
save. So the trainer's `save_model` and the model's `save_pretrained` are wrapped.
"""

import contextlib
import functools
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from servable_lora.model.adapter import PISSA_HELPERS, holds_adapter
from servable_lora.smoke.options import Smoke
from servable_lora.target.server import Target
from servable_lora.training import hub, initial, live, repeats
from servable_lora.training.buckets import GatherMemoryError
from servable_lora.training.job import Job
from servable_lora.training.log import contained, logger
from servable_lora.training.outcomes import Outcomes
from servable_lora.training.patching import Call, argument, invoke, replaced, wrap_method
from servable_lora.training.run import Run
from servable_lora.training.shards import Shards, StateDict
from servable_lora.training.staging import EmptyWeightsError, save_staged
from servable_lora.training.trials import Trials

_NO_COPY = (
    "the model is sharded, and this rank holds no current copy of the adapter. "
    "Call trainer.save_model() on every rank, which gathers one (under FSDP, with FULL_STATE_DICT)"
)


class Saves:
    """Makes each save of one training run whole, and hands its verdict to `outcomes`."""

    def __init__(self, trainer: Any, job: Job, target: Target, outcomes: Outcomes, smoke: Smoke | None) -> None:
        self.job, self._target, self.outcomes = job, target, outcomes
        self.base_vocab_size: int | None = None
        """Agreed between the ranks, since it decides whether the embeddings are gathered."""
        self._shards = _shards_of(trainer, job)
        self._repeats = repeats.Repeats(job.model)
        self.trials = None
        if smoke and job.model is not None:
            self.trials = Trials(job, trainer.model_wrapped, smoke, outcomes, self._weights, sharded=bool(self._shards))
        self._fell_back = self._is_off = False
        self._pending: dict[Path, bool] = {}  # the folders that `save_model` is writing, and whether it was refused
        wrap_method(trainer, "save_model", functools.partial(self._save_model, trainer))
        if job.model is not None:
            wrap_method(job.model, "save_pretrained", self._save_pretrained)
            hub.upload_manifests(trainer)

    @functools.cached_property
    def run(self) -> Run:
        return Run(self.job, self._target)

    def gather(self) -> StateDict:
        """Give the writing ranks a whole copy of a sharded adapter. Every rank must call it."""
        return self._shards.gather(self._names(), keep=self.job.writes) if self._shards else {}

    def release(self) -> None:
        if self._shards:
            self._shards.release()

    def stand_down(self) -> None:
        """Leave every later save to the stock code."""
        self._is_off = True

    def _names(self) -> live.SavedNames:
        return live.SavedNames(self.job.model, self.base_vocab_size)

    def keep_initial_adapters(self) -> None:
        """Every rank must call it."""
        shards = self._shards
        gather = functools.partial(shards.gather, keep=self.job.writes) if shards else self._parameters
        if self.job.model is not None and not self.job.is_split_otherwise:
            initial.keep(self.job, gather, lambda: self.run)

    def _weights(self) -> StateDict | None:
        """The adapter as it is now, if this rank knows it."""
        return self._shards.whole(self._names()) if self._shards else self._parameters(self._names())

    def _parameters(self, names: Container[str]) -> StateDict:
        return {name: tensor for name, tensor in self.job.model.named_parameters() if name in names}

    def _save_model(self, trainer: Any, original: Callable[..., Any], call: Call) -> Any:
        model = self.job.model
        if self._is_off or model is None or live.lora_model(trainer.model) is not model:  # merged and unloaded, say
            return invoke(original, call)
        folder = Path(argument(call, "output_dir") or trainer.args.output_dir)
        by_trainer = argument(call, "_internal_call", False)
        checkpoint = by_trainer and trainer.is_in_train and folder.name == f"checkpoint-{trainer.state.global_step}"
        gathers = self._shards.stock_gathers(trainer) if self._shards else []

        if checkpoint and self.trials:
            self.trials.record()

        # With push_to_hub, this call makes a second one and then uploads. That one takes the folder and certifies it.
        self._pending[folder] = False
        try:
            if self._shards and not gathers:
                self._save_what_stock_omits(trainer, folder, checkpoint)
            with contextlib.ExitStack() as stack:
                # Stand in for the whole-model gather, so that the ranks meet exactly where they would without us.
                for owner, name in gathers:
                    stack.enter_context(replaced(owner, name, functools.partial(self._stand_in, getattr(owner, name))))
                if self.outcomes.halted and trainer.args.push_to_hub and not by_trainer:
                    logger.warning("This save is not pushed to the Hub, because a bad checkpoint ended the run.")
                    stack.enter_context(replaced(trainer.args, "push_to_hub", False))
                result = invoke(original, call)
        finally:
            refused = self._pending.pop(folder, True)
        if not refused or (checkpoint and not holds_adapter(folder)):
            self._certify(folder, checkpoint=checkpoint)
        return result

    def _stand_in(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            adapter = self.gather()
        except (GatherMemoryError, AttributeError, TypeError) as error:  # these strike every rank alike
            if self.job.writes and not self._fell_back:
                logger.warning("Could not gather the adapter alone (%s). The trainer's own gather is used.", error)
            self._fell_back = True
            return stock(*args, **kwargs)
        # The stock trainer only hands the result to `save_pretrained`. Others may need the whole model.
        return adapter if self.job.saves_plainly else stock(*args, **kwargs)

    def _save_what_stock_omits(self, trainer: Any, folder: Path, checkpoint: bool) -> None:
        """With FSDP's sharded state dict, `save_model` writes nothing, and all ranks call it only for a checkpoint."""
        with contained(f"save the adapter to {folder}"):
            if checkpoint:
                self.gather()
            if self.job.writes:
                self.job.model.save_pretrained(str(folder))
                if trainer.processing_class is not None and not self._pending[folder]:
                    trainer.processing_class.save_pretrained(str(folder))

    def _save_pretrained(self, original: Callable[..., Any], call: Call) -> Any:
        """Adds no communication, because users call it on one rank as often as on all."""
        if self._is_off or argument(call, "push_to_hub"):  # with which transformers uploads the folder that it gets
            return invoke(original, call)
        folder, names = Path(argument(call, "save_directory")), self._names()
        is_main = argument(call, "is_main_process", True)
        writes = is_main and self.job.writes
        changes = self._embedding_choice(call, names)

        if self._shards and not _is_whole(argument(call, "state_dict"), names):
            if not writes:
                return None
            changes["state_dict"] = self._shards.whole(names)
            if changes["state_dict"] is None:
                return self._refuse(folder, _NO_COPY)
        if not is_main:
            return invoke(original, call, **changes)

        try:
            # When every rank saves to one folder, the others must not replace what the writing rank has verified.
            with self._same_config_on_every_node():
                save_staged(folder, functools.partial(self._write, original, call, changes), replace=writes)
        except EmptyWeightsError:
            return self._refuse(folder, "the adapter's tensors were empty or missing")
        if writes and folder not in self._pending and folder.name not in PISSA_HELPERS:
            start = argument(call, "path_initial_model_for_weight_conversion")
            self._certify(folder, argument(call, "selected_adapters"), start and Path(start))
        return None

    def _write(self, original: Callable[..., Any], call: Call, changes: dict[str, Any], folder: Path) -> None:
        def stock(to: Path) -> None:
            invoke(original, call, save_directory=str(to), **changes)

        if self._shards and repeats.is_stock(original):
            options = {**call.arguments, **call.kwargs, **changes}
            others = {name: options[name] for name in options.keys() - {"save_directory", "state_dict", "kwargs"}}
            self._repeats.save(folder, options["state_dict"], others, stock)
        else:
            stock(folder)

    def _embedding_choice(self, call: Call, names: live.SavedNames) -> dict[str, Any]:
        """Left to itself, PEFT asks the Hub at every save whether the vocabulary has changed. We know."""
        undecided = isinstance(self.job.model, PeftModel) and argument(call, "save_embedding_layers", "auto") == "auto"
        unchanged = self.base_vocab_size is not None and not names.has_embeddings
        return {"save_embedding_layers": False} if undecided and unchanged else {}

    def _same_config_on_every_node(self) -> contextlib.ExitStack:
        """PEFT writes a set in its process's order. Nodes that share a folder would then spoil each other's hashes."""
        stack = contextlib.ExitStack()
        for config in self.job.model.peft_config.values() if self.job.args.save_on_each_node else ():
            for name, value in list(vars(config).items()):
                if isinstance(value, set):
                    stack.enter_context(replaced(config, name, sorted(value)))
        return stack

    def _refuse(self, folder: Path, reason: str) -> None:
        earlier = " The adapter in that folder is from an earlier save." if holds_adapter(folder) else ""
        logger.error("No weights were written to %s: %s.%s", folder, reason, earlier)
        if folder in self._pending:
            self._pending[folder] = True

    def _certify(
        self, folder: Path, names: list[str] | None = None, start: Path | None = None, *, checkpoint: bool = False
    ) -> None:
        if self.job.writes:
            with contained(f"verify {folder}"):
                subjects = self.run.read(folder, names, start)
                if self.trials:
                    subjects = self.trials.saved(subjects, checkpoint=checkpoint)
                self.outcomes.record(self.run.certify(folder, subjects), checkpoint=checkpoint)
                if self.trials and checkpoint:
                    self.trials.submit(subjects)


def _shards_of(trainer: Any, job: Job) -> Shards | None:
    if job.model is None:
        return None
    if job.sharding == "zero3":
        from servable_lora.training import zero3

        return zero3.Zero3(job.model, job.args.device) if zero3.can_gather(trainer) else None
    if job.sharding.startswith("fsdp"):
        from servable_lora.training import fsdp

        return fsdp.shards_of(trainer.model_wrapped, job.model, job.args.device)
    return None


def _is_whole(state: StateDict | None, names: live.SavedNames) -> bool:
    """Whether the caller has gathered the adapter. What is still sharded is empty, or is a subclass like `DTensor`."""
    tensors = [tensor for name, tensor in (state or {}).items() if name in names]
    return bool(tensors) and all(t.numel() and type(t) in (torch.Tensor, torch.nn.Parameter) for t in tensors)
