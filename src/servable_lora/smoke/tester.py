"""Running a smoke test over many adapters, with one start of the engine for those that can share it."""

import contextlib
import hashlib
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from servable_lora.artifacts.copying import copy_files, copy_to_new_folder
from servable_lora.artifacts.evidence import Reference, SmokeResult
from servable_lora.artifacts.folder_names import may_be_rotated
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.engines import registry
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import HttpError, NotRunError, NotVisibleError, UsageError
from servable_lora.formats import tokenizer_files
from servable_lora.formats.chat_files import OwnChat
from servable_lora.formats.scanning import Digest, digest
from servable_lora.rules import Check, EngineModel
from servable_lora.smoke import loader_test, reference
from servable_lora.smoke.children import find_installation
from servable_lora.smoke.gpus import NoRoomError
from servable_lora.smoke.local_server import LocalServer
from servable_lora.smoke.server_session import Clock, ServerSession
from servable_lora.smoke.server_test import ServerTest
from servable_lora.smoke.settings import Smoke
from servable_lora.storage import temporary

OUT_OF_TIME = NotRunError("Its time ran out.", "Run `servable-lora verify --smoke`, or set a longer timeout.")
_FOR_A_FULL_MODEL = SmokeResult(
    "not-run", "It is for adapters, and this is a full model.", "Serve the model to try it."
)


class SmokeTester:
    """Runs the smoke test on adapters, and keeps a server that it has started until `close` is called.

    `scratch` is a folder that the server can see. With `fall_back`, only the loader runs if no GPU has room.
    """

    def __init__(
        self,
        smoke: Smoke,
        *,
        trust_remote_code: bool = False,
        scratch: Path | None = None,
        fall_back: bool = False,
        chats: tuple[OwnChat, ...] = (),
    ) -> None:
        self.clock = Clock(smoke.timeout, OUT_OF_TIME)
        self.only_idle_gpus = False
        self._smoke = smoke
        self._trust_remote_code = trust_remote_code
        self._fall_back = fall_back
        self._chats = chats
        self._scratch_parent = scratch
        self._scratch: Path | None = None
        self._remote: ServerSession | None = None
        self._local: LocalServer | None = None
        self._engine_keys: set[str] = set()

    def version(self, key: str) -> str:
        """Return the version of that engine, or of the running server."""
        self.clock.begin_step()
        if self._smoke.kind != "server":
            return find_installation(self._smoke.python_for(key), key).version

        session = ServerSession(self._smoke.level, EngineChoices(), self.clock)
        try:
            session.identify()
        except HttpError as error:
            raise NotRunError(f"The server answered {error.status} for its version.", "Check its URL.") from None
        session.client.left_loaded = self.holds_files
        self._remote = session
        return session.version

    def with_its_version(self, choices: EngineChoices) -> EngineChoices:
        """Return the choices with the version of each engine that will be tested.

        A running server's engine is added to those asked for. If a version cannot be had, `test` says why.
        """
        if self._smoke.kind == "server":
            session = ServerSession(self._smoke.level, choices, self.clock)
            with contextlib.suppress(NotRunError), session.step():
                session.identify()
                return choices.with_choice(session.choice)
            return choices

        for key in self._smoke.named_engines:
            choices = choices.including(key)
        for key in [choice.key for choice in choices.each]:
            with contextlib.suppress(NotRunError, UsageError):
                choices = choices.with_installation(key, find_installation(self._smoke.python_for(key), key))
        return choices

    @property
    def holds_files(self) -> bool:
        """Whether a server that goes on running may still read what it was given."""
        return self._remote is not None and self._remote.client.left_loaded

    def test(self, adapters: Sequence[Sequence[Check]]) -> list[list[Check]]:
        """Return the same adapters, each on its engines, with results for those that are safe to try."""
        self._engine_keys = set()
        wanted: list[Check] = []
        for checks in adapters:
            self._engine_keys.update(check.engine.key for check in checks)
            wanted += self._engines_to_try(checks)

        results: dict[Check, SmokeResult | None] = {}
        groups: dict[object, list[Check]] = defaultdict(list)
        for check in wanted:
            if check.facts.is_merged:
                results[check] = _FOR_A_FULL_MODEL
            elif check.base and self._is_safe(check) and check.task.kind != "other":
                groups[_server_for(check)].append(check)

        default_engine_first = sorted(groups.values(), key=lambda group: group[0].engine.key != registry.DEFAULT_KEY)
        for group in default_engine_first:
            results.update(zip(group, self._test_group(group), strict=True))

        tested = []
        for checks in adapters:
            tested.append([check.with_smoke(results.get(check, check.evidence.smoke)) for check in checks])
        return tested

    def close(self) -> None:
        self._stop_server()
        if self._scratch and not self.holds_files:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    def _engines_to_try(self, checks: Sequence[Check]) -> Sequence[Check]:
        """Return the checks to try. The loader test skips an engine that has none, unless no other engine is left."""
        if self._smoke.kind != "loader":
            return checks
        with_loader_test = [check for check in checks if registry.launcher_for(check.engine).has_loader_test]
        return with_loader_test or checks

    def _is_safe(self, check: Check) -> bool:
        """Whether the adapter is safe to try.

        A broken adapter can harm a running server. The loader needs only files that are safe to open.
        """
        if check.adapter.errors or not check.adapter.config or not check.adapter.pairs:
            return False
        return self._smoke.kind == "loader" or not check.judgement.errors

    def _test_group(self, checks: list[Check]) -> Sequence[SmokeResult | None]:
        engine = self._with_smoke_flags(checks)
        level = self._smoke.kind
        version = None
        try:
            version = self.version(engine.key)
            if self._remote and self._remote.engine.key != engine.key:
                return self._on_other_engine(self._remote, checks)
            try:
                if level == "loader":
                    results = self._load(engine, checks)
                else:
                    results = self._serve(engine, checks)
            except NoRoomError as error:
                if not self._fall_back:
                    raise
                results = [_loader_only(result, error) for result in self._load(engine, checks)]
                level = "loader"
        except NotRunError as error:
            results = [SmokeResult("not-run", error.detail, error.remedy) for _ in checks]
        return [result.ran_on(engine.key, version, level) for result in results]

    def _with_smoke_flags(self, checks: list[Check]) -> EngineModel:
        engine = checks[0].engine
        flags = registry.launcher_for(engine).smoke_flags(checks)
        if self._trust_remote_code:
            flags.append("--trust-remote-code")
        return engine.with_args(flags)

    def _on_other_engine(self, remote: ServerSession, checks: list[Check]) -> list[None]:
        """Return no results for these checks, because the running server is another engine.

        The server is tested by the adapter's other row. It has one unless the server came up only later.
        """
        if remote.engine.key in self._engine_keys:
            return [None for _ in checks]
        detail = f"The server is {remote.engine.name}, which the adapter was not checked for."
        raise NotRunError(detail, "Verify it again.")

    def _load(self, engine: EngineModel, checks: list[Check]) -> list[SmokeResult]:
        return loader_test.run(engine, self._smoke.python_for(engine.key), checks, self.clock.begin_step())

    def _serve(self, engine: EngineModel, checks: list[Check]) -> list[SmokeResult]:
        scratch = self._make_scratch()
        try:
            if self._remote:
                session = self._remote
                test = ServerTest(session.client, scratch)
            else:
                local = self._running_server(_with_prompt_flags(engine, checks[0], scratch), checks[0])
                session = local.session
                self.clock.begin_step()
                test = ServerTest(session.client, scratch, local.in_float32)
        except HttpError as error:
            raise NotRunError(f"The server does not list its models ({error}).", "Check its URL.") from None
        references = self._references(test, checks)
        if self._chats:
            for check, known in references.items():
                seconds = self.clock.begin_step()
                references[check] = reference.thorough(check, known, self._chats, seconds, self._trust_remote_code)
        return [self._try(session, test, check, references[check]) for check in checks]

    def _references(self, test: ServerTest, checks: list[Check]) -> dict[Check, Reference]:
        """Take each adapter's recorded probe, and compute one for those that have none."""
        references = {check: reference.recorded(check) for check in checks}
        lacking = [check for check in checks if references[check].probe is None]
        if not lacking:
            return references
        try:
            token_ids = test.probe_ids()
        except HttpError as error:
            raise NotRunError(f"The server does not tokenize ({error}).", "Allow requests to /tokenize.") from None
        computed = reference.compute(lacking, token_ids, self.clock.begin_step(len(lacking)), self._trust_remote_code)
        return references | dict(zip(lacking, computed, strict=True))

    def _try(self, session: ServerSession, test: ServerTest, check: Check, trained: Reference) -> SmokeResult:
        name = check.engine.name
        if self._remote and check.engine.may_end_server(check.layers):
            detail = f"It is not known to fit this model in {name}, which ends at a request if it does not."
            return SmokeResult("not-run", detail, "Try it in a server of its own, with --smoke engine.")
        try:
            self.clock.begin_step()
            result = self._try_from_lasting_folder(session, test, check, trained)
        except NotRunError as error:
            result = SmokeResult("not-run", error.detail, error.remedy)
        if self._local and result.outcome in ("rejected", "not-run") and not session.client.is_healthy():
            failure = self._local.child.failure(check.engine, f"{name} died during the test")
            return SmokeResult("not-run", failure.detail, failure.remedy)
        return result

    def _try_from_lasting_folder(
        self, session: ServerSession, test: ServerTest, check: Check, trained: Reference
    ) -> SmokeResult:
        """Try the adapter. A server that is in use gets a copy of a checkpoint, if it can see the copy.

        Checkpoint rotation could otherwise end the server.
        """
        if self._remote and may_be_rotated(check.folder, check.facts.training):
            copy = self._make_scratch() / temporary.temporary_name()
            with contextlib.suppress(NotVisibleError, OSError):
                copy_to_new_folder(check.folder, check.adapter.files, copy)
                return session.try_adapter(test, check.in_folder(copy), trained)
        return session.try_adapter(test, check, trained)

    def _make_scratch(self) -> Path:
        if self._scratch is None:
            if self._scratch_parent:
                self._scratch_parent.mkdir(parents=True, exist_ok=True)
            self._scratch = Path(tempfile.mkdtemp(prefix=temporary.PREFIX, dir=self._scratch_parent))
            self._scratch.chmod(0o755)
        return self._scratch

    def _running_server(self, engine: EngineModel, check: Check) -> LocalServer:
        assert check.base is not None
        if self._local and self._local.is_for(engine, check.base) and self._local.session.client.is_healthy():
            return self._local

        self._stop_server()
        installation = find_installation(self._smoke.python_for(engine.key), engine.key)
        self._local = LocalServer(
            engine, installation, check.base, self._smoke, self.clock, only_idle_gpus=self.only_idle_gpus
        )
        try:
            self._local.wait_until_ready(self.clock.begin_step())
        except BaseException:
            self._stop_server()
            raise
        return self._local

    def _stop_server(self) -> None:
        local = self._local
        self._local = None
        if local:
            local.child.stop()


def _server_for(check: Check) -> object:
    """Return a value that is the same for the adapters that one server can serve."""
    assert check.base is not None
    settings = (check.layers.has_other_expert_layout, check.facts.config_overrides, _prompt_files(check), check.task)
    return check.engine.key, check.base.id, check.base.revision, repr(settings)


def _prompt_files(check: Check) -> dict[str, Digest]:
    if check.engine.args is not None:
        return {}
    if check.facts.prompt is None:  # the tokenizer that was saved with the adapter then stands for training's
        saved = [name for name in tokenizer_files.FILES if (check.folder / name).is_file()]
        return {name: digest(check.folder / name) for name in saved if check.prompt_needs}
    files = check.adapter.files
    return {name: files[name] for name in sorted(files) if name.startswith(f"{SERVING_FOLDER}/")}


def _with_prompt_flags(engine: EngineModel, check: Check, scratch: Path) -> EngineModel:
    """Add the flags that the serve command has, but on copies, so that the checkpoints of a run share one server."""
    files = _prompt_files(check)
    if not files:
        return engine

    content_hash = hashlib.sha256(repr(files).encode()).hexdigest()
    folder = scratch / content_hash[:16]
    copy_files(check.folder, files, folder)

    paths = {need.flag: str(folder / need.path) for need in check.prompt_needs if need.path}
    flags = list(engine.args or ())
    for flag, path in paths.items():
        flags += engine.command_line.prompt_flag(flag, path)
    return engine.with_args(flags)


def _loader_only(result: SmokeResult, error: NoRoomError) -> SmokeResult:
    if result.outcome != "passed":
        return result
    remedy = "When a GPU is free, run `servable-lora verify --smoke engine`. It uses the recorded log-probabilities."
    return msgspec.structs.replace(result, detail=f"Only the LoRA loader was tried. {error.detail}", remedy=remedy)
