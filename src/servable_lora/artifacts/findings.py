"""What a check reports, and what to do about it."""

from collections.abc import Iterable
from enum import Enum
from typing import Literal, NamedTuple

import msgspec

Severity = Literal["error", "warning", "note"]
Verdict = Literal["servable", "unservable", "inconclusive"]


class Finding(msgspec.Struct, frozen=True):
    rule: str
    severity: Severity
    message: str
    tensors: tuple[str, ...]
    remedy: str
    unchecked: bool = False
    """Something could not be checked, so the verdict is at best inconclusive."""
    fix: tuple[str, ...] | None = None
    """The command that repairs this error together with the adapter's other errors, if there is one."""


class Conversion(Enum):
    """What `servable-lora fix` can do without merging. Each value completes a sentence that starts with its name."""

    REBUILD = "rebuilds the weights from the DeepSpeed or FSDP shards of a checkpoint"
    REWRITE_FILES = "writes the files in the standard format"
    RENAME = "renames the tensors"
    PLAIN_LORA = "converts the adapter to plain LoRA"
    FROM_MLX = "converts it to PEFT's format"
    TOKEN_LORA = "converts the trained tokens to LoRA on the embedding"
    VALUE_HEAD = "adds the value head to the adapter, as a classification head"
    FOLD_SCALES = "gives all modules one rank and one alpha, and rescales lora_B to match"
    EXPERT_LAYOUT = "rewrites the LoRA weights of the experts in a supported layout"
    FILL_EXPERTS = "adds zeros for the missing weights"
    FILL_PROJECTIONS = "adds zeros for the missing projections"
    LIST_TARGETS = "lists the adapter's modules in target_modules"
    DROP_COPIES = "removes the full weights if training did not change them"
    DROP_ZERO = "removes these all-zero tensors"
    PORTABLE_TOKENIZER = "writes the tokenizer in a form that transformers 4 and 5 both load"
    REBALANCE = "rescales lora_A and lora_B so that both fit in float16"


class Fix(NamedTuple):
    """The ways in which `servable-lora fix` may solve a problem."""

    conversion: Conversion | None = None
    merge: bool = False


MERGE = Fix(merge=True)


class Remedy(NamedTuple):
    text: str = ""
    """What the user can do apart from running `fix`."""
    fix: Fix = Fix()

    def in_words(self, *, convert: bool = True, merge: bool = True) -> str:
        """The arguments say which forms of `fix` to mention. One that has just failed is left out."""
        sentences = []
        if convert and self.fix.conversion:
            sentences.append(f"`servable-lora fix` {self.fix.conversion.value}.")
        if self.text:
            sentences.append(self.text)
        if merge and self.fix.merge:
            sentences.append("`servable-lora fix --merge` merges the adapter into a full model that needs no LoRA.")
        return " ".join(sentences)


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    verdict: Verdict = "servable"
    for finding in findings:
        if finding.unchecked:
            verdict = "inconclusive"
        elif finding.severity == "error":
            return "unservable"
    return verdict
