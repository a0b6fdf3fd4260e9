"""What a comparison may ask of the other side: a model on a server, or in the files of an export."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from servable_lora.artifacts.stages import StageName
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.token_codec import TokenCodec

Sampling = Mapping[str, float]
"""Sampling settings, by their names in a generation config."""
NEUTRAL_SAMPLING: Sampling = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}

TOP_TOKENS = 20
"""For how many of the likeliest tokens a server is asked. vLLM and Ollama allow no more."""
Prediction = dict[int, float]
"""The log-probabilities of some tokens at one position, by their ids."""


class ShownPrompt(NamedTuple):
    """As much as the other side shows of the prompt that it makes of a conversation."""

    text: str | None = None
    ids: Sequence[int] | None = None
    length: int | None = None
    """The number of tokens, where it shows nothing else."""
    refusal: str | None = None
    """Why it makes no prompt of this conversation."""


class ComparedModel(Protocol):
    """A method returns None for what this side cannot show. None of them changes anything."""

    subject: str
    """What a message calls it: `server` or `export`."""
    remedies: Mapping[StageName, str]

    def prompt(self, chat: Chat) -> ShownPrompt: ...

    def tokens(self, text: str, *, add_special_tokens: bool = False) -> Sequence[int] | None:
        """The ids of a plain text."""

    def other_sampling(self, stated: Sampling) -> Mapping[str, float | None] | None:
        """The settings that a request without any gets otherwise than `stated`, with their values where known."""

    def stops_at(self, token: str, token_id: int | None) -> bool | None:
        """Whether an answer ends when the model generates this token."""


class ServedModel(ComparedModel, Protocol):
    """A model on a running server. An error status raises `HttpError`, and any other failure `NotRunError`."""

    def predictions(self, ids: Sequence[int], first: int, codec: TokenCodec | None) -> Sequence[Prediction]:
        """For each position from `first`: its likeliest tokens, and if possible the token that `ids` has there.

        A prediction is empty where the server shows none. `codec` is for a server that takes only text.
        """

    def answer(self, chat: Chat, max_tokens: int) -> str:
        """Its greedy answer on the chat route."""

    def without_adapter(self) -> "ServedModel | None":
        """The base model beneath it. None if the server has the model only as a whole."""

    def is_quantized(self) -> bool:
        """Whether the server shows that its weights have fewer than 16 bits."""


def sampling_in(config: Mapping[str, object]) -> dict[str, float]:
    """Return the sampling settings that a generation config states."""
    stated = {}
    for name in NEUTRAL_SAMPLING:
        value = config.get(name)
        if isinstance(value, int | float):
            stated[name] = value
    return stated


def differing_settings(stated: Sampling, shown: Sampling, built_in: Sampling = NEUTRAL_SAMPLING) -> dict[str, float]:
    """Return the shown settings that contradict the stated ones.

    Where the generation config states nothing, the server's own built-in value is as good as the neutral one.
    """
    differing = {}
    for name, neutral in NEUTRAL_SAMPLING.items():
        value = shown.get(name, built_in[name])
        allowed = [neutral, built_in[name]]
        if name in stated:
            allowed = [stated[name]]
        # A top_k of -1 means the same as 0.
        if not any(math.isclose(max(value, 0), max(other, 0), abs_tol=1e-4) for other in allowed):
            differing[name] = value
    return differing
