"""One running server, as the smoke test, `deploy`, `audit` and `compare` all use it."""

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Callable, Iterator

from servable_lora.artifacts.evidence import Probe, Reference, SmokeLevel, SmokeResult
from servable_lora.artifacts.versions import parse_version
from servable_lora.comparison import parity
from servable_lora.comparison.server_stages import Report
from servable_lora.engines import registry
from servable_lora.engines.choice import EngineChoice, EngineChoices
from servable_lora.engines.server_client import Client
from servable_lora.errors import HttpError, KeyRefusedError, NotRunError, UsageError
from servable_lora.rules import Check, live_rules, prompt_rules
from servable_lora.smoke.server_test import ServerTest
from servable_lora.smoke.settings import check_timeout, check_url
from servable_lora.text import count

_SHOWN_BY_A_LOAD = ("--enable-lora", "--max-lora-rank")
_MOST_YIELDED = 2  # timeouts


class Clock:
    """The time limit of a step, and optionally one for all steps together."""

    def __init__(self, timeout: float, out_of_time: NotRunError | None = None) -> None:
        self.timeout = timeout
        self.deadline = math.inf
        """The deadline for all steps together, by `time.monotonic`."""
        self._step_deadline = math.inf
        self._latest_step_deadline = math.inf
        self._out_of_time = out_of_time or NotRunError(
            f"The server took more than {timeout:.3g} s.", "Set a longer timeout."
        )

    def begin_step(self, timeouts: int = 1) -> float:
        """Start a step that may take `timeouts` times the timeout, and return the seconds that it has."""
        self._step_deadline = time.monotonic() + timeouts * self.timeout
        self._latest_step_deadline = self._step_deadline + _MOST_YIELDED * timeouts * self.timeout
        return self.seconds_left()

    def extend_step(self, seconds: float) -> None:
        """Do not count time that was left to the server's other clients, up to a limit."""
        self._step_deadline = min(self._step_deadline + seconds, self._latest_step_deadline)

    @property
    def has_run_out(self) -> bool:
        return time.monotonic() >= min(self.deadline, self._step_deadline)

    def seconds_left(self) -> float:
        """Return the seconds until the nearer deadline. Raises `NotRunError` if there are none."""
        seconds = min(self.deadline, self._step_deadline) - time.monotonic()
        if seconds <= 0:
            raise NotRunError(self._out_of_time.detail, self._out_of_time.remedy)
        return seconds


class ServerSession:
    """Finds out which engine answers at a URL, keeps its requests within their time, and tests adapters on it."""

    def __init__(self, url: str, choices: EngineChoices, clock: Clock) -> None:
        check_url(url)
        check_timeout(clock.timeout)
        self.url = url
        self.clock = clock
        self.choice = choices.each[0]
        """Once the session is connected, this has the server's version and the flags that the server shows."""
        self.engine = self.choice.engine()
        self.timeouts = 0
        """How many of the last steps in a row have used up their time."""
        self.report: Report | None = None
        """For the progress of a long comparison."""
        self.on_step: Callable[[str], None] | None = None
        """It is told in words what is being done."""
        self._choices = choices

        # These are known once it is connected.
        self.client: Client
        self.version = ""
        self.base_name = ""
        self.base_path = ""

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Let the requests in this block share one timeout, and turn any failure of theirs into a `NotRunError`."""
        try:
            self.clock.begin_step()
            yield
        except HttpError as error:
            raise NotRunError(f"The server answered {error.status} ({error}).", "See its log.") from None
        finally:
            if self.clock.has_run_out:
                self.timeouts += 1
            else:
                self.timeouts = 0

    def announce(self, doing: str) -> None:
        """Say what is being done on this server from now on, and say it again as its requests are answered."""
        on_step = self.on_step
        if on_step is None:
            return
        pacer = self.client.pacer
        sent_before = pacer.sent

        def with_requests() -> None:
            pace = ", spaced out for its other clients" if pacer.is_busy else ""
            on_step(f"{doing} on {self.url} ({count(pacer.sent - sent_before, 'request')}{pace})")

        pacer.on_group = with_requests
        on_step(f"{doing} on {self.url}")

    def use_own_server(self, client: Client, version: str) -> None:
        """Take the place of `identify` for a server that we have started."""
        self.client = client
        self.version = version

    def identify(self) -> None:
        """Ask for the version in each engine's way, until one is answered."""
        key, self.client, self.version = self._find_engine()
        self.client.pacer.on_yield = self.clock.extend_step
        choice = _with_shown_flags(self._choices.of_engine(key), self.client)
        with contextlib.suppress(UsageError):
            choice = dataclasses.replace(choice, smoke_version=parse_version(self.version))
        self.choice = choice
        self.engine = choice.engine()

    def connect(self) -> None:
        """Identify the server, which must be a release, and ask for its base model."""
        self.identify()
        if self.choice.smoke_version is None:
            names = " or ".join(engine.name for engine in registry.registered())
            raise NotRunError("The server does not say which version it is.", f"Use a release of {names}.")
        self.base_name, self.base_path = self.client.base_model()

    def model(self, name: str) -> str:
        """Return what a request must give as its model in order to get the adapter of this name."""
        return registry.launcher_for(self.engine).request_model(self.base_name, name)

    def try_adapter(self, test: ServerTest, check: Check, reference: Reference) -> SmokeResult:
        """Compare the server's answers and prompts with training's."""
        result = test.with_all_stages(check, reference, self.report)
        level: SmokeLevel = "server" if self.client.is_shared else "engine"
        return result.ran_on(check.engine.key, self.version, level)

    def examine(self, test: ServerTest, check: Check, reference: Reference) -> Check:
        """Try the adapter, and also look at what matters only because this very server is to go on serving it."""
        result = self.try_adapter(test, check, reference)
        check = check.with_smoke(result)
        if result.outcome != "passed":
            return check
        if reference.probe:
            check = _with_base_confirmed(check, result, reference.probe)
        if self.engine.args is None:
            check = self._with_needed_flags(check, result)
        return check

    def _find_engine(self) -> tuple[str, Client, str]:
        errors: list[HttpError | NotRunError] = []
        for engine in registry.registered():
            make_client = engine.load().client
            if make_client is None:
                continue
            client = make_client(self.url, os.environ.get(engine.key_variable), self.clock.seconds_left, is_shared=True)
            try:
                return engine.key, client, client.version()
            except (HttpError, NotRunError) as error:
                is_first_error = not errors
                if is_first_error and not _may_be_other_engine(error):
                    raise
                errors.append(error)

        if isinstance(errors[-1], KeyRefusedError):
            default, *others = registry.registered()
            places = "".join(f", or for {engine.name} in {engine.key_variable}" for engine in others)
            raise KeyRefusedError("The server refused the API key.", f"Put its key in {default.key_variable}{places}.")
        raise errors[0]

    def _with_needed_flags(self, check: Check, result: SmokeResult) -> Check:
        """Confirm that the server has the flags that the adapter needs, which the static check has assumed."""
        needs = [need.flag for need in check.prompt_needs]
        stops = any(stage.name == "stop" and stage.result == "same" for stage in result.stages)

        unknown: list[str] = []
        if not result.same_prompts:
            unknown += [flag for flag in needs if flag != "--generation-config"]
        if not stops and "--generation-config" in needs:
            unknown.append("--generation-config")
        if not check.parity_covers_adapter:
            for word in registry.launcher_for(self.engine).required_flags([check]):
                is_shown_by_parity = check.evidence_level == "parity" and "tower" not in word
                is_shown = word in _SHOWN_BY_A_LOAD or is_shown_by_parity
                if word.startswith("--") and not is_shown:
                    unknown.append(word)
        if unknown:
            return check.noting(live_rules.unknown_server_flags(self.engine, unknown))
        return check


def may_be_asked(check: Check) -> bool:
    """Whether a request for this adapter may be sent to a running server.

    A request for a broken adapter can end a server. So none is made unless it can settle all that is open.
    """
    if check.base is None or check.facts.is_merged:
        return False
    if check.judgement.errors or check.engine.may_end_server(check.layers):
        return False
    open_rules = [result.rule for result in check.judgement.results if result.decides]
    return all(rule.settled_by_parity or rule is prompt_rules.unchecked_prompt for rule in open_rules)


def _may_be_other_engine(error: HttpError | NotRunError) -> bool:
    if isinstance(error, HttpError):
        return error.status == 404
    return isinstance(error, KeyRefusedError)


def _with_shown_flags(choice: EngineChoice, client: Client) -> EngineChoice:
    shown = client.shown_flags()
    if shown is None:
        # On a GPU, a server with flags that only a CPU build accepts would not have started.
        return dataclasses.replace(choice, is_cpu_build=choice.flags is not None, is_running=True)
    try:
        options = registry.newest(choice.key).with_args(shown).options or ()
    except UsageError as error:
        raise NotRunError(f"The flags that the server shows cannot be read. {error}", "Check its URL.") from None
    return dataclasses.replace(choice, flags=(*(choice.flags or ()), *options), is_running=True)


def _with_base_confirmed(check: Check, result: SmokeResult, probe: Probe) -> Check:
    """Note it if parity was not shown, and the base model's answers are further from training's than is usual."""
    if result.parity is None or result.evidence == "parity" or parity.is_quantized(check):
        return check
    gap = result.parity.floor / parity.unit(probe)
    if gap > parity.USUAL_FLOOR:
        return check.noting(live_rules.unconfirmed_base(check.engine, gap))
    return check
