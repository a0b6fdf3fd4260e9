"""Judging an adapter: its facts, one engine and the evidence give a verdict."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from packaging.version import InvalidVersion, Version

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import Adapter
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.evidence import EvidenceLevel, SmokeResult
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.findings import Conversion, Finding, Verdict, verdict_of
from servable_lora.artifacts.lora_config import LoraConfig
from servable_lora.artifacts.prompt_record import PromptComparison, PromptFlag, PromptNeed, prompt_needs
from servable_lora.artifacts.task import Task, task_of
from servable_lora.errors import RefusalError
from servable_lora.formats.scanning import Tensor
from servable_lora.rules.engine_model import EngineModel
from servable_lora.rules.placement import LayerMap
from servable_lora.rules.rule import Observation, Problem, Rule

EngineT = TypeVar("EngineT", bound=EngineModel, covariant=True)

_MOST_SERIOUS_FIRST = ("error", "unchecked", "warning", "note")


@dataclasses.dataclass(frozen=True, eq=False)
class Evidence:
    """What was measured or tried for one adapter on one engine."""

    prompts: PromptComparison = dataclasses.field(default_factory=PromptComparison)
    equals_base: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    """Whether each whole weight in the file equals the base model's. Empty without the base model's weights."""
    untrained_stop_token: str | None = None
    """The stop token, if the base model has never learned it."""
    smoke: SmokeResult | None = None
    observations: tuple[Observation, ...] = ()
    refusal: RefusalError | None = None
    """Why a repair was not made."""


class RuleResult(NamedTuple):
    rule: Rule
    problem: Problem

    @property
    def decides(self) -> bool:
        """Whether it keeps the verdict from being servable."""
        return self.rule.kind in ("error", "unchecked")

    def finding(self, *, convert: bool = True, merge: bool = True) -> Finding:
        """Put it into words. The arguments say which forms of `fix` the remedy may mention."""
        message = self.problem.message
        if self.problem.effect:
            message += f" {self.problem.effect}"
        kind = self.rule.kind
        return Finding(
            rule=self.rule.name,
            severity="warning" if kind == "unchecked" else kind,
            message=message,
            tensors=tuple(self.problem.tensors),
            remedy=self.problem.remedy.in_words(convert=convert, merge=merge),
            unchecked=kind == "unchecked",
        )


class Judgement(NamedTuple):
    results: tuple[RuleResult, ...]
    """Every problem, the most serious first."""

    @property
    def verdict(self) -> Verdict:
        return verdict_of(result.finding() for result in self.results)

    @property
    def errors(self) -> list[RuleResult]:
        return [result for result in self.results if result.rule.kind == "error"]

    @property
    def conversions(self) -> set[Conversion]:
        """The conversions that the errors ask for."""
        asked = (error.problem.remedy.fix.conversion for error in self.errors)
        return {conversion for conversion in asked if conversion}


@dataclasses.dataclass(frozen=True, eq=False)
class CheckOn(Generic[EngineT]):
    """The three arguments of `judge`, and what follows from them. This is what a rule is given. It does no I/O."""

    facts: AdapterFacts
    engine: EngineT
    evidence: Evidence = dataclasses.field(default_factory=Evidence)
    keeps_saved_names: bool = False
    """Whether `adapter` has the tensor names of the file, as a repair needs, and not those that the engine reads."""

    @cached_property
    def judgement(self) -> Judgement:
        return judge(self.facts, self.engine, self.evidence)

    @property
    def folder(self) -> Path:
        return self.facts.folder

    @property
    def base(self) -> BaseModel | None:
        return self.facts.base

    @cached_property
    def adapter(self) -> Adapter:
        if self.keeps_saved_names:
            return self.facts.adapter
        return _as_read(self.facts.adapter, self.engine)

    @property
    def config(self) -> LoraConfig:
        return self.adapter.lora

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.adapter.tensors or {}

    @cached_property
    def layers(self) -> LayerMap:
        return _layer_map(self.adapter, self.facts, self.engine)

    @cached_property
    def task(self) -> Task:
        facts = self.facts
        task = task_of(self.adapter, facts.base, facts.pooling, facts.value_head)
        layout = self.layers.layout
        if task.kind == "generate" and layout and layout.pooling and not facts.is_merged:
            return Task("other", "its base model does not generate text, and its task_type names no other task")
        has_raw_scores = facts.training and facts.training.problem_type in ("regression", "multi_label_classification")
        if task.kind == "classify" and has_raw_scores:
            return task._replace(raw_scores=True)
        return task

    @property
    def prompt_needs(self) -> tuple[PromptNeed, ...]:
        """The files beside the adapter that a server must be given in order to make training's prompts."""
        prompts = self.evidence.prompts
        needs = prompt_needs(self.facts.prompt, self.adapter.tokenizer, self.base, prompts.other_vocabulary)
        if prompts.scoring_template and self.engine.prompt_options is None:  # which the command has instead
            needs = tuple(need for need in needs if need.flag != "--chat-template")
        return tuple(need for need in needs if self.task.depends_on(need.flag))

    def server_needs(self, flag: PromptFlag) -> bool:
        """Whether a server that already exists must be right in this respect, for the request that is printed."""
        if flag == "--chat-template" and self.facts.has_whole_prompts:
            return False
        return self.task.depends_on(flag)

    @property
    def needs_messages(self) -> bool:
        """Whether an embedding model gives the trained vector only for a text that is sent as a chat."""
        as_chat = self.task.pooling is not None and self.task.pooling.as_chat
        tokenizer_does_it = self.facts.prompt is not None and bool(self.facts.prompt.text_ids)
        return as_chat and not tokenizer_does_it

    @property
    def smoke_ran_on_this_release(self) -> bool:
        if self.evidence.smoke is None:
            return False
        if self.evidence.smoke.level == "compare":  # its result is never recorded, so it is for what was asked
            return True
        try:
            version = Version(self.evidence.smoke.version_of(self.engine.key) or "")
        except InvalidVersion:
            return False
        return self.engine.releases.same_release(version, self.engine.version)

    @property
    def evidence_level(self) -> EvidenceLevel:
        if self.evidence.smoke and self.smoke_ran_on_this_release:
            return self.evidence.smoke.evidence
        return "static"

    @property
    def parity_covers_adapter(self) -> bool:
        """Parity is measured on text, so it says nothing about LoRA on a vision or audio encoder."""
        smoke = self.evidence.smoke
        if smoke is None or smoke.outcome != "passed" or self.evidence_level != "parity":
            return False
        changing = (pair for pair in self.adapter.pairs if pair.keys not in self.adapter.zero_pairs)
        return not any(keys.is_tower(pair.module) for pair in changing)

    def with_facts(self, facts: AdapterFacts) -> "CheckOn[EngineT]":
        return dataclasses.replace(self, facts=facts)

    def with_evidence(self, evidence: Evidence) -> "CheckOn[EngineT]":
        return dataclasses.replace(self, evidence=evidence)

    def with_engine(self, engine: EngineModel) -> "Check":
        return Check(self.facts, engine, self.evidence, self.keeps_saved_names)

    def in_folder(self, folder: Path) -> "CheckOn[EngineT]":
        """Return the check for a copy of the same files."""
        return self.with_facts(dataclasses.replace(self.facts, folder=folder))

    def with_smoke(self, smoke: SmokeResult | None) -> "CheckOn[EngineT]":
        return self.with_evidence(dataclasses.replace(self.evidence, smoke=smoke))

    def with_prompts(self, prompts: PromptComparison) -> "CheckOn[EngineT]":
        return self.with_evidence(dataclasses.replace(self.evidence, prompts=prompts))

    def with_refusal(self, refusal: RefusalError | None) -> "CheckOn[EngineT]":
        return self.with_evidence(dataclasses.replace(self.evidence, refusal=refusal))

    def noting(self, observation: Observation) -> "CheckOn[EngineT]":
        observations = (*self.evidence.observations, observation)
        return self.with_evidence(dataclasses.replace(self.evidence, observations=observations))


Check = CheckOn[EngineModel]
"""An adapter on any engine. One that several engines are to serve is a list of these, which share their facts."""


def judge(facts: AdapterFacts, engine: EngineModel, evidence: Evidence) -> Judgement:
    """Run the engine's rules. It reads no adapter or model, and changes nothing."""
    check = Check(facts, engine, evidence)
    results = []
    for rule in _rules_for(check):
        for problem in rule.function(check):
            effect = engine.effects.get(rule.name, problem.effect)
            results.append(RuleResult(rule, problem._replace(effect=effect)))

    reported = {result.rule.name for result in results}
    causes = [result for result in results if reported.isdisjoint(result.rule.unless)]
    causes.sort(key=lambda result: _MOST_SERIOUS_FIRST.index(result.rule.kind))
    return Judgement(tuple(causes))


def errors_on_any(checks: Iterable[Check]) -> list[RuleResult]:
    return [error for check in checks for error in check.judgement.errors]


def _rules_for(check: Check) -> list[Rule]:
    rules = [rule for group in check.engine.rule_groups for rule in group]
    if check.adapter.config is None:
        rules = [rule for rule in rules if not rule.needs_config]
    if check.parity_covers_adapter:
        rules = [rule for rule in rules if not rule.settled_by_parity]
    return rules


# These two take time for each tensor, and the steps of a save or a repair ask again with other evidence.
@functools.lru_cache(maxsize=4)
def _as_read(adapter: Adapter, engine: EngineModel) -> Adapter:
    return engine.as_read(adapter)


@functools.lru_cache(maxsize=4)
def _layer_map(adapter: Adapter, facts: AdapterFacts, engine: EngineModel) -> LayerMap:
    if facts.base is None:
        return LayerMap(adapter, None, None)
    pooling = task_of(adapter, facts.base, facts.pooling, facts.value_head).kind != "generate"
    return LayerMap(adapter, facts.base, engine.layout(facts.base, pooling=pooling))
