import graphlib

import pytest

from servable_lora.engines.choice import all_engines, rules_by_name


@pytest.mark.parametrize("engine", all_engines(), ids=str)
def test_a_silenced_finding_always_leaves_one_that_prevents_a_pass(engine):
    rules = [rule for group in engine.rule_groups for rule in group]
    named = {rule.name: rule for rule in rules}
    assert len(named) == len(rules)
    order = list(graphlib.TopologicalSorter({name: rule.unless for name, rule in named.items()}).static_order())
    assert set(order) <= set(rules_by_name())
    causes = {cause for rule in rules for cause in rule.unless if cause in named}
    assert {named[cause].kind for cause in causes} <= {"error", "unchecked"}
