import graphlib

import pytest

from servable_lora.engines import registry, rule_book


def rules_of(key):
    return [rule for group in registry.find(key).model.rule_groups for rule in group]


@pytest.mark.parametrize("key", [engine.key for engine in registry.registered()])
def test_a_silenced_finding_always_leaves_one_that_prevents_a_pass(key):
    rules = rules_of(key)
    order = graphlib.TopologicalSorter()
    for rule in rules:
        order.add(rule.name, *rule.unless)
    assert set(order.static_order()) <= set(rule_book.reference())
    causes = {cause for rule in rules for cause in rule.unless}
    assert {rule.kind for rule in rules if rule.name in causes} <= {"error", "unchecked"}


def test_each_name_is_declared_once():
    declared = {rule for engine in registry.registered() for rule in rules_of(engine.key) if not rule.is_part}
    assert sorted(rule.name for rule in declared) == sorted(rule_book.reference())
