"""What `deploy`, `rollback` and `audit` share: the static check for a running server, and a row of their report."""

import os
from pathlib import Path

import msgspec

from servable_lora.artifacts.adapter import Adapter
from servable_lora.artifacts.base_lookup import has_same_name, local_folder
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.findings import verdict_of
from servable_lora.artifacts.folder_names import short_hash
from servable_lora.artifacts.manifest import Manifest
from servable_lora.artifacts.report import AdapterReport, OnServer
from servable_lora.errors import NotRunError
from servable_lora.rules import Check, live_rules
from servable_lora.rules.rule import Observation
from servable_lora.smoke.server_session import ServerSession
from servable_lora.workflows.measuring import measure
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.reporting import report_of


def check_for_server(session: ServerSession, facts: AdapterFacts, manifest: Manifest | None) -> Check:
    """Return the static check for this server's version, and for its base model if that is on this machine."""
    own = measure(Check(facts, session.engine))
    config = facts.adapter.config
    if config is None or not own.tensors or facts.is_merged:
        return own
    if local_folder(session.base_path, None) is None:
        return own
    if own.base and os.path.realpath(own.base.id) == os.path.realpath(session.base_path):
        return own

    on_its_base = Reader(session.base_path).with_base(facts, config, manifest)
    if on_its_base.base is None or on_its_base.base_error:
        return own

    theirs = measure(Check(on_its_base, session.engine))
    own_base_name = own.base.id if own.base else None
    if is_own_base(on_its_base, own_base_name) or theirs.judgement.errors:
        return theirs
    return own


def is_own_base(facts: AdapterFacts, named: str | None = None) -> bool:
    """Whether the weights or the name show that `facts.base` is the model that was trained on."""
    if facts.base is None:
        return False
    if facts.base_weights:
        return True
    names = [named, facts.adapter.lora.base_model_name_or_path]
    if facts.recorded_base:
        names.append(facts.recorded_base.id)
    return any(has_same_name(name, facts.base.id) for name in names if name)


def failure(error: NotRunError) -> Observation:
    return live_rules.server_failed(error.detail, error.remedy)


def row(check: Check, server: OnServer) -> AdapterReport:
    was_left_alone = check.evidence.smoke is None and not check.judgement.errors
    if was_left_alone and check.engine.may_end_server(check.layers):
        check = check.noting(live_rules.not_asked(check.engine.name))
    if check.adapter.files:
        server = msgspec.structs.replace(server, hash=short_hash(check.adapter.files))
    return msgspec.structs.replace(report_of(check), server=server)


def row_without_files(session: ServerSession, place: OnServer, observation: Observation) -> AdapterReport:
    """Return the row for a server or an adapter of which there are no files to check."""
    engine = session.engine
    check = Check(AdapterFacts(Path(), Adapter()), engine).noting(observation)
    findings = tuple(result.finding() for result in check.judgement.results if result.rule in live_rules.rules)
    version = "unknown"
    if engine.source == "smoke":
        version = str(engine.version)
    path = place.path or place.url
    return AdapterReport(path, verdict_of(findings), version, "static", findings, None, engine=engine.key, server=place)
