"""The results of comparing a run's real rows and its real forward pass with what a server would do.

They hold counts and names, and never a row's text or token ids.
"""

from typing import Any, Literal

import msgspec

Result = Literal["same", "differs", "failed", "not-compared"]
"""`failed` is for a comparison that should have been possible, and `not-compared` for one that is out of reach."""
Stage = Literal["base", "adapter"]


class AnswerEnds(msgspec.Struct, frozen=True):
    """How many of the sampled answers end in each way."""

    stopping: int = 0
    """In a token that is in the loss, and at which the server stops."""
    masked: int = 0
    """In such a token, but outside the loss."""
    cut: int = 0
    """Without one, in a row that has the greatest length."""
    missing: int = 0
    """Without one, in a shorter row."""

    @property
    def total(self) -> int:
        return self.stopping + self.masked + self.cut + self.missing


class RowComparison(msgspec.Struct, frozen=True):
    """Whether the printed server gives the token ids of the sampled rows, up to their first trained token."""

    result: Result
    detail: str = ""
    """The first difference, or why there is no result."""
    rows: int = 0
    differing: int = 0
    is_plain_text: bool = False
    has_whole_prompts: bool = False
    """Whether each prompt is one text from the data, which the completions route turns into the same token ids."""
    shares_system_prompt: bool = False
    """Whether all rows have one system prompt, which the server does not add by itself."""
    answers: AnswerEnds = AnswerEnds()


class ImageComparison(msgspec.Struct, frozen=True):
    """Whether the server's processor makes as many tokens of an image as training did."""

    result: Result
    detail: str = ""
    processor_arguments: dict[str, Any] = {}
    """What the server's processor needs for that."""


class ForwardComparison(msgspec.Struct, frozen=True):
    """Whether a model built from the files gives the live model's log-probabilities."""

    result: Result
    detail: str = ""
    """Why there is no result."""
    step: int = 0
    stage: Stage | None = None
    """Whether the two differ already without the adapter, or only with it."""
    layer: str | None = None
    """The first whose output differs. Null if only the log-probabilities do."""
    distance: float = 0.0
    """By how much the layers that differ move the log-probabilities, in nats."""
    rounding: float = 0.0
    """By how much rounding to bfloat16 in the same layers moves them."""
