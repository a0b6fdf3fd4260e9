"""The `servable-lora fix` command for an adapter that is not servable. It is offered only after a dry run."""

import dataclasses
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import msgspec

from servable_lora.artifacts.findings import Conversion, Fix
from servable_lora.artifacts.report import AdapterReport
from servable_lora.engines import registry
from servable_lora.formats.small_files import read_optional
from servable_lora.repair.repair_options import RepairOptions
from servable_lora.rules import Check, EngineModel
from servable_lora.rules.check import errors_on_any
from servable_lora.rules.file_rules import repair_refused
from servable_lora.storage.free_names import NumberedNames
from servable_lora.storage.paths import StrPath
from servable_lora.text import as_argument
from servable_lora.workflows.reading import Reader


@dataclasses.dataclass
class RepairCommands:
    """Finds the `fix` command for each adapter of a report.

    `base` and `given` are arguments of the call that made the reports, which a repair needs again.
    """

    reader: Reader
    base: StrPath | None
    given: RepairOptions = dataclasses.field(default_factory=RepairOptions)
    _taken: set[str] = dataclasses.field(default_factory=set)

    def add_to(
        self, rows: Sequence[AdapterReport], found: Sequence[Check], failed: RepairOptions | None = None
    ) -> tuple[AdapterReport, ...]:
        """Put the command into each error of an adapter's rows. `found` is the adapter as it is on disk.

        `failed` are the options of a repair that has just been tried. It may have failed in a step that a dry run
        leaves out.
        """
        if all(row.verdict != "unservable" for row in rows):
            return tuple(rows)
        options = self._choose(found)
        if options is None or options == failed:
            return tuple(rows)
        argv = self._argv(found, options)
        return tuple(_with_command(row, argv) for row in rows)

    def _choose(self, found: Sequence[Check]) -> RepairOptions | None:
        """Return the options with which a dry run succeeds, if there are any."""
        from servable_lora.workflows.repair_plan import dry_run  # few runs need it, and it is slow to import

        fixes = [error.problem.remedy.fix for error in errors_on_any(found) if error.rule is not repair_refused]
        if self.given == RepairOptions() and Fix() in fixes:
            return None

        attempts = [self.given]
        if Conversion.REBUILD in found[0].judgement.conversions and not self.given.shards:
            checkpoint = _last_checkpoint(found[0].folder)
            if checkpoint:
                attempts.append(dataclasses.replace(self.given, shards=checkpoint))

        for attempt in attempts:
            left = dry_run(self.reader, found, attempt)
            if not left:
                return attempt
            merging = dataclasses.replace(attempt, merge=True)
            may_merge = not attempt.merge and any(fix.merge for fix in [*fixes, *left])
            if may_merge and not dry_run(self.reader, found, merging):
                return merging
        return None

    def _argv(self, found: Sequence[Check], options: RepairOptions) -> tuple[str, ...]:
        folder = found[0].folder
        argv = ["servable-lora", "fix", as_argument(folder)]
        if options.merge:
            argv.append("--merge")
        values = {
            "--shards": options.shards,
            "--config": options.config,
            "--initial-adapter": options.initial_adapter,
            "--base": self.base,
            "--dtype": options.dtype,
        }
        for flag, value in values.items():
            if value is not None:
                argv += [flag, str(value)]
        for check in found:
            argv += _engine_flags(check.engine, is_alone=len(found) == 1)
        for earlier in options.stack:
            argv += ["--stack", earlier]

        stem = "merged" if options.merge else "fixed"
        out = self._new_folder(folder, stem)
        return (*argv, "--out", out)

    def _new_folder(self, source: Path, stem: str) -> str:
        """Return a value for `--out` that does not exist, and that no other command of this report has."""
        real = Path(os.path.realpath(source))
        if real.name.startswith(("checkpoint-", "step-")):
            stem += f"-{real.name}"
        if Path.cwd().is_relative_to(real):  # `fix` writes nothing into its input
            stem = os.path.relpath(real.parent / stem)
        out = NumberedNames(stem).free_name(lambda name: name in self._taken or os.path.lexists(name))
        self._taken.add(out)
        return out


def _with_command(row: AdapterReport, argv: tuple[str, ...]) -> AdapterReport:
    findings = []
    for finding in row.findings:
        if finding.severity == "error":
            finding = msgspec.structs.replace(finding, fix=argv)
        findings.append(finding)
    return msgspec.structs.replace(row, findings=tuple(findings))


def _engine_flags(engine: EngineModel, *, is_alone: bool) -> list[str]:
    version = str(engine.version)
    if engine.is_cpu_build and engine.args is not None:  # which `fix` can learn only from the version
        version = f"{engine.version.public}+cpu"
    is_default = is_alone and engine.key == registry.DEFAULT_KEY and engine.source not in ("given", "smoke")

    flags = []
    if not is_default or version != str(engine.version):
        flags += [f"--{engine.key}", version]
    if engine.args is not None:
        flags += [f"--{engine.key}-args", shlex.join(engine.args)]
    return flags


def _last_checkpoint(run: Path) -> Path | None:
    """Return the run's last checkpoint, if it is from the last step and no better one can have been loaded since."""
    by_step = {}
    for path in run.glob("checkpoint-*"):
        step = path.name.partition("-")[2]
        if step.isdecimal():
            by_step[int(step)] = path
    if by_step:
        last = by_step[max(by_step)]
    else:
        last = run / "checkpoint"

    state = read_optional(last / "trainer_state.json")
    best = state.get("best_model_checkpoint") or last
    is_best = Path(str(best)).name == last.name
    if is_best and state.get("global_step", 0) == state.get("max_steps"):
        return last
    return None
