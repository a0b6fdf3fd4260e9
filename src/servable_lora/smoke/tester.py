"""Running a smoke test over many adapters, with one start of the engine for those that can share it."""

import contextlib
import functools
import hashlib
import math
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from servable_lora.artifacts.evidence import Probe, SmokeResult
from servable_lora.artifacts.folder_names import guarding_paths, may_be_rotated
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.engines.choice import Connection, TargetOptions, connect, newest
from servable_lora.engines.protocol import Check, Engine
from servable_lora.errors import HttpError, NotRunError, NotVisibleError, UsageError
from servable_lora.formats.scanning import Digest
from servable_lora.rules.conventions import conventions, key_of
from servable_lora.rules.judging import errors_of
from servable_lora.smoke import loader_test, reference
from servable_lora.smoke.children import find_installation
from servable_lora.smoke.gpus import NoRoomError
from servable_lora.smoke.local_server import LocalServer
from servable_lora.smoke.prompt_test import with_prompt_result
from servable_lora.smoke.server_test import ServerTest, ran_on
from servable_lora.smoke.settings import Smoke
from servable_lora.storage import atomic, temporary
from servable_lora.storage.permissions import no_more_open_than

OUT_OF_TIME = NotRunError("Its time ran out.", "Run `servable-lora verify --smoke`, or set a longer timeout.")


class SmokeTester:
    """`scratch` is a folder that the server can see. With `fall_back`, only the loader runs if no GPU has room."""

    def __init__(
        self, smoke: Smoke, *, trust_remote_code: bool = False, scratch: Path | None = None, fall_back: bool = False
    ) -> None:
        self._smoke, self._trusts, self._fall_back, self._parent = smoke, trust_remote_code, fall_back, scratch
        self.only_idle_gpus = False
        self.deadline = self._step_deadline = math.inf
        """For all tests together, by `time.monotonic`. Each step also has the timeout from `smoke`."""
        self._remote: Connection | None = None
        self._engines: set[str] = set()
        self._local: LocalServer | None = None
        self._scratch: Path | None = None

    def version(self, key: str) -> str:
        """Of that engine, or of the running server."""
        self._begin_step()
        if self._smoke.kind != "server":
            return find_installation(self._smoke.python_for(key), key).version
        try:
            earlier, self._remote = self._remote, connect(self._smoke.level, TargetOptions(), self._seconds_left)
        except HttpError as error:
            raise NotRunError(f"The server answered {error.status} for its version.", "Check its URL.") from None
        self._remote.server.left_loaded = earlier is not None and earlier.server.left_loaded
        return self._remote.version

    def with_its_version(self, options: TargetOptions) -> TargetOptions:
        """A running server's engine is added to those asked for. If a version cannot be had, `test` says why."""
        if self._smoke.kind == "server":
            with contextlib.suppress(NotRunError, HttpError):
                self._begin_step()
                return options.with_engine(connect(self._smoke.level, options, self._seconds_left).options)
            return options
        if self._smoke.sglang_python:
            options = options.with_engine(options.of_engine("sglang"))
            options = options.with_engine(options.of_engine("vllm")) if self._smoke.python else options
        for key in [each.key for each in options.each]:
            with contextlib.suppress(NotRunError, UsageError):
                options = options.with_installation(find_installation(self._smoke.python_for(key), key))
        return options

    @property
    def holds_files(self) -> bool:
        """Whether a server that goes on running may still read what it was given."""
        return self._remote is not None and self._remote.server.left_loaded

    def test(self, checks: Sequence[Check]) -> list[Check]:
        """The same adapters, with results on those that are safe to try."""
        views = [check.on_each() for check in checks]
        self._engines = {key_of(view.target) for each in views for view in each}
        first = self._test([each[0] for each in views])
        # Of two engines, only vLLM has a loader that can be tried alone.
        second = iter(self._test([each[1] for each in views if each[1:]] * (self._smoke.kind != "loader")))
        return [
            check.with_smokes(one, next(second, None) if check.second else None)
            for check, one in zip(checks, first, strict=True)
        ]

    def _test(self, checks: Sequence[Check]) -> list[SmokeResult | None]:
        groups: dict[object, list[int]] = defaultdict(list)
        for number, check in enumerate(checks):
            if check.base and self._is_safe(check) and check.task.kind != "other":
                server = check.layers.has_other_expert_layout, check.config_overrides, _prompt_files(check), check.task
                groups[check.target.name, check.base.id, check.base.revision, repr(server)].append(number)
        merged = SmokeResult("not-run", "It is for adapters, and this is a full model.", "Serve the model to try it.")
        tested = [merged if check.is_merged else check.smoke for check in checks]
        for numbers in groups.values():
            for number, result in zip(numbers, self._test_group([checks[n] for n in numbers]), strict=True):
                tested[number] = result
        return tested

    def close(self) -> None:
        self._stop_server()
        if self._scratch and not self.holds_files:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    def _begin_step(self, timeouts: int = 1) -> float:
        self._step_deadline = time.monotonic() + timeouts * self._smoke.timeout
        return self._seconds_left()

    def _seconds_left(self) -> float:
        if (seconds := min(self.deadline, self._step_deadline) - time.monotonic()) <= 0:
            raise NotRunError(OUT_OF_TIME.detail, OUT_OF_TIME.remedy)
        return seconds

    def _stop_server(self) -> None:
        local, self._local = self._local, None
        if local:
            local.child.stop()

    def _is_safe(self, check: Check) -> bool:
        """A broken adapter can harm a running server. The loader needs only files that are safe to open."""
        if check.adapter.errors or not check.adapter.config or not check.adapter.pairs:
            return False
        return self._smoke.kind == "loader" or not errors_of(check)

    def _test_group(self, checks: list[Check]) -> Sequence[SmokeResult | None]:
        level, version, key = self._smoke.kind, None, key_of(checks[0].target)
        engine = checks[0].target.for_smoke_test(checks, trust_remote_code=self._trusts)
        load = functools.partial(loader_test.run, engine, self._smoke.python_for(key), checks)
        try:
            version = self.version(key)
            if self._remote and self._remote.options.key != key:
                return self._on_other_engine(checks)
            try:
                results = load(self._begin_step()) if level == "loader" else self._serve(engine, checks)
            except NoRoomError as error:
                if not self._fall_back:
                    raise
                level, results = "loader", [_loader_only(each, error) for each in load(self._begin_step())]
        except NotRunError as error:
            results = [SmokeResult("not-run", error.detail, error.remedy)] * len(checks)
        return [ran_on(engine, version, level, result) for result in results]

    def _on_other_engine(self, checks: list[Check]) -> list[SmokeResult | None]:
        """The server is tested by the adapter's other row. It has one unless the server came up only later."""
        assert self._remote is not None
        if self._remote.options.key in self._engines:
            return [None] * len(checks)
        name = newest(self._remote.options.key).name
        raise NotRunError(f"The server is {name}, which the adapter was not checked for.", "Verify it again.")

    def _serve(self, engine: Engine, checks: list[Check]) -> list[SmokeResult]:
        test = self._server_test(engine, checks[0])
        probes = [c.probe if c.probe and c.probe.task == c.task.kind else None for c in checks]
        lacking = [check for check, probe in zip(checks, probes, strict=True) if probe is None]
        try:
            ids = test.probe_ids() if lacking else []
        except HttpError as error:
            raise NotRunError(f"The server does not tokenize ({error}).", "Allow requests to /tokenize.") from None
        computed = iter(
            reference.compute(lacking, ids, self._begin_step(len(lacking)), self._trusts) if lacking else ()
        )
        return [self._try(test, c, probe or next(computed)) for c, probe in zip(checks, probes, strict=True)]

    def _try(self, test: ServerTest, check: Check, probe: Probe | str) -> SmokeResult:
        if self._remote and conventions(check.target).may_end_server(check):
            detail = (
                f"It is not known to fit this model in {check.target.name}, which ends at a request if it does not."
            )
            return SmokeResult("not-run", detail, "Try it in a server of its own, with --smoke engine.")
        try:
            self._begin_step()
            result = with_prompt_result(self._run(test, check, probe), check, test.chat_prompt)
        except NotRunError as error:
            result = SmokeResult("not-run", error.detail, error.remedy)
        if self._local and result.outcome in ("rejected", "not-run") and not self._local.client.is_healthy():
            failure = self._local.child.failure(check.target, f"{check.target.name} died during the test")
            return SmokeResult("not-run", failure.detail, failure.remedy)
        return result

    def _run(self, test: ServerTest, check: Check, probe: Probe | str) -> SmokeResult:
        """A server that is in use gets a copy of a checkpoint, if it can see that. Rotation could otherwise end it."""
        if self._remote and self._scratch and may_be_rotated(check.folder, check.training):
            copy, files = self._scratch / temporary.temporary_name(), check.adapter.files
            with contextlib.suppress(NotVisibleError, OSError):
                with no_more_open_than(guarding_paths(check.folder, files), copy):
                    for name in files:
                        atomic.copy(check.folder / name, copy / name)
                return test.run(check.updated(folder=copy), probe)
        return test.run(check, probe)

    def _server_test(self, engine: Engine, check: Check) -> ServerTest:
        if self._scratch is None:
            if self._parent:
                self._parent.mkdir(parents=True, exist_ok=True)
            self._scratch = Path(tempfile.mkdtemp(prefix=temporary.PREFIX, dir=self._parent))
            self._scratch.chmod(0o755)
        try:
            if self._remote:
                return ServerTest(self._remote.server, self._scratch)
            local = self._running_server(_with_prompt_flags(engine, check, self._scratch), check)
            self._begin_step()
            return ServerTest(local.client, self._scratch, local.in_float32)
        except HttpError as error:
            raise NotRunError(f"The server does not list its models ({error}).", "Check its URL.") from None

    def _running_server(self, engine: Engine, check: Check) -> LocalServer:
        base, local = check.base, self._local
        assert base is not None
        wanted = ((base.id, base.revision), engine.name, engine.args)
        is_same = local and (local.base, local.engine.name, local.engine.args) == wanted
        if local and is_same and local.client.is_healthy():
            return local
        self._stop_server()
        installation = find_installation(self._smoke.python_for(key_of(engine)), key_of(engine))
        self._local = LocalServer(
            engine, installation, base, self._smoke, self._seconds_left, only_idle_gpus=self.only_idle_gpus
        )
        try:
            self._local.wait_until_ready(self._begin_step())
        except BaseException:
            self._stop_server()
            raise
        return self._local


def _prompt_files(check: Check) -> dict[str, Digest]:
    files = check.adapter.files if check.prompt and check.target.args is None else {}
    return {name: files[name] for name in sorted(files) if name.startswith(f"{SERVING_FOLDER}/")}


def _with_prompt_flags(engine: Engine, check: Check, scratch: Path) -> Engine:
    """As in the serve command, but on copies, so that the checkpoints of a run share one server."""
    if not (files := _prompt_files(check)):
        return engine
    folder = scratch / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    for name in files:
        atomic.copy(check.folder / name, folder / name)
    paths = {need.flag: str(folder / need.path) for need in check.prompt_needs if need.path}
    flags = (word for flag, path in paths.items() for word in conventions(engine).prompt_flag(flag, path))
    return engine.with_args([*(engine.args or ()), *flags])


def _loader_only(result: SmokeResult, error: NoRoomError) -> SmokeResult:
    if result.outcome != "passed":
        return result
    remedy = "When a GPU is free, run `servable-lora verify --smoke engine`. It uses the recorded log-probabilities."
    return msgspec.structs.replace(result, detail=f"Only the LoRA loader was tried. {error.detail}", remedy=remedy)
