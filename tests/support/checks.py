"""The package's own view of an adapter, for the tests of what lies below `verify`."""

from servable_lora.engines.choice import EngineChoices
from servable_lora.workflows.measuring import checks_for
from servable_lora.workflows.reading import Reader


def check_of(path, **engines):
    (facts,) = Reader().read(path)
    (check,) = checks_for(facts, EngineChoices.of(**engines))
    return check
