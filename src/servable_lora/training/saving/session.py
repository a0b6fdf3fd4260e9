"""One save, from the gather to the export."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from servable_lora.artifacts.adapter import WEIGHTS_FILES, holds_adapter
from servable_lora.artifacts.evidence import Probe
from servable_lora.repair.arrays import LazyArray
from servable_lora.storage import temporary
from servable_lora.training import live_model
from servable_lora.training.log import log_failure, logger
from servable_lora.training.patching import Call, argument, invoke, replaced
from servable_lora.training.run_state import RunState
from servable_lora.training.saving import manifests
from servable_lora.training.saving.conversion import read_in_servable_form
from servable_lora.training.saving.staging import (
    EmptyWeightsError,
    embedding_choice,
    save_staged,
    skipping_idle_filter,
    sorted_sets,
)
from servable_lora.training.sharding.ranks import RankError
from servable_lora.training.smoke_scheduler import time_to_spare
from servable_lora.training.upstream import StateDict

T = TypeVar("T")

_WRITER_WAIT_SECONDS = 5
_CLOCK_STEP = 0.01  # the kernel's clock for file times lags by up to this much
_NO_COPY = (
    "the model is sharded, and this rank holds no current copy of the adapter. "
    "Call trainer.save_model() on every rank, which gathers one (under FSDP, with FULL_STATE_DICT)"
)


@dataclass
class SaveSession:
    """All the state that a save has."""

    training: RunState
    folder: Path
    is_checkpoint: bool = False
    stock_gathers: Sequence[tuple[object, str]] = ()
    """The methods through which this save would gather the whole model."""
    selected_adapters: Sequence[str] | None = None
    converted_against: Path | None = None
    """The initial adapter, if PEFT was asked to convert to plain LoRA as it saves."""
    verifies: bool = True
    """False once it is clear that the folder gets no new adapter from this session."""
    probe: Probe | None = None
    value_head: Mapping[str, LazyArray] = field(default_factory=dict)
    saved: Sequence[manifests.SavedAdapter] = ()
    """The saved adapters, once they have been verified."""
    written: bool = False
    started: float = field(default_factory=time.time)
    _gathered: bool = False

    def run(self, write: Callable[[], T]) -> T:
        """Save, and then verify what was saved.

        `write` is the stock save. It calls `save_pretrained`, which leads to `write_adapters` below.
        """
        result = self.save(write)
        self.verify()
        return result

    def save(self, write: Callable[[], T]) -> T:
        # 1. Gather and write, on every rank that the user or the trainer called.
        if self.is_checkpoint:
            self.training.comparisons.catch_up()
        if self.training.probes and self.training.probes_checkpoints and self.is_checkpoint:
            self.probe = self.training.probes.record()
        with self._gathering_only_adapters():
            return write()

    def verify(self) -> None:
        """Verify the save on the ranks that write files. It does not communicate, and a failure is only logged."""
        if self.training.info.settings.writes:
            with log_failure(f"verify {self.folder}"):
                self._verify()

    def _verify(self) -> None:
        training = self.training
        record = training.record
        training.comparisons.wait_for_save()
        folders = live_model.adapter_folders(training.info.model)
        trained = [name for name in folders if name not in record.frozen_adapters]

        # 2. Read each adapter back, check it, and convert it if an engine needs another form.
        adapters = {}
        for name in trained:
            folder = self.folder / folders[name]
            if self._has_saved(name, folder):
                adapters[name] = read_in_servable_form(record, folder, name, self.converted_against, self.value_head)

        # 3. Add the live model's log-probabilities. After training, also run the smoke test.
        probes = training.probes
        if probes and probes.adapter in adapters:
            if self.is_checkpoint:
                probe = self.probe
            else:
                probe = probes.final(training.current_weights)
            adapters[probes.adapter] = record.with_probe(adapters[probes.adapter], probe)
        if training.smoke and training.has_ended:
            tested = training.smoke.test_now(list(adapters.values()))
            adapters = dict(zip(adapters, tested, strict=True))

        # 4. Write the manifests, and export.
        saved = manifests.write_all(self.folder, folders, adapters, record.libraries)
        if training.exports:
            saved = [training.exports.add(adapter, is_first=adapter.name == trained[0]) for adapter in saved]
        self.saved = saved

        # 5. Log the verdict, and deploy.
        training.history.add(saved, is_checkpoint=self.is_checkpoint)
        if self.is_checkpoint:
            training.add_checkpoint(saved)
        if saved and saved[0].name == trained[0]:
            training.deploy(saved[0], is_checkpoint=self.is_checkpoint)
        if saved and training.has_ended:
            training.wait_for_background()
            if training.info.loop.saves_final_adapter:
                training.history.add_final(saved[0])

    def _has_saved(self, name: str, folder: Path) -> bool:
        """Whether this session has saved the adapter in the folder, and should verify it.

        The files of an earlier save must not get this save's manifest. A checkpoint without an adapter counts as saved,
        so that it is reported.
        """
        if self.is_checkpoint and not holds_adapter(folder):
            return True
        # A subclass may save without `save_pretrained`.
        is_new = self.written or not holds_adapter(folder) or _is_being_saved(folder, self.started)
        if not (self.verifies and is_new):
            return False
        return not self.selected_adapters or name in self.selected_adapters

    @contextlib.contextmanager
    def _gathering_only_adapters(self) -> Iterator[None]:
        """Replace the gather of the whole model, so that the ranks meet exactly where they would without us."""
        with contextlib.ExitStack() as stack:
            for owner, name in self.stock_gathers:
                gather = functools.partial(self._gather, getattr(owner, name))
                stack.enter_context(replaced(owner, name, gather))
            yield

    def _gather(self, stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        try:
            adapters = self.training.gather()
        except RankError as error:
            self.training.history.warn_once(
                f"Could not gather only the adapter ({error}). The trainer's own gather is used."
            )
            return stock(*args, **kwargs)
        finally:
            self._gathered = True
        # The stock trainer only hands the result to `save_pretrained`. Others may need the whole model.
        if self.training.info.saves_only_adapters:
            return adapters
        return stock(*args, **kwargs)

    def gather_if_every_rank_saves(self, call: Call) -> Call:
        """Gather the adapter under FSDP if every rank calls `save_pretrained`, as PEFT's own method does.

        Return the call to go on with, in which a state dict of shards has been replaced by the whole tensors.
        """
        training = self.training
        info = self.training.info
        given = argument(call, "state_dict")
        if training.shards is None or not info.sharding.startswith("fsdp"):
            return call

        from torch.distributed.tensor import DTensor  # not every build of torch has it

        from servable_lora.training.sharding.fsdp import Fsdp1

        names = training.saved_names()
        step = info.progress.global_step
        wanted = {name: tensor for name, tensor in (given or {}).items() if name in names}
        has_shards = any(isinstance(tensor, DTensor) for tensor in wanted.values())
        if given is not None and not has_shards:  # the caller has gathered
            return call
        if isinstance(training.shards, Fsdp1) and training.shards.is_summoned(names):  # the caller has gathered
            return call

        if given is None and info.settings.rank == 0 and training.shards.whole(names) is not None:
            training.roll_call.call_off(step)
            return call
        if not training.roll_call.everyone_is_here(step, time_to_spare(info.settings)):
            return call

        self._gathered = True
        if given is None:
            training.gather()
            return call

        whole = dict(wanted)
        for name, tensor in wanted.items():
            if isinstance(tensor, DTensor):
                whole[name] = tensor.full_tensor()
        return call.signature.bind(*call.args, **{**call.kwargs, "state_dict": whole})

    def write_adapters(self, save_pretrained: Callable[..., Any], call: Call) -> Any:
        """Write the adapters with the stock `save_pretrained`, through a hidden folder if possible.

        It does not communicate, because users call `save_pretrained` on one rank as often as on all.
        """
        stock_errors: list[Exception] = []
        changes: dict[str, Any] = {}

        def stock(**more: Any) -> Any:
            try:
                return invoke(save_pretrained, call, **changes, **more)
            except Exception as error:
                stock_errors.append(error)
                raise

        is_given = False
        with log_failure("inspect the state dict"):
            if self.training.shards:
                is_given = _is_whole(argument(call, "state_dict"), self.training.saved_names())
        with log_failure(f"save to {self.folder} through a hidden folder", unless=stock_errors):
            return self._write_staged(stock, call, changes)

        # A fault of ours must not cost the save.
        has_whole_adapter = is_given or self._gathered or changes.get("state_dict")
        if self.training.shards and not has_whole_adapter:
            return self._refuse(_NO_COPY)
        self.written = True
        return stock()

    def _write_staged(self, stock: Callable[..., Any], call: Call, changes: dict[str, Any]) -> Any:
        """Write through a hidden folder, and fill `changes` with the arguments that `stock` adds to the user's call."""
        training = self.training
        names = self.training.saved_names()
        is_main = argument(call, "is_main_process", True)
        self.verifies &= bool(is_main)
        may_be_resized = training.base_vocab_size is None or names.has_embeddings
        changes |= embedding_choice(training.info.model, call, resized=may_be_resized)

        if training.shards and not _is_whole(argument(call, "state_dict"), names):
            if not (is_main and training.info.settings.writes):
                if is_main and not self._gathered:
                    self._report_if_left_stale()
                return None
            changes["state_dict"] = training.shards.whole(names)
            if changes["state_dict"] is None:
                return self._refuse(_NO_COPY)
        if not is_main:
            return stock()

        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(skipping_idle_filter())
                if training.info.settings.world_size > 1:
                    stack.enter_context(sorted_sets(training.info.model))
                save_staged(
                    self.folder, lambda stage: stock(save_directory=str(stage)), is_writer=training.info.settings.writes
                )
        except EmptyWeightsError:
            return self._refuse("the adapter's tensors were empty or missing")
        self.written = True
        return None

    def _report_if_left_stale(self) -> None:
        """Log an error if the folder keeps an old adapter, because this rank has no weights to write.

        That is harmless if the writing rank makes the same call, so wait a little for it to begin.
        """
        deadline = time.monotonic() + _WRITER_WAIT_SECONDS
        subfolders = live_model.adapter_folders(self.training.info.model)
        folders = [self.folder / subfolder for subfolder in subfolders.values()]
        while any(map(holds_adapter, folders)):
            if any(_is_being_saved(folder, self.training.changed_at) for folder in [self.folder, *folders]):
                return
            if time.monotonic() > deadline:
                self._refuse("the model is sharded, so only rank 0 can save it, and rank 0 has not begun to")
                return
            time.sleep(0.02)

    def _refuse(self, reason: str) -> None:
        earlier = ""
        if self.folder.exists():
            earlier = " Any adapter in that folder is from an earlier save."
        logger.error("No weights were written to %s: %s.%s", self.folder, reason, earlier)
        self.verifies = False


def _is_being_saved(folder: Path, since: float) -> bool:
    """Whether a save into the folder is running, or has been made since the given time."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            is_from_a_save = path.name in WEIGHTS_FILES or path.name.startswith(temporary.PREFIX)
            if is_from_a_save and path.stat().st_mtime >= since - _CLOCK_STEP:
                return True
    return False


def _is_whole(state: StateDict | None, names: live_model.SavedNames) -> bool:
    """Whether the caller has gathered the adapter. What is still sharded is empty, or is a subclass like `DTensor`."""
    tensors = [tensor for name, tensor in (state or {}).items() if name in names]
    if not tensors:
        return False
    return all(tensor.numel() and type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors)
