"""What `fix` has to say."""

from collections.abc import Iterator

from servable_lora.rules.case import Case
from servable_lora.rules.core import Family, Problem

rules = Family()


@rules.rule("error")
def repair_refused(case: Case) -> Iterator[Problem]:
    """A repair would have been a guess, so it was not made."""
    if case.refusal:
        yield Problem(*case.refusal)


@rules.rule("unchecked")
def unknown_model(case: Case) -> Iterator[Problem]:
    """After `fix --merge`: there is no record that this version of vLLM runs the model's architecture."""
    if case.base and case.architecture is None and case.is_merged:
        yield Problem(f"There is no record that {case.target} runs {case.base.architecture}.", "Try it.")
