"""When a run's rows and its forward pass are compared, and for how long anything waits for the result."""

import time
from collections.abc import Callable
from concurrent import futures

from servable_lora.artifacts.run_comparisons import ForwardComparison
from servable_lora.training import live_model
from servable_lora.training.forward.forward_check import ForwardCheck
from servable_lora.training.forward.job import JobResult
from servable_lora.training.forward.worker import worker
from servable_lora.training.live_passes import LivePasses
from servable_lora.training.live_probe import probe_ids
from servable_lora.training.log import log_failure, logger
from servable_lora.training.preflight import findings_of_run
from servable_lora.training.rows.batches import Batch, Row
from servable_lora.training.rows.image_tokens import image_token_id
from servable_lora.training.rows.row_sample import MOST_ROWS, RowSample
from servable_lora.training.run_info import RunInfo
from servable_lora.training.run_record import RunRecord
from servable_lora.training.saving.history import SaveHistory
from servable_lora.training.sharding.ranks import from_every_rank
from servable_lora.training.smoke_scheduler import time_to_spare
from servable_lora.training.upstream import StateDict

FIRST_STEPS = 3
"""Both comparisons are made after these steps. By then the adapter has an effect, even with a warm-up."""
SAMPLED_STEPS = 16
"""With small batches, the rows are compared again after these."""
SAVE_SECONDS = 60
"""For how long all saves of a run together wait for the child process. A step never does."""
END_SECONDS = 600
_ROW_TOKENS = 128
_FEWEST_TOKENS = 8


class Comparisons:
    """Every rank must call the methods that say so. Only rank 0 samples rows, and only writing ranks have results."""

    def __init__(
        self,
        info: RunInfo,
        passes: LivePasses,
        gather: Callable[[], StateDict],
        record: Callable[[], RunRecord],
        history: SaveHistory,
    ) -> None:
        self._info = info
        self._record = record
        self._history = history
        self._forward = ForwardCheck(info, passes, gather, record)
        self._sample = RowSample(
            info.model, is_compiled=info.is_compiled, generates_answers=info.settings.generates_answers
        )
        self._rows: list[Row] = []
        self._steps = 0
        self._compared_steps: int | None = None
        self._taken: futures.Future[JobResult] | None = None
        self._seconds_left = float(SAVE_SECONDS)
        self._has_fault = False
        self._has_answered = False

    def begin_step(self) -> None:
        settings = self._info.settings
        if settings.writes and self._steps == 0:
            with log_failure("start the process that builds the model from its files"):
                self._forward.warm_up()
        if settings.rank == 0 and self._steps < SAMPLED_STEPS and not self._info.is_model_parallel:
            with log_failure("watch the training rows"):
                self._sample.begin_step()

    def see_batch(self, batch: object) -> None:
        self._sample.see_batch(batch)

    def stop_watching(self) -> None:
        """The rows of an evaluation or of another callback's forward pass are not training's."""
        with log_failure("keep the training rows"):
            self._sample.end_step()

    def end_step(self) -> None:
        """Compare if it is time to, and log any result that has arrived. Every rank must call it."""
        self.stop_watching()
        self._steps += 1
        if self._steps in (FIRST_STEPS, SAMPLED_STEPS):
            self.catch_up()
        with log_failure("record the comparison of the forward pass"):
            self._take_result(0)

    def catch_up(self) -> None:
        """Compare the rows sampled so far, and start on the forward pass if that is new. Every rank must call it."""
        is_first = self._compared_steps is None
        if self._compared_steps == min(self._steps, SAMPLED_STEPS):
            return
        self._compared_steps = min(self._steps, SAMPLED_STEPS)

        rows = list(self._sample.rows)[:MOST_ROWS]
        if self._info.settings.save_on_each_node:
            rows = from_every_rank(rows)[0]
        is_new = is_first or rows != self._rows
        self._rows = rows
        if is_new and self._info.settings.writes:
            with log_failure("compare the training rows with the server's prompts"):
                prompt = self._record().prompt
                prompt.compare(rows, has_trained=self._steps > 0)
                self._report()
        if is_first:
            self._forward.start(self._row_to_run)

    def wait_for_save(self) -> None:
        """Wait a limited time for the forward pass, since a save's verdict depends on it."""
        started = time.monotonic()
        self._take_result(min(self._seconds_left, time_to_spare(self._info.settings)))
        self._seconds_left = max(self._seconds_left - (time.monotonic() - started), 0)
        if self._taken is not self._forward.result:
            self._note_unfinished("it was still running when this was saved")

    def end(self) -> None:
        """Compare again if the model may have changed, and wait for the result. Every rank must call it."""
        self.stop_watching()
        deadline = time.monotonic() + min(END_SECONDS, time_to_spare(self._info.settings, in_default_group=True))
        has_compared = self._compared_steps is not None
        self.catch_up()
        self._take_result(deadline - time.monotonic())
        is_finished = from_every_rank(self._taken is self._forward.result)[0]

        if has_compared and is_finished and self._forward.has_changed():
            self._forward.start(self._row_to_run)
            self._take_result(deadline - time.monotonic())
        if self._taken is not self._forward.result:
            self._taken = self._forward.result
            with log_failure("stop the comparison of the forward pass"):
                worker().stop()
                self._note_unfinished("it had not finished in time after training")
        from_every_rank(None)  # so that the others wait here, and not in a group with a shorter timeout

    def needs_checkpoint(self, *, is_last_step: bool) -> bool:
        """Return True once a fault has been found, so that a checkpoint can end the run. Every rank must call it."""
        if self._has_answered:
            return False
        if is_last_step:
            self.catch_up()
            with log_failure("wait for the comparison of the forward pass"):
                self.wait_for_save()
        is_settled = self._steps >= SAMPLED_STEPS and self._taken is self._forward.result
        has_fault, is_settled = from_every_rank((self._has_fault, is_settled))[0]
        self._has_answered = has_fault or is_settled
        return has_fault

    def use_batch(self, batch: Batch) -> None:
        """Take the rows from a batch that the user gives, in place of those of a step."""
        self._steps = 1
        if self._info.settings.rank == 0:
            self._sample.add_batch(batch)

    def _note_unfinished(self, reason: str) -> None:
        step = int(self._info.progress.global_step)
        self._record().add_forward_result(JobResult(ForwardComparison("failed", reason, step)))

    def _row_to_run(self) -> list[int]:
        """Return the start and the end of the longest row, without image tokens. A fixed text stands in for no row.

        Further rows follow a short one, up to the tokens of one step, so that more of the vocabulary is tried.
        """
        image_token = image_token_id(self._info.model.config)
        vocab_size = live_model.vocab_size(self._info.model) or 0
        in_one_step = sum(len(row.ids) for row in self._rows) // max(min(self._steps, SAMPLED_STEPS), 1)
        ids: list[int] = []
        for row in sorted(self._rows, key=lambda row: len(row.ids), reverse=True):
            ids += [token for token in row.ids if token != image_token and token < vocab_size]
            if len(ids) >= min(in_one_step, _ROW_TOKENS):
                break

        if len(ids) < _FEWEST_TOKENS:
            return probe_ids(self._info)
        if len(ids) > _ROW_TOKENS:
            return ids[: _ROW_TOKENS // 2] + ids[-_ROW_TOKENS // 2 :]
        return ids

    def _take_result(self, seconds: float) -> None:
        pending = self._forward.result
        if pending is None or pending is self._taken or not futures.wait([pending], max(seconds, 0)).done:
            return
        self._taken = pending
        with log_failure("record the comparison of the forward pass"):
            record = self._record()
            overrides = record.config_overrides
            if pending.exception():
                self._note_unfinished(f"an error occurred ({pending.exception()})")
            else:
                record.add_forward_result(pending.result())
            if record.config_overrides != overrides:
                logger.info("A change of the model's config has no effect on it, so the serve command leaves that out.")
            if record.forward_pass and record.forward_pass.result != "same":
                self._report()

    def _report(self) -> None:
        findings = findings_of_run(self._record())
        self._has_fault |= any(finding.severity == "error" for finding in findings)
        self._history.log_early_findings(findings)
