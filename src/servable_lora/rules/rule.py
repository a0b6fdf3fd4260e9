"""What a rule is."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, ParamSpec

from servable_lora.artifacts.findings import Remedy

Kind = Literal["error", "unchecked", "warning", "note"]


class Problem(NamedTuple):
    message: str
    """What is wrong, and what the server will do."""
    remedy: Remedy
    tensors: Sequence[str] = ()
    effect: str = ""
    """What vLLM does about it, where that is apart from the message so that another engine can say otherwise."""


Problems = Iterator[Problem]
RuleFunction = Callable[[Any], Problems]
P = ParamSpec("P")


class Observation(NamedTuple):
    """A problem that showed on a running server."""

    rule: str
    problem: Problem


@dataclass(frozen=True)
class Rule:
    """A function of a `CheckInput`. Its name is the rule's name, and its docstring goes into the docs."""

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
    effect: str = ""
    """In place of that of its problems."""

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", "-")

    @property
    def explanation(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def label(self) -> str:
        return f"{self.kind}, stops preflight" if self.stops_preflight else self.kind

    def fires(self, check: Any) -> bool:
        return any(self.function(check))


class RuleGroup(list[Rule]):
    """The rules of one module. `defaults` are `Rule` fields that they share."""

    def __init__(self, title: str, **defaults: Any) -> None:
        self.title, self._defaults = title, defaults

    def rule(self, kind: Kind, *, unless: Sequence[str] = (), **fields: Any) -> Callable[[RuleFunction], Rule]:
        def add(function: RuleFunction) -> Rule:
            self.append(Rule(function, kind, tuple(unless), **self._defaults | fields))
            return self[-1]

        return add

    def adapted(self, effects: Mapping[str, str], without: Sequence[Rule] = ()) -> "RuleGroup":
        """For an engine that reacts in other ways, which `effects` has by a rule's name."""
        group = RuleGroup(self.title)
        group += (replace(r, effect=effects[r.name]) if r.name in effects else r for r in self if r not in without)
        return group

    def observed(self, kind: Kind) -> Callable[[Callable[P, Problem]], Callable[P, Observation]]:
        """For a function that words what its caller has seen. The rule reports it from `CheckInput.observations`."""

        def add(describe: Callable[P, Problem]) -> Callable[P, Observation]:
            @self.rule(kind)
            @functools.wraps(describe)
            def rule(check: Any) -> Problems:
                return (each.problem for each in check.observations if each.rule == describe.__name__)

            return lambda *args, **kwargs: Observation(describe.__name__, describe(*args, **kwargs))

        return add
