"""Putting an engine's own rules together with those that hold for every engine."""

from typing import NamedTuple

from servable_lora.engines import registry
from servable_lora.rules import (
    Rule,
    RuleGroup,
    base_rules,
    file_rules,
    live_rules,
    module_rules,
    prompt_rules,
    release_rules,
    run_rules,
    smoke_rules,
    start_rules,
    tensor_rules,
    variant_rules,
)

SHARED = (
    file_rules.rules,
    variant_rules.rules,
    tensor_rules.rules,
    base_rules.rules,
    module_rules.rules,
    start_rules.rules,
    release_rules.rules,
    prompt_rules.rules,
    run_rules.rules,
    smoke_rules.rules,
    live_rules.rules,
)


def with_shared_rules(*own: RuleGroup) -> tuple[RuleGroup, ...]:
    return tuple(sorted([*SHARED, *own], key=lambda group: group.topic))


class Entry(NamedTuple):
    """A rule in the reference."""

    section: str
    rule: Rule
    parts: dict[str, Rule]
    """What the engines add to it, by their names."""

    @property
    def explanation(self) -> str:
        paragraphs = [self.rule.explanation]
        for engine, part in self.parts.items():
            if part.label != self.rule.label:
                paragraphs.append(f"{part.explanation} (On {engine}: {part.label}.)")
            elif part.explanation:
                paragraphs.append(part.explanation)
        return "\n\n".join(paragraphs)


def reference() -> dict[str, Entry]:
    """Return the rules of all engines by their names, the shared ones first."""
    entries = {rule.name: Entry(group.title, rule, {}) for group in SHARED for rule in group}
    for engine in registry.registered():
        for group in engine.load().model.rule_groups:
            for rule in group:
                if rule.is_part:
                    entries[rule.name].parts[engine.name] = rule
                else:
                    entries.setdefault(rule.name, Entry(group.title, rule, {}))
    return entries
