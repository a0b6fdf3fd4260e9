"""What stands behind a verdict, and the gate that `--require` puts on that."""

from collections.abc import Sequence

from servable_lora.artifacts.report import Checks
from servable_lora.artifacts.run_comparisons import ForwardComparison, RowComparison
from servable_lora.errors import UsageError
from servable_lora.rules import Check, live_rules
from servable_lora.text import choices_hint

SERVED_OUTPUT = "served output"
NAMES = (
    "file hashes",
    "tensors",
    "base layers",
    "base weights",
    "base config",
    "prompt",
    "training rows",
    "forward pass",
    "server flags",
    SERVED_OUTPUT,
)


def required_names(given: Sequence[str] | str | None) -> tuple[str, ...]:
    """Return the names as `checks` has them. They may be typed with hyphens, and several with commas between them."""
    texts = [given] if isinstance(given, str) else given or ()
    names = []
    for text in texts:
        for word in str(text).split(","):
            name = word.strip().replace("-", " ").replace("_", " ")
            if name not in NAMES:
                choices = [each.replace(" ", "-") for each in NAMES]
                raise UsageError(f"{word!r} cannot be required. {choices_hint(word, choices)}")
            names.append(name)
    return tuple(dict.fromkeys(names))


def requiring(check: Check, names: Sequence[str]) -> Check:
    """Note which of these were not compared. An adapter with an error has failed the gate already."""
    if not names or check.judgement.errors:
        return check
    compared = what_was_compared(check).compared
    missing = [name for name in names if name not in compared]
    if missing:
        return check.noting(live_rules.missing_evidence(missing))
    return check


def what_was_compared(check: Check) -> Checks:
    facts = check.facts
    is_read = bool(check.adapter.config and check.adapter.tensors)
    compared = {"file hashes": facts.recorded_files is not None or bool(facts.training or facts.repairs)}
    if not facts.is_merged:
        compared["tensors"] = is_read
        compared["base layers"] = is_read and check.layers.layout is not None
        compared["base weights"] = facts.base_weights is not None
        compared["base config"] = bool(facts.base and facts.recorded_base and facts.recorded_base.settings)
        compared["prompt"] = _prompt_was_compared(check)
    if check.task.kind == "generate":
        training = facts.training
        compared["training rows"] = training is not None and _has_result(training.rows)
        compared["forward pass"] = training is not None and _has_result(training.forward_pass)
    if check.engine.args is not None:
        compared["server flags"] = is_read or facts.is_merged
    compared[SERVED_OUTPUT] = check.evidence_level == "parity"
    return Checks(
        compared=tuple(name for name, done in compared.items() if done),
        not_compared=tuple(name for name, done in compared.items() if not done),
    )


def _has_result(comparison: RowComparison | ForwardComparison | None) -> bool:
    return comparison is not None and comparison.result in ("same", "differs")


def _prompt_was_compared(check: Check) -> bool:
    record = check.facts.prompt
    if record and record.unmatched and not record.in_data:  # an earlier release read no data
        return False
    if check.evidence.smoke and check.evidence.smoke.same_prompts:
        return True
    base = check.base
    if base is None or check.evidence.prompts.unchecked:
        return False
    if record and record.base_template_agrees is not None:
        return True
    saved = check.adapter.tokenizer
    if saved is None or saved.error:
        return False
    return base.chat_templates is not None and not base.tokenizer_error
