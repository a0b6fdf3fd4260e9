import graphlib

from servable_lora.engines.choice import RULES


def test_a_silenced_finding_always_leaves_one_that_prevents_a_pass():
    order = list(graphlib.TopologicalSorter({name: rule.unless for name, rule in RULES.items()}).static_order())
    assert set(order) == set(RULES)
    assert {RULES[cause].kind for rule in RULES.values() for cause in rule.unless} <= {"error", "unchecked"}
