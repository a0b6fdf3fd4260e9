"""`compare`: where does a served or exported model first differ from the trained one? It changes nothing."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from servable_lora.artifacts.discovery import Location, locate_last
from servable_lora.artifacts.evidence import Reference, SmokeResult
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.findings import verdict_of
from servable_lora.artifacts.folder_names import name_by_run
from servable_lora.artifacts.report import AdapterReport, Checks, OnServer, Report
from servable_lora.artifacts.stages import all_stages
from servable_lora.comparison.exports.export_stages import compare_with_export, find_export
from servable_lora.comparison.parity import PROBE_TEXT, PROBE_TOKENS
from servable_lora.comparison.server_stages import compare_with_server
from servable_lora.comparison.trained import TrainedSide
from servable_lora.engines import registry
from servable_lora.engines.choice import EngineChoices
from servable_lora.engines.compared import kinds
from servable_lora.engines.compared_model import ServedModel
from servable_lora.engines.server_client import TEMPORARY_PREFIX
from servable_lora.errors import HttpError, KeyRefusedError, NotRunError, OtherServerError, UsageError
from servable_lora.formats.chat_files import ChatSource, OwnChat, read_chats
from servable_lora.repair.arrays import LazyArray
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.merge_plan import LOSSES
from servable_lora.repair.repair_options import RepairOptions
from servable_lora.rules import Check, file_rules, live_rules, smoke_rules
from servable_lora.rules.check import RuleResult
from servable_lora.smoke import reference
from servable_lora.smoke.server_session import Clock, ServerSession
from servable_lora.smoke.server_test import ServerTest
from servable_lora.smoke.settings import check_timeout, check_url
from servable_lora.storage.paths import StrPath, expanded
from servable_lora.text import choices_hint, some
from servable_lora.workflows.measuring import measure
from servable_lora.workflows.reading import NamedProgress, Reader
from servable_lora.workflows.repair_plan import initial_adapter, recover
from servable_lora.workflows.reporting import report_of

_ASKING = "Asking the server"
_ON_ANY_SERVER = {
    *smoke_rules.rules,
    *LOSSES,
    file_rules.unread_folder,
    file_rules.not_lora,
    file_rules.no_adapter,
    file_rules.missing_file,
    file_rules.unreadable_file,
    file_rules.no_tensors,
    file_rules.manifest_mismatch,
}
"""The rules that are not about what an engine does with the adapter's own files."""


def compare(
    path: StrPath,
    other: StrPath,
    *,
    model: str | None = None,
    chats: ChatSource | None = None,
    base: StrPath | None = None,
    timeout: float = 600,
    trust_remote_code: bool = False,
    progress: NamedProgress | None = None,
) -> Report:
    """Compare a served or exported model with the trained one, and name the first stage that differs.

    Args:
        path: An adapter's folder, Hub id or bucket. A training run's folder stands for its last adapter.
        other: A server's URL, the folder of a merged or quantized model, or a GGUF file.
        model: The name of the model on that server. It is needed only if the server has several.
        chats: Your own conversations: a JSON or JSONL file in the OpenAI, ShareGPT or Alpaca layout, or its rows.
            They are sent to the server. Comparing their answers needs torch and PEFT, which use a GPU if there is one.
        base: As for `verify`.
        timeout: The seconds for the server's part, and again for PEFT's.
        trust_remote_code: Whether PEFT may run code that comes with the base.
        progress: Called with the name of a step, how much of it is done, and its total or 0.

    Returns:
        One row, whose `stages` and `kept` have the result.

    Raises:
        UsageError: An argument is wrong.
    """
    check_timeout(timeout)
    if not (os.fspath(path) and os.fspath(other)):
        raise UsageError("A path is empty. Pass an adapter's folder, and a server's URL or an export's path.")
    url = os.fspath(other)
    export = None
    if url.lower().startswith(("http:", "https:")):
        check_url(url)
    elif model is not None:
        raise UsageError("--model names a model on a server. Leave it out when you compare with files.")
    else:
        export = find_export(expanded(other))
    own_chats = read_chats(chats)

    reader = Reader(base, progress)
    location = locate_last(path, or_checkpoint=True)
    (facts,) = reader.read_found(path, [location])
    if facts.is_merged or (facts.adapter.config is None and (facts.folder / "config.json").is_file()):
        raise UsageError(f"{path} is a whole model. Pass the adapter first, and the model with --with.")

    comparison = _Comparison(facts, location, own_chats, timeout, trust_remote_code, progress or _no_progress)
    if export:
        row = comparison.with_export(export, reader)
    else:
        row = comparison.with_server(url, model)
    return Report((msgspec.structs.replace(row, compared_with=url),))


def _no_progress(step: str, done: int, total: int) -> None:
    pass


class _Comparison(NamedTuple):
    facts: AdapterFacts
    location: Location
    chats: tuple[OwnChat, ...]
    timeout: float
    trust_remote_code: bool
    progress: NamedProgress

    def _for_no_engine(self) -> Check:
        """A check needs an engine, whose own rules `_row` then leaves out."""
        return measure(Check(self.facts, registry.newest(registry.DEFAULT_KEY)))

    def with_export(self, export: Path, reader: Reader) -> AdapterReport:
        check = self._for_no_engine()

        def read_adapter() -> tuple[EditableAdapter, Mapping[str, LazyArray] | None]:
            adapter = recover(reader, [check], RepairOptions(merge=True))
            return adapter, initial_adapter(adapter, RepairOptions(merge=True))

        trained = TrainedSide(check, Reference(chats=self.chats, is_thorough=True))
        result = compare_with_export(trained, read_adapter, export, partial(self.progress, "Comparing the weights"))
        return _row(check, result, "files" if export.is_dir() else "gguf", "")

    def with_server(self, url: str, model: str | None) -> AdapterReport:
        session = ServerSession(url, EngineChoices(), Clock(self.timeout))
        try:
            if _is_engine(session):
                return self._with_engine(session, model)
            with session.step():
                server, version = kinds.identify(url, session.clock.seconds_left)
                names = server.models()
            if model and model not in names:
                model = model.removesuffix(":latest")
            name = _choose(model, names)
            served = server.served_model(name)
            check = self._for_no_engine()
            result = self._as_a_whole(session, check, served)
            return _row(check, result, server.key, version, OnServer(url, name))
        except NotRunError as error:
            return _row(self._for_no_engine(), _not_run(error), "", "", OnServer(url))

    def _with_engine(self, session: ServerSession, model: str | None) -> AdapterReport:
        with session.step():
            session.base_name, session.base_path = session.client.base_model()
            listed = session.client.adapters()
        adapters = {name: path for name, path in listed.items() if not name.startswith(TEMPORARY_PREFIX)}
        name = self._name_on_engine(session, adapters, model)
        check = measure(Check(self.facts, session.engine))
        base_model = session.client.served_model(session.base_name, session.base_name)

        if name not in adapters:
            result = self._as_a_whole(session, self._for_no_engine(), session.client.served_model(name, name))
            if adapters and result.outcome == "no-effect":
                check = check.noting(live_rules.base_model_asked(name, [session.model(one) for one in adapters]))
            return _row(check, result, session.engine.key, session.version, OnServer(session.url, name))

        if _may_be_asked(check):
            trained = self._reference(check, base_model)
            self.progress(_ASKING, 0, 0)
            with session.step():
                test = ServerTest(session.client, None, loaded_as=lambda: name)
                result = test.with_all_stages(check, trained, partial(self.progress, _ASKING))
        else:
            unasked = SmokeResult(
                "not-run", "No request was sent for it, since one for a broken adapter can end a server."
            )
            with session.step():
                trained_side = TrainedSide(check, Reference(chats=self.chats, is_thorough=True))
                result = compare_with_server(trained_side, base_model, None, unasked)
        if model == name != session.model(name):
            check = check.noting(live_rules.other_request_name(name, session.model(name)))

        place = OnServer(session.url, session.model(name), adapters[name])
        return _row(check, result, session.engine.key, session.version, place, _matters_on_engine)

    def _name_on_engine(self, session: ServerSession, adapters: Mapping[str, str], model: str | None) -> str:
        """Return the adapter's name on the server, or that of the whole model."""
        by_request = {session.model(name): name for name in adapters}
        if model is not None:
            return by_request.get(model) or _choose(model, [*adapters, session.base_name])

        folders = {os.path.realpath(self.facts.folder), os.path.realpath(self.location.home)}
        own_name = name_by_run(self.facts.folder.resolve())
        for name, path in adapters.items():
            if os.path.realpath(path) in folders:
                return name
        if own_name in adapters:
            return own_name
        return _choose(None, list(adapters) or [session.base_name])

    def _as_a_whole(self, session: ServerSession, check: Check, served: ServedModel) -> SmokeResult:
        trained = TrainedSide(check, self._reference(check, served))
        report = partial(self.progress, _ASKING)
        report(0, 0)
        with session.step():
            return compare_with_server(trained, served, lambda: contextlib.nullcontext(served), report=report)

    def _reference(self, check: Check, served: ServedModel) -> Reference:
        recorded = reference.recorded(check)
        probe_ids: Sequence[int] = ()
        if recorded.probe is None:
            codec = TrainedSide(check, recorded).codec
            if codec:
                probe_ids = codec.encode(PROBE_TEXT, add_special_tokens=True)
            else:
                with contextlib.suppress(HttpError):
                    probe_ids = served.tokens(PROBE_TEXT, add_special_tokens=True) or ()

        if probe_ids or self.chats:
            self.progress("Running the trained model in PEFT", 0, 0)
        ids = probe_ids[:PROBE_TOKENS]
        return reference.thorough(check, recorded, self.chats, self.timeout, self.trust_remote_code, ids)


def _is_engine(session: ServerSession) -> bool:
    session.clock.begin_step()
    try:
        session.identify()
    except OtherServerError:
        return False
    except KeyRefusedError as error:
        if os.environ.get(kinds.KEY_VARIABLE):
            return False
        raise KeyRefusedError(error.detail, f"{error.remedy} Another server's goes in {kinds.KEY_VARIABLE}.") from None
    except HttpError:
        return False
    return True


def _choose(model: str | None, names: Sequence[str]) -> str:
    if not names:
        raise NotRunError("The server lists no model.", "Load the model first.")
    if model is None and len(names) == 1:
        return names[0]
    if model is None:
        raise UsageError(f"The server has several models ({some(names, 10)}). Name one with --model.")
    if model not in names:
        raise UsageError(f"The server has no model {model!r}. {choices_hint(model, names[:10])}")
    return model


def _matters_on_engine(result: RuleResult) -> bool:
    """The stages measure the server's settings. The rules about them go by flags, which it may not show."""
    return result.rule.kind == "error" and not result.rule.server_setting


def _may_be_asked(check: Check) -> bool:
    is_broken = any(map(_matters_on_engine, check.judgement.results))
    return check.base is not None and not is_broken and not check.engine.may_end_server(check.layers)


def _not_run(error: NotRunError) -> SmokeResult:
    return SmokeResult("not-run", error.detail, error.remedy, stages=all_stages([], error.detail))


def _row(
    check: Check,
    result: SmokeResult,
    kind: str,
    version: str,
    place: OnServer | None = None,
    also_matters: Callable[[RuleResult], bool] = lambda result: False,
) -> AdapterReport:
    """Return the report's row. `kind` and `version` say what was compared with."""
    result = msgspec.structs.replace(result, level="compare")
    adapter_stage = next(stage for stage in result.stages if stage.name == "adapter")
    if result.outcome == "passed" and adapter_stage.result != "same":  # that it has some effect is not enough here
        result = msgspec.structs.replace(
            result, outcome="not-run", detail=adapter_stage.detail, remedy=adapter_stage.remedy
        )
    check = check.with_smoke(result)

    findings = []
    for found in check.judgement.results:
        if found.rule in _ON_ANY_SERVER or found.rule in live_rules.rules or also_matters(found):
            findings.append(found.finding())
    checks = Checks(
        compared=tuple(stage.name for stage in result.stages if stage.result != "not-compared"),
        not_compared=tuple(stage.name for stage in result.stages if stage.result == "not-compared"),
    )
    return msgspec.structs.replace(
        report_of(check),
        verdict=verdict_of(findings),
        findings=tuple(findings),
        engine=kind,
        target=version,
        checks=checks,
        server=place,
        serve=None,
        request=None,
    )
