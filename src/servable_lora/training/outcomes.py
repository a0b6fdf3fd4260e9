"""What becomes of each verdict: a line in the log, an export, and, for a bad checkpoint, `on_failure`."""

import contextlib
import logging
from pathlib import Path
from typing import Any, Literal, NamedTuple

from transformers import Trainer

from servable_lora.errors import NotServableError
from servable_lora.report import VERDICT_WORDS, AdapterReport, Report
from servable_lora.rules import Finding, Verdict
from servable_lora.text import count
from servable_lora.training import copies
from servable_lora.training.job import Job
from servable_lora.training.log import contained, logger, spelled_out
from servable_lora.training.patching import replaced
from servable_lora.training.ranks import from_every_rank
from servable_lora.training.run import Certified

OnFailure = Literal["warn", "stop", "raise"]

_LEVELS = {"servable": logging.INFO, "inconclusive": logging.WARNING, "unservable": logging.ERROR}


class _Checkpoint(NamedTuple):
    verdict: Verdict
    errors: int
    failure: str | None
    """Why it is not servable, unless that is to be expected."""


class Outcomes:
    """The verdicts of one training run."""

    def __init__(self, job: Job, on_failure: OnFailure, export_dir: Path | None) -> None:
        self._job, self._on_failure, self._export_dir = job, on_failure, export_dir
        self.halted = False
        """Whether a bad checkpoint has ended the run. The same on every rank."""
        self.told: set[Finding] = set()
        self._history: list[_Checkpoint] = []
        self._unshared: _Checkpoint | None = None
        self._good: list[Path] = []
        self._held = contextlib.ExitStack()

    def record(self, saved: list[Certified], *, checkpoint: bool) -> None:
        """Called on the writing ranks, right after a save. For a checkpoint, that is before its push and rotation."""
        reports = [each.report for each in saved]
        for report in reports:
            self._announce(report)
        exports = [self._export(each, primary=each is saved[0]) for each in saved]
        if not checkpoint or not reports:
            return
        verdict = Report(tuple(reports)).verdict
        failures = [
            f"{_headline(report)}:{spelled_out(_errors(report))}"
            for report in reports
            if report.verdict == "unservable" and not self._is_warming_up(report)
        ]
        self._unshared = _Checkpoint(verdict, sum(len(_errors(r)) for r in reports), "\n".join(failures) or None)
        self._history.append(self._unshared)
        if verdict == "servable":
            self._good += filter(None, [exports[0], Path(reports[0].path)])
        if failures and self._on_failure != "warn":
            # The checkpoint completes, so that it resumes, but it must not displace a good one here or on the Hub.
            self._held.enter_context(replaced(self._job.args, "save_total_limit", None))
            self._held.enter_context(replaced(self._job.args, "push_to_hub", False))

    def act(self, trainer: Any, control: Any) -> None:
        """Called on every rank once a checkpoint is complete, so that they log it and end together."""
        shared = [each for each in from_every_rank(self._unshared) if each]
        self._unshared = None
        if not shared:
            return
        metrics = {
            "servable": float(all(each.verdict == "servable" for each in shared)),
            "servable_errors": float(max(each.errors for each in shared)),
        }
        with contained("log the verdict"):
            Trainer.log(trainer, metrics)  # not the subclass's, with which TRL would flush its running averages
        failure = next((each.failure for each in shared if each.failure), None)
        if failure is None or self._on_failure == "warn":
            return
        self.halted = True
        if self._on_failure == "raise":
            self.finish()
            raise NotServableError(failure)
        control.should_training_stop = True
        if self._job.writes:
            logger.error('Training stops at this checkpoint (on_failure="stop").')

    def finish(self) -> None:
        self._held.close()
        if not self._history:
            return
        good = sum(each.verdict == "servable" for each in self._history)
        newest = next((path for path in reversed(self._good) if path.is_dir()), None)
        ending = f" The newest is {newest}." if newest else " Rotation has deleted them." if good else ""
        level = logging.WARNING if any(each.failure for each in self._history) or not newest else logging.INFO
        logger.log(level, "Servable: %d of %s.%s", good, count(len(self._history), "checkpoint"), ending)

    def _announce(self, report: AdapterReport) -> None:
        """One line a save. A finding is spelled out the first time, and named after that."""
        if self._is_warming_up(report):
            logger.info("%s has a zero update, as is usual during warm-up", report.path)
            return
        rules = ", ".join(dict.fromkeys(finding.rule for finding in report.findings))
        news = [finding for finding in report.findings if finding not in self.told]
        self.told.update(news)
        logger.log(_LEVELS[report.verdict], "%s (%s)%s", _headline(report), rules or "static check", spelled_out(news))

    def _is_warming_up(self, report: AdapterReport) -> bool:
        """The learning rate starts at zero, and in 16 bits the first small updates can round to nothing."""
        args, state = self._job.args, self._job.state
        only_zero = [finding.rule for finding in _errors(report)] == ["zero-update"]
        return only_zero and bool(state.global_step <= args.get_warmup_steps(state.max_steps))

    def _export(self, saved: Certified, *, primary: bool) -> Path | None:
        if self._export_dir is None or saved.report.verdict == "unservable":
            return None
        with contained(f"export {saved.report.path}"):
            folder = self._export_dir if primary else self._export_dir / saved.name
            return copies.export(Path(saved.report.path), saved.manifest, folder)
        return None


def _headline(report: AdapterReport) -> str:
    return f"{report.path} is {VERDICT_WORDS[report.verdict]} on vLLM {report.target}"


def _errors(report: AdapterReport) -> list[Finding]:
    return [finding for finding in report.findings if finding.severity == "error"]
