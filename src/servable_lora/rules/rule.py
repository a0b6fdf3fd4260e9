"""What a rule is."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, ParamSpec

from servable_lora.artifacts.findings import Remedy

Kind = Literal["error", "unchecked", "warning", "note"]


class Problem(NamedTuple):
    message: str
    """What is wrong, and what the server will do."""
    remedy: Remedy
    tensors: Sequence[str] = ()
    effect: str = ""
    """What the server does about it, unless the engine's `effects` has a sentence for this rule."""


Problems = Iterator[Problem]
RuleFunction = Callable[[Any], Problems]
P = ParamSpec("P")


class Observation(NamedTuple):
    """A problem that showed on a running server."""

    rule: str
    problem: Problem


class Topic(enum.IntEnum):
    """What a group of rules is about. Findings of the same severity are listed in this order."""

    FILES = enum.auto()
    FEATURES = enum.auto()
    TENSORS = enum.auto()
    ARCHITECTURE = enum.auto()
    BASE_MODEL = enum.auto()
    MODULES = enum.auto()
    SERVER = enum.auto()
    VERSIONS = enum.auto()
    PROMPTS = enum.auto()
    MEASUREMENTS = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A function of a `Check` that yields problems."""

    name: str
    explanation: str
    """Its entry in the reference, from the function's docstring."""
    function: RuleFunction
    kind: Kind
    unless: tuple[str, ...] = ()
    """The rules that name the cause of what this one finds. If one of them reports, this one does not."""
    needs_config: bool = True
    stops_preflight: bool = False
    """No flag and no exact repair helps, so the callback stops the run before its first step."""
    settled_by_parity: bool = False
    """A smoke test that shows parity answers the question that this rule leaves open."""
    server_setting: bool = False
    """The adapter is correct, and only the flags of the given server are not."""
    is_part: bool = False
    """Whether this is what one engine adds to a shared rule of the same name."""

    @property
    def label(self) -> str:
        if self.stops_preflight:
            return f"{self.kind}, stops preflight"
        return self.kind

    def fires(self, check: Any) -> bool:
        return any(self.function(check))


class RuleGroup(list[Rule]):
    """The rules of one module. `defaults` are `Rule` fields that they share."""

    def __init__(self, title: str, topic: Topic, **defaults: bool) -> None:
        self.title = title
        self.topic = topic
        self._defaults = defaults

    def rule(self, kind: Kind, *, unless: Sequence[str] = (), **fields: bool) -> Callable[[RuleFunction], Rule]:
        """Make a function a rule, which has the function's name."""

        def add(function: RuleFunction) -> Rule:
            return self._add(function, function, kind, unless, fields)

        return add

    def per_engine(
        self, kind: Kind, *, unless: Sequence[str] = (), **fields: bool
    ) -> Callable[[Callable[[], None]], Rule]:
        """Declare a rule that holds for every engine, but whose problems only the engines' parts can find."""

        def add(declaration: Callable[[], None]) -> Rule:
            return self._add(declaration, lambda check: iter(()), kind, unless, fields)

        return add

    def part_of(
        self, shared: Rule, *, kind: Kind | None = None, unless: Sequence[str] = (), **fields: bool
    ) -> Callable[[RuleFunction], Rule]:
        """Add one engine's problems to a shared rule. The function's docstring says what is particular to it."""

        def add(function: RuleFunction) -> Rule:
            part = dataclasses.replace(
                shared,
                explanation=inspect.getdoc(function) or "",
                function=function,
                kind=kind or shared.kind,
                unless=(*shared.unless, *unless),
                is_part=True,
                **fields,  # type: ignore[arg-type]
            )
            self.append(part)
            return part

        return add

    def observed(self, kind: Kind) -> Callable[[Callable[P, Problem]], Callable[P, Observation]]:
        """For a function that words what its caller has seen. The rule reports it from `Evidence.observations`."""

        def add(describe: Callable[P, Problem]) -> Callable[P, Observation]:
            def find(check: Any) -> Problems:
                for observation in check.evidence.observations:
                    if observation.rule == rule.name:
                        yield observation.problem

            def observe(*args: P.args, **kwargs: P.kwargs) -> Observation:
                return Observation(rule.name, describe(*args, **kwargs))

            rule = self._add(describe, find, kind, (), {})
            return observe

        return add

    def _add(
        self,
        described_by: Callable[..., object],
        function: RuleFunction,
        kind: Kind,
        unless: Sequence[str],
        fields: dict[str, bool],
    ) -> Rule:
        name = described_by.__name__.replace("_", "-")
        explanation = inspect.getdoc(described_by) or ""
        rule = Rule(name, explanation, function, kind, tuple(unless), **(self._defaults | fields))
        self.append(rule)
        return rule
