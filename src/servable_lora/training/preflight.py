"""Checking the set-up before the first step, with the rules that will check its checkpoints."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from servable_lora.artifacts import keys
from servable_lora.artifacts.findings import Conversion, Finding
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.engines.protocol import Check
from servable_lora.errors import RefusalError
from servable_lora.repair import names, stack
from servable_lora.rules.judging import RuleResult, judge
from servable_lora.rules.tensor_rules import rank_mismatch
from servable_lora.storage import atomic
from servable_lora.training.log import format_findings
from servable_lora.training.run_info import Framework
from servable_lora.training.run_record import RunRecord
from servable_lora.workflows.base_values import with_base_values

_ALWAYS_SUCCEED = (
    *(Conversion.PLAIN_LORA, Conversion.FOLD_SCALES, Conversion.VALUE_HEAD),
    *(Conversion.EXPERT_LAYOUT, Conversion.FILL_EXPERTS, Conversion.FILL_PROJECTIONS, Conversion.LIST_TARGETS),
)


class PreflightResult(NamedTuple):
    message: str
    fatal: bool
    findings: tuple[Finding, ...] = ()


def without_lora(framework: Framework) -> PreflightResult:
    return PreflightResult(f"The model has no LoRA adapter, so this run will not save one. {framework.add_lora}", True)


def check_setup(record: RunRecord, framework: Framework, *, merges: bool) -> PreflightResult | None:
    """What stands between this set-up and a servable adapter, or with `merges` a merged model, if anything does."""
    with tempfile.TemporaryDirectory() as folder:
        for file, content in record.prompt_files.items():
            atomic.write(Path(folder, file), content)
        planned = (record.planned(name) for name in record.inits if name not in record.frozen_adapters)
        checks = [_after_stacking(with_base_values(each.updated(folder=Path(folder))), record) for each in planned]
    if not all(check.tensors for check in checks):
        return without_lora(framework)
    merges = merges and record.base is not None and not record.base.quantization
    checks = [each for check in checks for each in check.on_each()]
    results = (result for check in checks for result in _after_conversion(check))
    findings = list(dict.fromkeys(each.finding() for each in results if not (merges and each.problem.remedy.fix.merge)))
    if not findings:
        return None
    engines = " and ".join(dict.fromkeys(str(check.target) for check in checks))
    if hopeless := next((check for check in checks if _never_servable(check, merges)), None):
        headline = f"{hopeless.target.name} cannot serve the adapter that this set-up trains."
        findings = [finding for finding in findings if finding.severity == "error"]
    elif any(finding.severity == "error" for finding in findings):
        headline = f"As they will be saved, this run's checkpoints will not be servable on {engines}."
    else:
        headline = f"About serving this run's checkpoints on {engines}:"
    settings = "".join(
        f"\n  In your config, {field} is set by {name}."
        for field, name in framework.setting_names.items()
        if any(getattr(check.config, field) for check in checks)
    )
    return PreflightResult(headline + format_findings(findings) + settings, hopeless is not None, tuple(findings))


def _after_stacking(check: Check, record: RunRecord) -> Check:
    if not record.earlier:
        return check
    try:
        check = stack.confirm(check, record.earlier)
    except RefusalError as error:
        return check.updated(refusal=error.with_traceback(None))
    rank = check.config.max_rank + sum(each.check.config.max_rank for each in record.earlier)
    return check.updated(
        adapter=dataclasses.replace(check.adapter, config=msgspec.structs.replace(check.config, r=rank))
    )


def _after_conversion(check: Check) -> Sequence[RuleResult]:
    """The problems that will be left after the callback's conversions."""
    if check.config.variants:
        return [result for result in judge(check) if result.problem.remedy.fix.conversion != Conversion.TOKEN_LORA]
    moved, tensors, config = names.moves(check), dict(check.tensors), check.config
    for pair in (pair for pair in check.adapter.pairs if pair.module in moved):
        tensors |= zip(keys.lora_keys(moved[pair.module], pair.embedding), map(tensors.pop, pair.keys), strict=True)
    if changes_base(check.init):
        ranks = {key: 2 * rank for key, rank in (config.rank_pattern or {}).items()}
        config = msgspec.structs.replace(config, r=2 * config.r, rank_pattern=ranks)
    return [
        result
        for result in judge(check.updated(adapter=dataclasses.replace(check.adapter, config=config, tensors=tensors)))
        if result.problem.remedy.fix.conversion not in _ALWAYS_SUCCEED
        and result.rule is not rank_mismatch  # only the config has been given the final rank
    ]


def _never_servable(check: Check, merges: bool) -> bool:
    """The engine on a training host may not be the one that serves, so only a version that was given is relied on."""
    engines = [check.target] if check.target.source == "given" else check.target.recorded_versions()
    return all(
        any(
            r.rule.stops_preflight and not (merges and r.problem.remedy.fix.merge)
            for r in judge(check.updated(target=e))
        )
        for e in engines
    )
