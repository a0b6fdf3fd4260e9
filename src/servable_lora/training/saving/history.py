"""The verdicts of a run's saves: a line in the log for each, a summary, and `on_failure` for a bad checkpoint."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from servable_lora.artifacts import model_card
from servable_lora.artifacts.evidence import Training
from servable_lora.artifacts.findings import Finding, Verdict, verdict_of
from servable_lora.artifacts.report import VERDICT_WORDS, AdapterReport, Report, Serve
from servable_lora.engines import registry
from servable_lora.errors import NotServableError
from servable_lora.rules import Check
from servable_lora.rules.tensor_rules import zero_update
from servable_lora.text import as_argument, count, printable, shell_command
from servable_lora.training.arguments import Options
from servable_lora.training.log import format_findings, log_failure, logger
from servable_lora.training.run_info import RunInfo
from servable_lora.training.saving.manifests import SavedAdapter
from servable_lora.training.sharding.ranks import from_every_rank
from servable_lora.workflows.reporting import report_of

_LEVELS = {"servable": logging.INFO, "inconclusive": logging.WARNING, "unservable": logging.ERROR}


class _Checkpoint(NamedTuple):
    verdict: Verdict
    errors: int
    failure: str | None
    """Why it is not servable, unless that is to be expected."""


class Kept(NamedTuple):
    """The few facts about a save that the end of a run needs. A long run has thousands of saves."""

    folder: Path
    export: Path | None
    verdict: Verdict
    warnings: str
    """The warnings and the errors, as lines for the log."""
    name: str
    parents: Sequence[Path]
    training: Training | None
    serve: Serve | None

    @classmethod
    def of(cls, saved: SavedAdapter) -> "Kept":
        findings = []
        for row in saved.rows:
            findings += [finding for finding in row.findings if finding.severity != "note"]
        warnings = format_findings(dict.fromkeys(findings))
        training = saved.manifest.training
        report = saved.report
        return cls(
            saved.folder, saved.export, report.verdict, warnings, saved.name, saved.parents, training, report.serve
        )

    @property
    def place(self) -> Path | None:
        """Return the folder that still has the adapter's files, if there is one."""
        for path in (self.export, self.folder):
            if path and path.is_dir():
                return path
        return None


class SaveHistory:
    def __init__(self, info: RunInfo, options: Options) -> None:
        self._info = info
        self._on_failure = options.on_failure
        self._merges = options.merge
        self._engine = options.engines.first_engine()
        self.halted = False
        """Whether a bad checkpoint has ended the run. The same on every rank."""
        self.logged: set[Finding | str] = set()
        self._saved: dict[int | None, Kept] = {}
        """Each checkpoint's first adapter."""
        self._final: SavedAdapter | None = None
        self._checkpoints: dict[int | None, _Checkpoint] = {}
        self._late_failures: list[str] = []
        self._unshared: _Checkpoint | None = None
        self._changed_arguments = contextlib.ExitStack()

    def add(self, saved: list[SavedAdapter], *, is_checkpoint: bool) -> None:
        """Log the verdicts of a save, and record them if it is a checkpoint.

        The writing ranks call it right after the save. For a checkpoint, that is before its push and the rotation.
        """
        failures = []
        for adapter in saved:
            for check, row in zip(adapter.checks, adapter.rows, strict=True):
                failure = self._log(check, row)
                if failure:
                    failures.append(failure)
        if not is_checkpoint or not saved:
            return

        while self._late_failures:
            failures.append(self._late_failures.pop())
        rows: list[AdapterReport] = []
        for adapter in saved:
            rows += adapter.rows
        report = Report(tuple(rows))
        errors = sum(len(_errors(row)) for row in report.adapters)
        self._unshared = _Checkpoint(report.verdict, errors, "\n".join(failures) or None)
        step = saved[0].report.step
        self._checkpoints[step] = self._unshared
        self._saved[step] = Kept.of(saved[0])

        if failures and self._on_failure != "warn":
            # The checkpoint completes, so that it resumes, but it must not displace a good one here or on the Hub.
            self._changed_arguments.enter_context(self._info.loop.keeping_earlier_checkpoints())

    def add_final(self, saved: SavedAdapter) -> None:
        """Record a save that was made after training, and log it.

        A framework that goes on logging after that save calls `log_final_adapter` itself, when it has ended.
        """
        self._final = saved
        self._summarize(Kept.of(saved), saved.report.verdict)
        if not self._info.saves_at_end:
            self.log_final_adapter()

    def add_smoke_results(self, checks: Sequence[Check], *, while_training: bool) -> None:
        """Log the results of an earlier checkpoint. A failure counts for `on_failure` at the next one."""
        for check in checks:
            if check.evidence.smoke:
                self._add_smoke_result(check, while_training=while_training)

    def _add_smoke_result(self, check: Check, *, while_training: bool) -> None:
        report = report_of(check)
        failure = self._log(check, report)
        if failure:
            self._late_failures.append(failure)
        is_final = failure or not while_training  # what is inconclusive now is tried again when training ends
        if not is_final or report.verdict == "servable":
            return
        if self._checkpoints[report.step].verdict != "unservable":
            self._checkpoints[report.step] = _Checkpoint(report.verdict, len(_errors(report)), _headline(check, report))

    def act_on_checkpoint(self) -> bool:
        """Log a complete checkpoint, and return whether training must stop. Every rank calls it, to end together."""
        shared = [checkpoint for checkpoint in from_every_rank(self._unshared) if checkpoint]
        self._unshared = None
        if not shared:
            return False

        metrics = {
            "servable": float(all(checkpoint.verdict == "servable" for checkpoint in shared)),
            "servable_errors": float(max(checkpoint.errors for checkpoint in shared)),
        }
        with log_failure("log the verdict"):
            self._info.loop.log(metrics)

        failures = [checkpoint.failure for checkpoint in shared if checkpoint.failure]
        if not failures or self._on_failure == "warn":
            return False
        self.halted = True
        if self._on_failure == "raise":
            with log_failure("sum up the checkpoints"):
                self.finish(None)
            raise NotServableError(failures[0])
        if self._info.settings.writes:
            logger.error('Training stops at this checkpoint (on_failure="stop").')
        return True

    def finish(self, best_step: int | None) -> None:
        """Restore the loop's arguments, and log a summary of the checkpoints.

        `best_step` is the step of the checkpoint that `load_best_model_at_end` has loaded.
        """
        self._changed_arguments.close()
        if self._saved:
            step = best_step if best_step in self._saved else next(reversed(self._saved))
            self._summarize(self._saved[step], self._checkpoints[step].verdict)

        existing = [checkpoint for step, checkpoint in self._checkpoints.items() if self._saved[step].folder.is_dir()]
        verdicts = [checkpoint.verdict for checkpoint in existing]
        servable_count = verdicts.count("servable")
        if not existing or (self._merges and not servable_count):
            return

        available = self._available_to_serve()
        if best_step in available:
            chosen_step = best_step
        else:
            chosen_step = max(available, key=lambda step: step or 0, default=None)

        sentences = [f"Servable: {servable_count} of {count(len(existing), 'checkpoint')}."]
        if best_step and chosen_step != best_step:
            sentences.append(f"The best one, from step {best_step}, is not known to be servable.")
        if available:
            chosen = available[chosen_step]
            where = chosen.folder if chosen.folder.is_dir() else chosen.place
            which = "best" if chosen_step == best_step else "newest"
            sentences.append(f"The {which} is {where}.")
        elif any(checkpoint.verdict == "servable" for checkpoint in self._checkpoints.values()):
            sentences.append("Checkpoint rotation has deleted the servable ones.")
        inconclusive_count = verdicts.count("inconclusive")
        if inconclusive_count:
            sentences.append(f"No error was found in {inconclusive_count}, but something could not be checked.")
        if available and not self._info.saves_at_end:
            sentences.append(self._how_to_serve(available[chosen_step]))

        summary = " ".join(sentences)
        if available and not any(checkpoint.failure for checkpoint in existing):
            logger.info("%s", summary)
        else:
            logger.warning("%s", summary)

    def _summarize(self, saved: Kept, verdict: Verdict) -> None:
        """Give the experiment trackers the verdict on the adapter with which the run has ended."""
        command = ""
        if verdict == "servable" and saved.serve:
            command = shell_command(saved.serve.argv)
        summary = {
            "servable_lora/verdict": verdict,
            "servable_lora/adapter": printable(str(saved.folder.absolute())),
            "servable_lora/command": command,
        }
        self._info.loop.summarize(summary)

    def _available_to_serve(self) -> dict[int | None, Kept]:
        """Return, by step, the servable checkpoints whose files still exist, in their own folder or as an export."""
        available = {}
        for step, saved in self._saved.items():
            if self._checkpoints[step].verdict == "servable" and saved.place:
                available[step] = saved
        return available

    def log_final_adapter(self) -> None:
        """Log the run's last lines: what is wrong with the adapter saved after training, and how to serve it."""
        final = self._final
        self._final = None
        if final is None:
            return

        with log_failure("add the verdict to the model card"):  # the framework may have written a new card by now
            for folder, section in final.cards.items():
                model_card.write_section(folder, section)

        saved = Kept.of(final)
        if saved.verdict == "servable":
            logger.info("The final adapter is %s. %s", saved.folder, self._how_to_serve(saved))
        elif not self._merges:
            verdict = VERDICT_WORDS[saved.verdict]
            logger.log(_LEVELS[saved.verdict], "The final adapter, %s, is %s.%s", saved.folder, verdict, saved.warnings)

    def _how_to_serve(self, saved: Kept) -> str:
        command = ["servable-lora", "serve", as_argument(saved.place)]
        if self._engine.key != registry.DEFAULT_KEY:
            command += [f"--{self._engine.key}", str(self._engine.version)]
        return f"Serve it with: {shell_command(command)}{saved.warnings}"

    def log_early_findings(self, findings: Sequence[Finding]) -> None:
        """Log what the first steps have shown, without waiting for a checkpoint."""
        new_findings = [finding for finding in findings if finding not in self.logged]
        if not new_findings:
            return
        self.logged.update(new_findings)
        verdict = verdict_of(new_findings)
        step = self._info.progress.global_step
        if verdict == "servable":
            headline = f"About serving this run's adapter, as of step {step}:"
        else:
            headline = f"As of step {step}, this run's adapter is {VERDICT_WORDS[verdict]}."
        logger.log(_LEVELS[verdict], "%s%s", headline, format_findings(new_findings))

    def checkpoints(self) -> list[Kept]:
        return list(self._saved.values())

    def revise(self, saved: SavedAdapter) -> None:
        """Record and log the new verdict of an earlier checkpoint."""
        report = saved.report
        failure = self._log(saved.checks[saved.rows.index(report)], report)
        self._checkpoints[report.step] = _Checkpoint(report.verdict, len(_errors(report)), failure)
        self._saved[report.step] = Kept.of(saved)

    def warn_once(self, message: str) -> None:
        if self._info.settings.writes and message not in self.logged:
            self.logged.add(message)
            logger.warning("%s", message)

    def _log(self, check: Check, report: AdapterReport) -> str | None:
        """Log one line for the save, and return why it counts as a failure. A finding is written out only once."""
        errors = check.judgement.errors
        if self._is_warming_up(check):
            logger.info("%s has a zero update, as is usual during warm-up", report.path)
            return None
        if self._merges and errors and all(error.problem.remedy.fix.merge for error in errors):
            logger.info("%s is not servable as an adapter. Use the merged model from the end of the run.", report.path)
            return None

        new_findings = [finding for finding in report.findings if finding not in self.logged]
        self.logged.update(new_findings)
        headline = _headline(check, report)
        logger.log(_LEVELS[report.verdict], "%s (%s)%s", headline, _summary(report), format_findings(new_findings))
        if not errors:
            return None
        return f"{headline}:{format_findings(_errors(report))}"

    def _is_warming_up(self, check: Check) -> bool:
        """Whether the only error is a zero update during warm-up.

        The learning rate starts at zero, and in 16 bits the first small updates can round to nothing.
        """
        only_zero = [error.rule for error in check.judgement.errors] == [zero_update]
        return only_zero and self._info.progress.global_step <= self._info.settings.warmup_steps


def _headline(check: Check, report: AdapterReport) -> str:
    return f"{printable(report.path)} is {VERDICT_WORDS[report.verdict]} on {check.engine}"


def _errors(report: AdapterReport) -> list[Finding]:
    return [finding for finding in report.findings if finding.severity == "error"]


def _summary(report: AdapterReport) -> str:
    """Return the names of the rules that have findings. For a servable adapter, the evidence comes before them."""
    rules = ", ".join(dict.fromkeys(finding.rule for finding in report.findings))
    if report.verdict != "servable":
        return rules
    evidence = f"{report.evidence} check"
    if report.smoke and report.smoke.parity:
        evidence += f": {report.smoke.parity.in_words()}"
    if rules:
        return f"{evidence}; {rules}"
    return evidence
