"""The `servable-lora fix` command for an adapter that is not servable. It is offered only after a dry run."""

import dataclasses
import itertools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import msgspec

from servable_lora.artifacts.findings import Conversion, Fix
from servable_lora.artifacts.report import AdapterReport
from servable_lora.engines.protocol import Check, Engine
from servable_lora.formats.small_files import read_optional
from servable_lora.rules.conventions import key_of
from servable_lora.rules.file_rules import repair_refused
from servable_lora.rules.judging import conversions_for, errors_on_any
from servable_lora.storage.paths import StrPath
from servable_lora.text import as_argument
from servable_lora.workflows.reading import Reader


@dataclasses.dataclass(frozen=True)
class RepairOptions:
    merge: bool = False
    shards: Path | None = None
    config: Path | None = None
    initial_adapter: Path | None = None
    stack: tuple[str, ...] = ()
    dtype: str | None = None


@dataclasses.dataclass
class RepairCommands:
    """`base` and `given` are arguments of the call that made the reports, which a repair needs again."""

    reader: Reader
    base: StrPath | None
    given: RepairOptions = RepairOptions()
    _taken: set[str] = dataclasses.field(default_factory=set)

    def add_to(
        self, rows: Sequence[AdapterReport], found: Check, failed: RepairOptions | None = None
    ) -> tuple[AdapterReport, ...]:
        """Put the command into each error of an adapter's rows. `found` is the adapter as it is on disk.

        `failed` has just been tried. It may have failed in a step that a dry run leaves out.
        """
        options = self._choose(found) if any(row.verdict == "unservable" for row in rows) else None
        if options is None or options == failed:
            return tuple(rows)
        argv = self._argv(found, options)

        def with_command(row: AdapterReport) -> AdapterReport:
            findings = (msgspec.structs.replace(f, fix=argv) if f.severity == "error" else f for f in row.findings)
            return msgspec.structs.replace(row, findings=tuple(findings))

        return tuple(map(with_command, rows))

    def _choose(self, found: Check) -> RepairOptions | None:
        from servable_lora.workflows.repair_plan import dry_run  # few runs need it, and it is slow to import

        options = self.given
        fixes = [each.problem.remedy.fix for each in errors_on_any(found) if each.rule is not repair_refused]
        if options == RepairOptions() and Fix() in fixes:
            return None
        attempts = [options]
        if Conversion.REBUILD in conversions_for(found) and not options.shards:
            attempts += [dataclasses.replace(options, shards=last) for last in _last_checkpoint(found.folder)]
        for attempt in attempts:
            if not (left := dry_run(self.reader, found, attempt)):
                return attempt
            merging = dataclasses.replace(attempt, merge=True)
            may_merge = not attempt.merge and any(fix.merge for fix in [*fixes, *left])
            if may_merge and not dry_run(self.reader, found, merging):
                return merging
        return None

    def _argv(self, found: Check, options: RepairOptions) -> tuple[str, ...]:
        values: dict[str, object] = {
            "--shards": options.shards,
            "--config": options.config,
            "--initial-adapter": options.initial_adapter,
            "--base": self.base,
            "--dtype": options.dtype,
        }
        for each in found.on_each():
            values |= self._engine_flags(each.target, is_alone=found.second is None)
        flags = [word for flag, value in values.items() if value is not None for word in (flag, str(value))]
        flags += [word for earlier in options.stack for word in ("--stack", earlier)]
        out = self._new_folder(found.folder, "merged" if options.merge else "fixed")
        return ("servable-lora", "fix", as_argument(found.folder), *["--merge"] * options.merge, *flags, "--out", out)

    def _engine_flags(self, engine: Engine, *, is_alone: bool) -> dict[str, object]:
        key, args, version = key_of(engine), engine.args, str(engine.version)
        if engine.is_cpu_build and args is not None:  # which `fix` can learn only from the version
            version = f"{engine.version.public}+cpu"
        is_default = is_alone and key == "vllm" and engine.source not in ("given", "smoke")
        is_implied = is_default and version == str(engine.version)
        return {
            f"--{key}": None if is_implied else version,
            f"--{key}-args": None if args is None else shlex.join(args),
        }

    def _new_folder(self, source: Path, stem: str) -> str:
        real = Path(os.path.realpath(source))
        stem += f"-{real.name}" if real.name.startswith(("checkpoint-", "step-")) else ""
        inside = Path.cwd().is_relative_to(real)  # `fix` writes nothing into its input
        stem = os.path.relpath(real.parent / stem) if inside else stem
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        self._taken.add(out := next(name for name in names if name not in self._taken and not os.path.lexists(name)))
        return out


def _last_checkpoint(run: Path) -> list[Path]:
    """The run's last checkpoint, if it is from the last step and no better one can have been loaded since."""
    steps = {int(step): path for path in run.glob("checkpoint-*") if (step := path.name.partition("-")[2]).isdecimal()}
    last = steps[max(steps)] if steps else run / "checkpoint"
    state = read_optional(last / "trainer_state.json")
    is_best = Path(str(state.get("best_model_checkpoint") or last)).name == last.name
    return [last] if is_best and state.get("global_step", 0) == state.get("max_steps") else []
