"""One training run's saves, from the preflight to the last upload. The callback and `save` both go through it."""

import functools
import gc
import inspect
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from servable_lora.artifacts.report import AdapterReport, Report
from servable_lora.errors import PreflightError
from servable_lora.smoke.tester import SmokeTester
from servable_lora.storage import temporary
from servable_lora.storage.deadlines import within
from servable_lora.storage.object_storage import Bucket
from servable_lora.training import ending, initial_adapter
from servable_lora.training.arguments import Options
from servable_lora.training.log import log_failure, logger
from servable_lora.training.patching import without_wrapping
from servable_lora.training.preflight import PreflightResult, check_setup, without_lora
from servable_lora.training.run_info import Framework, RunInfo, RunSettings
from servable_lora.training.run_state import RunState
from servable_lora.training.saving.session import SaveSession
from servable_lora.training.sharding.gather import Gather
from servable_lora.training.sharding.ranks import RankError, from_every_rank, together
from servable_lora.training.smoke_scheduler import SmokeScheduler, time_to_spare


class _Start(NamedTuple):
    """What one rank has found before the first step."""

    is_attached: bool
    vocab_size: int | None = None
    preflight: PreflightResult | None = None
    bucket_error: str | None = None


class Run:
    """The saves of one training run.

    A loop calls `attach` and `begin`, then `begin_step` and `end_step` around each step, `save` and `after_checkpoint`
    for each checkpoint, and last `end`. Every rank must make each of these calls. A loop that writes its own files puts
    a `SaveSession` around that instead of calling `save`.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.framework = Framework()
        self.state: RunState | None = None
        """None while there is no model whose saves we can verify."""
        self.lacks_lora = False

    def attach(
        self, info: RunInfo, shards: Gather | None, outermost: torch.nn.Module, earlier: RunState | None = None
    ) -> RunState:
        """Attach the run to a model. `earlier` is an earlier state, whose sample of the base model is kept."""
        state = RunState(info, self._with_smoke_version(info.settings), shards, outermost)
        state.sample_base(earlier)
        self.state = state
        return state

    def begin(self, settings: RunSettings) -> None:
        """Check the set-up and prepare for the first save. Raises `PreflightError` on every rank or on none."""
        if settings.save_on_each_node:
            self._share_base_sample()
        starts = from_every_rank(self._look_at_setup(settings))
        bucket_errors = [start.bucket_error for start in starts if start.bucket_error]
        if bucket_errors:
            self._stop_or_warn(bucket_errors[0], is_fatal=True, logs=True)
        if self.state and not all(start.is_attached for start in starts):  # or its gathers would wait for that rank
            self.state.enabled = False
            self.state = None
        preflight = starts[0].preflight
        if preflight:
            self._stop_or_warn(preflight.message, is_fatal=preflight.fatal, logs=settings.writes)

        state = self.state
        if state is None:
            return
        state.base_vocab_size = starts[0].vocab_size
        if preflight:
            state.history.logged.update(preflight.findings)
        with log_failure("keep the initial adapter"):
            initial_adapter.keep(state)
        if state.probes:
            state.probes.begin()
        if settings.writes:
            with log_failure("prepare for the first save"):
                self._prepare_writing(state, can_export=not bucket_errors)

    def begin_step(self) -> None:
        self.release()
        if self.state:
            self.state.info.loop.begin_step()
            self.state.comparisons.begin_step()

    def see_batch(self, batch: object) -> None:
        if self.state:
            self.state.comparisons.see_batch(batch)

    def note_update(self) -> None:
        """Record that the weights have just changed."""
        if self.state:
            self.state.changed_at = time.time()
            self.state.comparisons.stop_watching()

    def end_step(self, *, is_last: bool = False) -> bool:
        """Return whether to save a checkpoint now, because the run has a fault at which `on_failure` ends it."""
        if self.state is None:
            return False
        self.state.comparisons.end_step()
        return self.options.on_failure != "warn" and self.state.comparisons.needs_checkpoint(is_last_step=is_last)

    def release(self) -> None:
        """Drop the gathered adapter, before training goes on."""
        if self.state:
            with log_failure("release the gathered adapter"):
                self.state.release()

    def save(
        self, folder: Path, *, tokenizer: Any = None, is_checkpoint: bool = False, is_final: bool = False
    ) -> Report:
        """Gather, write and verify the adapter. Every rank gets the same report, or the same `OSError`."""
        state = self.state
        assert state is not None
        session = SaveSession(state, folder, is_checkpoint)
        stock = without_wrapping(state.info.model, "save_pretrained")
        try:
            session.save(functools.partial(_gather_and_write, session, stock, tokenizer))
        except RankError as error:
            raise OSError(f"The adapter could not be saved to {folder}: {error}") from None
        session.verify()
        if is_final and session.saved:
            state.history.add_final(session.saved[0])

        rows: list[AdapterReport] = []
        for saved in session.saved:
            rows += saved.rows
        return Report(from_every_rank(tuple(rows))[0])

    def after_checkpoint(self) -> bool:
        """Return whether training must stop, once a checkpoint is complete. It raises if `on_failure` says so."""
        if self.state is None:
            return False
        return self.state.history.act_on_checkpoint()

    def end(self, best_step: int | None = None, *, compares: bool = True) -> None:
        """Do the work at the end of training that needs the trained model on every rank.

        `best_step` is the step of the best checkpoint, if the loop has loaded it. Without `compares`, the rows and
        the forward pass are left out.
        """
        state = self.state
        if state is None:
            return
        settings = state.info.settings
        state.has_ended = True
        if settings.writes:
            with log_failure("note the best step"):
                state.record.best_step = best_step

        if compares:
            state.comparisons.end()
            if settings.writes:
                with log_failure("correct the manifests of earlier checkpoints"):
                    ending.revise_checkpoints(state)

        probe = None
        if state.probes:
            probe = state.probes.record()
        with log_failure("gather the final adapter"):
            state.gather()
        if settings.writes:
            with log_failure("keep the trained model's log-probabilities"):
                ending.keep_probe(state, probe)

        if state.smoke:
            _test_checkpoints(state.smoke, settings)
        with log_failure("sum up the checkpoints"):
            state.history.finish(best_step)

        if self.options.merge:
            if settings.rank == 0 and not state.history.halted:
                with log_failure("write the merged model"):
                    ending.merge(state)
            from_every_rank(None)
        if state.deployer or isinstance(self.options.export_dir, Bucket):
            if settings.writes:
                with log_failure("wait for the uploads and the deployment"):
                    ending.finish_background(state)
            from_every_rank(None)

    def _with_smoke_version(self, settings: RunSettings) -> Options:
        smoke = self.options.smoke
        if smoke and settings.writes:
            with log_failure("ask the smoke test's engine for its version"):
                ask = functools.partial(SmokeTester(smoke).with_its_version, self.options.engines)
                return self.options._replace(engines=within(time_to_spare(settings), ask))
        return self.options

    def _share_base_sample(self) -> None:
        """Give the other machines' writing ranks the sample that rank 0 has taken."""
        own = self.state.base_starts if self.state else None
        first = from_every_rank(own)[0]
        if self.state and first:
            self.state.base_starts = first

    def _look_at_setup(self, settings: RunSettings) -> _Start:
        state = self.state
        checks_setup = self.options.preflight != "off"
        start = _Start(is_attached=state is not None)
        if self.lacks_lora and checks_setup:
            start = start._replace(preflight=without_lora(self.framework))
        if state is None or not settings.writes:
            return start

        with log_failure("check the set-up"):
            if state.record.base:
                start = start._replace(vocab_size=state.record.base.vocab_size)
            if checks_setup:
                start = start._replace(preflight=check_setup(state.record, self.framework, merges=self.options.merge))
        with log_failure("check export_dir"):
            if state.exports:
                start = start._replace(bucket_error=state.exports.check_bucket())
        return start

    def _stop_or_warn(self, message: str, *, is_fatal: bool, logs: bool) -> None:
        if is_fatal and self.options.preflight == "raise":
            raise PreflightError(f"{message}\n{self.framework.train_anyway}")
        if logs:
            logger.warning("%s", message)

    def _prepare_writing(self, state: RunState, *, can_export: bool) -> None:
        temporary.remove_abandoned(state.info.settings.output_dir)
        if state.deployer and state.info.settings.rank == 0:
            state.deployer.begin()
        if state.exports and can_export:
            state.exports.prepare(is_resumed=bool(state.info.progress.global_step))
        if state.smoke:
            state.smoke.warn_if_unable(self.options.engines)


def _gather_and_write(session: SaveSession, stock: Callable[..., Any], tokenizer: Any) -> None:
    settings = session.training.info.settings
    session.training.gather()
    with together(settings.device):
        if settings.writes:
            session.write_adapters(stock, inspect.signature(stock).bind(str(session.folder)))
            if not session.written:
                raise OSError("no weights were written")
            if tokenizer is not None:
                tokenizer.save_pretrained(str(session.folder))


def _test_checkpoints(smoke: SmokeScheduler, settings: RunSettings) -> None:
    if smoke.settings.kind == "engine" and settings.device.type == "cuda":
        with log_failure("release GPU memory"):
            gc.collect()
            torch.cuda.empty_cache()
    from_every_rank(None)  # so that the server finds every rank's memory released
    if settings.writes:
        with log_failure("run the smoke test"):
            smoke.test_checkpoints()
    from_every_rank(None)  # so that the others wait here, and not in a group with a shorter timeout
