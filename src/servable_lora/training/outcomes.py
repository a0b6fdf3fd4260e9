"""What becomes of each verdict: a line in the log, an export, and, for a bad checkpoint, `on_failure`."""

import contextlib
import logging
import shlex
from pathlib import Path
from typing import Any, Literal, NamedTuple

from transformers import Trainer

from servable_lora.errors import NotServableError
from servable_lora.manifest import write_manifest
from servable_lora.pipeline import Subject, assess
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


class Kept(NamedTuple):
    """An adapter of a checkpoint, and its export."""

    certified: Certified
    export: Path | None

    @property
    def place(self) -> Path | None:
        """Where its files still are."""
        return next((path for path in (self.export, self.certified.subject.folder) if path and path.is_dir()), None)


class Outcomes:
    """The verdicts of one training run."""

    def __init__(self, job: Job, on_failure: OnFailure, export_dir: Path | None) -> None:
        self._job, self._on_failure, self._export_dir = job, on_failure, export_dir
        self.halted = False
        """Whether a bad checkpoint has ended the run. The same on every rank."""
        self.told: set[Finding] = set()
        self.kept: list[Kept] = []
        self._history: dict[int | None, _Checkpoint] = {}
        self._late_failures: list[str] = []
        self._unshared: _Checkpoint | None = None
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
        while self._late_failures:
            failures.append(self._late_failures.pop())
        self._unshared = _Checkpoint(verdict, sum(len(_errors(r)) for r in reports), "\n".join(failures) or None)
        self._history[reports[0].step] = self._unshared
        self.kept = [each for each in [*self.kept, *map(Kept, saved, exports)] if each.place]
        if failures and self._on_failure != "warn":
            # The checkpoint completes, so that it resumes, but it must not displace a good one here or on the Hub.
            self._held.enter_context(replaced(self._job.args, "save_total_limit", None))
            self._held.enter_context(replaced(self._job.args, "push_to_hub", False))

    def hear(self, subject: Subject) -> None:
        """Called in the background, with the smoke test of an earlier checkpoint. A failure counts for the next."""
        if subject.case.smoke:
            self._announce(report := assess(subject))
            if report.verdict == "unservable":
                self._late_failures.append(f"{_headline(report)}:{spelled_out(_errors(report))}")
                self._mark_down(report)

    def revise(self, revised: list[Kept]) -> None:
        """Once training has ended, with `kept` as the smoke tests have left it."""
        self.kept = revised
        for certified, export in revised:
            if certified.subject.case.smoke:
                self._announce(certified.report)
                self._mark_down(certified.report)
                if export and export.is_dir():
                    write_manifest(export, certified.manifest)
        for failed in (
            each.export for each in revised if each.export and each.certified.report.verdict == "unservable"
        ):
            good = [each.export for each in revised if each.export and each.certified.report.verdict == "servable"]
            copies.withdraw(failed, [export for export in good if export.parent == failed.parent])

    def _mark_down(self, report: AdapterReport) -> None:
        if report.verdict != "servable" and self._history[report.step].verdict != "unservable":
            self._history[report.step] = _Checkpoint(report.verdict, len(_errors(report)), _headline(report))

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
        history = self._history
        good = sum(each.verdict == "servable" for each in history.values())
        sound = [each for each in self.kept if each.place and history[each.certified.report.step].verdict == "servable"]
        last = max(sound, key=lambda each: each.certified.report.step or 0, default=None)
        newest = last and (folder if (folder := last.certified.subject.folder).is_dir() else last.export)
        ending = f" The newest is {newest}." if newest else " Rotation has deleted them." if good else ""
        if unsure := sum(each.verdict == "inconclusive" for each in history.values()):
            ending += f" No error was found in {unsure}, but something could not be checked."
        if last:
            ending += f" Serve it with: servable-lora serve {shlex.quote(str(last.place))}"
        level = logging.WARNING if any(each.failure for each in history.values()) or not newest else logging.INFO
        logger.log(level, "Servable: %d of %s.%s", good, count(len(self._history), "checkpoint"), ending)

    def _announce(self, report: AdapterReport) -> None:
        """One line a save. A finding is spelled out the first time, and named after that."""
        if self._is_warming_up(report):
            logger.info("%s has a zero update, as is usual during warm-up", report.path)
            return
        rules = ", ".join(dict.fromkeys(finding.rule for finding in report.findings))
        parity = report.smoke and report.smoke.parity
        evidence = f"{report.evidence} check{f': {parity.in_words()}' if parity else ''}"
        news = [finding for finding in report.findings if finding not in self.told]
        self.told.update(news)
        summary = "; ".join(filter(None, [evidence, rules])) if report.verdict == "servable" else rules
        details = spelled_out(news).replace(" FOLDER ", f" {shlex.quote(report.path)} ")
        logger.log(_LEVELS[report.verdict], "%s (%s)%s", _headline(report), summary, details)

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
