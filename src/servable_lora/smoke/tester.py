"""Running a smoke test over many adapters, with one start of vLLM for those that can share it."""

import dataclasses
import os
import shlex
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from servable_lora import atomic
from servable_lora.errors import UsageError
from servable_lora.model import keys
from servable_lora.model.evidence import Probe, SmokeResult
from servable_lora.pipeline import Subject
from servable_lora.rules import judge, verdict_of
from servable_lora.smoke import loader, reference
from servable_lora.smoke.children import NotRunError, find_vllm
from servable_lora.smoke.client import RefusedError, Server
from servable_lora.smoke.engine import Engine
from servable_lora.smoke.gpus import NoRoomError
from servable_lora.smoke.options import Smoke, find_python
from servable_lora.smoke.served import Trial
from servable_lora.target.command import combined
from servable_lora.target.flags import ServerFlags, parse_flags
from servable_lora.target.server import Wish, parse_version


class Tester:
    """`scratch` is a folder that the server can see. With `fall_back`, the loader stands in where no GPU has room."""

    def __init__(
        self, smoke: Smoke, *, trust_remote_code: bool = False, scratch: Path | None = None, fall_back: bool = False
    ) -> None:
        self._smoke, self._trusts, self._fall_back, self._parent = smoke, trust_remote_code, fall_back, scratch
        self.only_idle_gpus = False
        self._remote = (
            Server(smoke.level, os.environ.get("VLLM_API_KEY"), smoke.timeout) if smoke.kind == "server" else None
        )
        self._engine: Engine | None = None
        self._engine_is_for: object = None
        self._scratch: Path | None = None

    def version(self) -> str:
        """Of the vLLM that will run."""
        try:
            return self._remote.version() if self._remote else find_vllm(find_python(self._smoke.python)).version
        except RefusedError as error:
            raise NotRunError(f"The server answered {error.status} for its version.", "Check its URL.") from None

    def aim(self, wish: Wish) -> Wish:
        """Make the vLLM that will run the target, unless one was given. If it cannot be asked, `test` says why."""
        try:
            return dataclasses.replace(wish, smoked=parse_version(self.version()))
        except (NotRunError, UsageError):
            return wish

    @property
    def holds_files(self) -> bool:
        """Whether a server that goes on running may still read what it was given."""
        return self._remote is not None and self._remote.left_loaded

    def test(self, subjects: Sequence[Subject]) -> list[Subject]:
        """The same subjects, with results on those that are fit to be tried."""
        groups: dict[object, list[int]] = defaultdict(list)
        for number, subject in enumerate(subjects):
            if (base := subject.case.base) and self._is_fit(subject):
                groups[base.id, base.revision, subject.case.needs.mixed_experts].append(number)
        whole = SmokeResult("not-run", "It is for adapters, and this is a whole model.", "Serve the model to try it.")
        tested = [each.having(smoke=whole) if each.case.is_merged else each for each in subjects]
        for numbers in groups.values():
            for number, result in zip(numbers, self._test_group([subjects[n] for n in numbers]), strict=True):
                tested[number] = subjects[number].having(smoke=result)
        return tested

    def stop_engine(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.child.stop()

    def close(self) -> None:
        self.stop_engine()
        if self._scratch and not self.holds_files:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    def _is_fit(self, subject: Subject) -> bool:
        """A broken adapter can harm a running server. The loader needs only files that are safe to open."""
        case = subject.case
        if case.adapter.errors or not case.adapter.config or not case.adapter.pairs:
            return False
        return self._smoke.kind == "loader" or verdict_of(judge(case)) != "unservable"

    def _test_group(self, subjects: list[Subject]) -> list[SmokeResult]:
        level, version = self._smoke.kind, None
        try:
            version = self.version()
            try:
                results = self._load(subjects) if level == "loader" else self._serve(subjects)
            except NoRoomError as error:
                if not self._fall_back:
                    raise
                level, results = "loader", [self._in_place_of_engine(each, error) for each in self._load(subjects)]
        except NotRunError as error:
            results = [SmokeResult("not-run", error.detail, error.remedy)] * len(subjects)
        return [msgspec.structs.replace(result, level=level, vllm=version) for result in results]

    def _in_place_of_engine(self, result: SmokeResult, error: NoRoomError) -> SmokeResult:
        if result.outcome != "passed":
            return result
        python = f" --vllm-python {shlex.quote(str(self._smoke.python))}" if self._smoke.python else ""
        remedy = f"Once a GPU is free, run `servable-lora verify FOLDER --smoke engine{python}`. It reuses the probe."
        return msgspec.structs.replace(result, detail=f"Only vLLM's loader was tried. {error.detail}", remedy=remedy)

    def _load(self, subjects: list[Subject]) -> list[SmokeResult]:
        return loader.run(
            find_vllm(find_python(self._smoke.python)), subjects, self._flags(subjects), self._smoke.timeout
        )

    def _flags(self, subjects: list[Subject]) -> ServerFlags:
        case = subjects[0].case
        needs = dataclasses.replace(combined([each.case.needs for each in subjects]), prompt=())  # the probe is ids
        argv = list(case.target.flags.argv) if case.target.flags else needs.flags("")
        if case.base and case.base.revision and "--revision" not in argv:
            argv += ["--revision", case.base.revision]
        on_towers = any(keys.is_tower(pair.module) for each in subjects for pair in each.case.adapter.pairs)
        if case.layout and case.layout.text_prefix and not (on_towers or needs.tower_flag or case.target.flags):
            argv += ["--language-model-only"]
        return parse_flags(shlex.join([*argv, *["--trust-remote-code"] * self._trusts]))

    def _serve(self, subjects: list[Subject]) -> list[SmokeResult]:
        trial = self._trial(subjects)
        lacking = [subject for subject in subjects if subject.case.probe is None]
        try:
            ids = trial.probe_ids() if lacking else []
        except RefusedError as error:
            raise NotRunError(f"The server does not tokenize ({error}).", "Let /tokenize through.") from None
        computed = iter(reference.compute(lacking, ids, self._smoke.timeout, self._trusts) if lacking else ())
        return [self._try(trial, subject, subject.case.probe or next(computed)) for subject in subjects]

    def _try(self, trial: Trial, subject: Subject, probe: Probe | str) -> SmokeResult:
        try:
            result = trial.run(subject, probe)
        except NotRunError as error:
            result = SmokeResult("not-run", error.detail, error.remedy)
        if self._engine and result.outcome in ("rejected", "not-run") and not self._engine.is_healthy:
            failure = self._engine.child.failure("vLLM died during the test")
            return SmokeResult("not-run", failure.detail, failure.remedy)
        return result

    def _trial(self, subjects: list[Subject]) -> Trial:
        if self._scratch is None:
            if self._parent:
                self._parent.mkdir(parents=True, exist_ok=True)
            self._scratch = Path(tempfile.mkdtemp(prefix=atomic.TEMPORARY, dir=self._parent))
            self._scratch.chmod(0o755)
        try:
            if self._remote:
                return Trial(self._remote, self._scratch)
            engine = self._running_engine(subjects)
            return Trial(engine.server, self._scratch, engine.in_float32)
        except RefusedError as error:
            raise NotRunError(f"The server does not list its models ({error}).", "Check its URL.") from None

    def _running_engine(self, subjects: list[Subject]) -> Engine:
        base, flags = subjects[0].case.base, self._flags(subjects)
        assert base is not None
        if not (self._engine and self._engine.is_healthy and self._engine_is_for == (base.id, flags.argv)):
            self.stop_engine()
            vllm = find_vllm(find_python(self._smoke.python))
            self._engine = engine = Engine(vllm, base, flags, self._smoke, only_idle=self.only_idle_gpus)
            self._engine_is_for = (base.id, flags.argv)
            try:
                engine.wait_until_ready(self._smoke.timeout)
            except BaseException:
                self.stop_engine()
                raise
        return self._engine
