"""The result of comparing a served or exported model with the trained one."""

from collections.abc import Iterable
from typing import Literal, get_args

import msgspec

StageName = Literal["text", "tokens", "base", "adapter", "sampling", "stop"]
STAGE_NAMES: tuple[StageName, ...] = get_args(StageName)
"""In the order in which an answer passes through them."""


class Stage(msgspec.Struct, frozen=True):
    name: StageName
    result: Literal["same", "differs", "not-compared"]
    detail: str = ""
    """What was compared, what the difference is, or why there is no result."""
    remedy: str = ""


class Kept(msgspec.Struct, frozen=True):
    """The share of the fine-tune that is left, with its 95% interval. It is 2 for one that was applied twice."""

    share: float
    low: float
    high: float
    scale: float
    """By how much the fine-tune is multiplied. `share` is lower than this if noise drowns the fine-tune."""

    def in_words(self) -> str:
        return f"{self.share:.0%} of the fine-tune is kept ({self.low:.0%} to {self.high:.0%})"


class Agreement(msgspec.Struct, frozen=True):
    """How close two models' predictions of the next token are."""

    kl_divergence: float
    """The mean over all positions, in nats. All but the likeliest few tokens count as one."""
    same_top_token: float
    """The share of the positions at which both prefer the same token."""
    positions: int


class Answers(msgspec.Struct, frozen=True):
    """The beginnings of the greedy answers to one of the user's chats."""

    question: str
    base: str
    trained: str
    served: str


def first_difference(stages: Iterable[Stage]) -> Stage | None:
    for stage in stages:
        if stage.result == "differs":
            return stage
    return None


def all_stages(measured: Iterable[Stage], why_not: str) -> tuple[Stage, ...]:
    """Return the six stages in their order. `why_not` is the reason for each that was not measured."""
    by_name = {stage.name: stage for stage in measured}
    return tuple(by_name.get(name, Stage(name, "not-compared", why_not)) for name in STAGE_NAMES)
