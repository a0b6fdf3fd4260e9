"""What lasts from one save to the next."""

import functools
import time
from collections.abc import Container

import torch

from servable_lora.training import live_base, live_model
from servable_lora.training.arguments import Options
from servable_lora.training.base_drift import BaseSample
from servable_lora.training.comparisons import Comparisons
from servable_lora.training.deployer import Deployer
from servable_lora.training.live_model import SavedNames
from servable_lora.training.live_passes import LivePasses
from servable_lora.training.live_probe import ProbeRecorder
from servable_lora.training.log import log_failure
from servable_lora.training.run_info import RunInfo
from servable_lora.training.run_record import RunRecord
from servable_lora.training.saving.exports import Exports
from servable_lora.training.saving.history import SaveHistory
from servable_lora.training.saving.manifests import SavedAdapter, with_replaced
from servable_lora.training.sharding.gather import Gather
from servable_lora.training.sharding.ranks import RankError, together
from servable_lora.training.sharding.roll_call import RollCall
from servable_lora.training.smoke_scheduler import SmokeScheduler, time_to_spare
from servable_lora.training.upstream import StateDict


class RunState:
    def __init__(self, info: RunInfo, options: Options, shards: Gather | None, outermost: torch.nn.Module) -> None:
        self.info = info
        self.options = options
        self.shards = shards
        self.history = SaveHistory(info, options)
        task = live_model.probed_task(info.model, has_value_head=info.has_value_head)
        self.exports = None
        if options.export_dir:
            self.exports = Exports(options.export_dir, info.settings.output_dir)
        self.deployer = None
        if options.deployment:
            self.deployer = Deployer(info, options.deployment, options.engines)
        self.probes_checkpoints = bool(options.smoke or (self.deployer and self.deployer.follows_best))
        """Whether each checkpoint gets a probe. It is the same on every rank."""
        passes = LivePasses(info, outermost, shards)
        self.comparisons = Comparisons(info, passes, self.gather, lambda: self.record, self.history)
        self.probes = None
        if task and (options.smoke or options.probe or self.deployer):
            self.probes = ProbeRecorder(info, passes, task)
        self.smoke = None
        if options.smoke:
            self.smoke = SmokeScheduler(info, options.smoke, self.history, self.exports)
        self.recent: list[SavedAdapter] = []
        """The last checkpoint and the best one. Training ends with the weights of one of them, or of none."""
        self.base_starts: dict[str, live_base.Start] = {}
        self.base_vocab_size: int | None = None
        """The ranks agree on this size, since it decides whether the embeddings are gathered."""
        self.changed_at = time.time()
        """When the weights were last updated."""
        self.has_ended = False
        self.enabled = True
        """False leaves every later save to the stock code."""
        self.roll_call = RollCall()
        self._base_sample: BaseSample | None = None

    def sample_base(self, earlier: "RunState | None") -> None:
        """Sample the base model's weights, or keep an earlier sample.

        A change of those weights counts from the first `train()` of this model.
        """
        if earlier and earlier.info.model is self.info.model:
            if "record" in vars(earlier):  # the cached property has been computed
                self._base_sample = earlier.record.base_sample
            else:
                self._base_sample = earlier._base_sample
            self.base_starts = earlier.base_starts

        is_flattened = self.info.sharding == "fsdp1" and self.shards  # the sample from before that is kept
        if self.info.settings.rank == 0 and not (is_flattened or self._base_sample):
            with log_failure("sample the base model's weights"):
                self.base_starts = live_base.sample(self.info.model)

    @functools.cached_property
    def record(self) -> RunRecord:
        return RunRecord(self.info, self.options, self._base_sample, self.base_starts)

    def add_checkpoint(self, saved: list[SavedAdapter]) -> None:
        best = [earlier for earlier in self.recent if earlier.report.step == self.info.progress.best_global_step]
        self.recent = best + saved
        if self.smoke:
            self.smoke.add_checkpoint(saved)

    def revise_checkpoint(self, saved: SavedAdapter) -> None:
        """Replace what is kept of an earlier checkpoint, whose manifest has been written again."""
        self.history.revise(saved)
        self.recent = with_replaced(self.recent, saved)
        if self.smoke:
            self.smoke.revise_checkpoint(saved)

    def deploy(self, saved: SavedAdapter, *, is_checkpoint: bool) -> None:
        """Deploy a checkpoint if it is the best so far, or after training the first save with the final weights."""
        if self.deployer and self.info.settings.rank == 0 and not self.history.halted:
            with log_failure(f"deploy {saved.report.path}"):
                if is_checkpoint:
                    self.deployer.add_checkpoint(saved)
                elif self.has_ended:
                    self.deployer.add_final(saved)

    def wait_for_background(self, *, in_default_group: bool = False) -> None:
        """Wait once training has ended, so that the program does not exit before its uploads and its deployment."""
        workers = [worker for worker in (self.exports, self.deployer) if worker]
        for worker in workers:
            seconds = time_to_spare(self.info.settings, in_default_group=in_default_group)
            worker.wait(seconds / len(workers))

    def saved_names(self) -> SavedNames:
        return SavedNames(self.info.model, self.base_vocab_size)

    def gather(self, names: Container[str] | None = None) -> StateDict:
        """Gather the named tensors on the writing ranks. By default, these are the tensors of the adapters.

        Every rank must call it. If it fails on one, it raises `RankError` on all.
        """
        if self.shards is None:
            return self._parameters(names or self.saved_names())
        try:
            with together(self.info.settings.device) as failures:
                state = self.shards.gather(names or self.saved_names(), failures, keep=self.info.settings.writes)
        except RankError:
            self.shards.release()
            raise
        return state

    def _parameters(self, names: Container[str]) -> StateDict:
        return {name: tensor for name, tensor in self.info.model.named_parameters() if name in names}

    def current_weights(self) -> StateDict | None:
        """Return the adapters as they are now, if this rank knows them. It does not communicate."""
        if self.shards:
            return self.shards.whole(self.saved_names())
        return self.gather()

    def release(self) -> None:
        if self.shards:
            self.shards.release()
