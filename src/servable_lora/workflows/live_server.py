"""A server that is already running, and the checks that `deploy` and `audit` both make on it."""

import contextlib
import os
import time
from collections.abc import Iterator

import msgspec

from servable_lora.artifacts.base_lookup import has_same_name, local_folder
from servable_lora.artifacts.evidence import Probe
from servable_lora.artifacts.manifest import Manifest
from servable_lora.artifacts.report import AdapterReport, OnServer
from servable_lora.engines.choice import TargetOptions, connect
from servable_lora.engines.protocol import Check, Server
from servable_lora.errors import HttpError, NotRunError, UsageError
from servable_lora.rules import live_rules, prompt_rules
from servable_lora.rules.conventions import conventions
from servable_lora.rules.judging import errors_of, judge
from servable_lora.rules.rule import Observation
from servable_lora.rules.smoke_rules import evidence_of, parity_covers_adapter
from servable_lora.smoke import parity
from servable_lora.smoke.prompt_test import with_prompt_result
from servable_lora.smoke.server_test import ServerTest, is_quantized, ran_on
from servable_lora.smoke.settings import check_timeout, is_url
from servable_lora.workflows.base_values import with_base_values
from servable_lora.workflows.prompts import with_prompts
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.reporting import report_of

_SHOWN_BY_A_LOAD = ("--enable-lora", "--max-lora-rank")


def check_url(url: str) -> None:
    if not is_url(url):
        raise UsageError("A server's URL must look like http://127.0.0.1:8000. Its key goes in VLLM_API_KEY.")


class LiveServer:
    def __init__(self, url: str, options: TargetOptions, timeout: float) -> None:
        check_url(url)
        check_timeout(timeout)
        self.url, self.timeout, self._options = url, timeout, options
        self.client: Server
        """Once it is connected."""
        self.engine, self.base_name, self._base_path = options.engine(), "", ""
        self.timeouts = 0
        """How many of the last steps in a row have used up their time."""
        self._deadline = 0.0

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Its requests have the timeout together. Any failure of theirs is a `NotRunError`."""
        self._deadline = time.monotonic() + self.timeout
        try:
            yield
        except HttpError as error:
            raise NotRunError(f"The server answered {error.status} ({error}).", "See its log.") from None
        finally:
            self.timeouts = self.timeouts + 1 if time.monotonic() >= self._deadline else 0

    def connect(self) -> None:
        self.client, _, found = connect(self.url, self._options, self._seconds_left)
        if found.smoke_version is None:
            raise NotRunError("The server does not say which version it is.", "Use a release of vLLM or SGLang.")
        self.engine = found.engine()
        self.base_name, self._base_path = self.client.base_model()

    def model(self, name: str) -> str:
        """What a request must give as its model in order to get the adapter of this name."""
        return conventions(self.engine).request_model(self.base_name, name)

    def check(self, read: Check, manifest: Manifest | None) -> Check:
        """The static check, for this server's version, and for its base model if that is on this machine."""
        own = with_prompts(read.updated(target=self.engine, smoke=None, second=None).on_each()[0])
        folder, config = local_folder(self._base_path, None), own.adapter.config
        if folder is None or config is None or not own.tensors or own.is_merged:
            return own
        if own.base and os.path.realpath(own.base.id) == os.path.realpath(self._base_path):
            return own
        theirs = with_base_values(Reader(self._base_path, self._options).with_base(own, config, manifest))
        if theirs.base is None or theirs.base_error:
            return own
        return theirs if is_own_base(theirs, own.base.id if own.base else None) or errors_of(theirs) else own

    def test(self, test: ServerTest, check: Check, reference: Probe | str) -> Check:
        result = with_prompt_result(test.run(check, reference), check, test.chat_prompt)
        tested = check.updated(smoke=ran_on(self.engine, str(self.engine.version), "server", result))
        if result.outcome != "passed":
            return tested
        if isinstance(reference, Probe) and result.parity and result.evidence != "parity" and not is_quantized(check):
            gap = result.parity.floor / parity.unit(reference)
            tested = tested.noting(live_rules.unconfirmed_base(gap)) if gap > parity.USUAL_FLOOR else tested
        return tested if self.engine.args is not None else self._with_needed_flags(tested)

    def _with_needed_flags(self, check: Check) -> Check:
        """The static check has assumed that the server has whichever flags the adapter needs."""
        assert check.smoke is not None
        needs, stop = [need.flag for need in check.prompt_needs], check.prompt and check.prompt.stop_token
        if "--generation-config" in needs and stop and not self.client.stops_at(self.base_name, stop):
            detail = f"Training ended answers with {stop}, and the server does not stop there."
            remedy = "Start the server with the --generation-config that `servable-lora verify` prints."
            failed = msgspec.structs.replace(check.smoke, outcome="other-prompt", detail=detail, remedy=remedy)
            return check.updated(smoke=failed)
        unknown: list[str] = [flag for flag in needs if flag != "--generation-config" and not check.smoke.same_prompts]
        if not parity_covers_adapter(check):
            flags = [word for word in self.engine.required_flags([check]) if word.startswith("--")]
            flags = [flag for flag in flags if "tower" in flag or evidence_of(check) != "parity"]
            unknown += [flag for flag in flags if flag not in _SHOWN_BY_A_LOAD]
        return check.noting(live_rules.unknown_server_flags(unknown)) if unknown else check

    def _seconds_left(self) -> float:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise NotRunError(f"The server took more than {self.timeout:.3g} s.", "Set a longer timeout.")
        return seconds


def is_own_base(check: Check, named: str | None = None) -> bool:
    """Whether the weights or the name show that `check.base` is the model that was trained on."""
    names = [named, check.recorded_base and check.recorded_base.id, check.config.base_model_name_or_path]
    return bool(check.base and (check.base_weights or any(has_same_name(n, check.base.id) for n in names if n)))


def may_be_asked(check: Check) -> bool:
    """A request for a broken adapter can end a server. So none is made unless it can settle all that is open."""
    open_rules = [each.rule for each in judge(check) if each.decides]
    can_settle = all(rule.settled_by_parity or rule is prompt_rules.unchecked_prompt for rule in open_rules)
    is_safe = not (errors_of(check) or conventions(check.target).may_end_server(check))
    return can_settle and is_safe and check.base is not None and not check.is_merged


def failure(error: NotRunError) -> Observation:
    return live_rules.server_failed(error.detail, error.remedy)


def row(check: Check, server: OnServer) -> AdapterReport:
    if check.smoke is None and not errors_of(check) and conventions(check.target).may_end_server(check):
        check = check.noting(live_rules.not_asked(check.target.name))
    return msgspec.structs.replace(report_of(check), server=server)
