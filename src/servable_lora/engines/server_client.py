"""How to talk to a running server."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from servable_lora.artifacts.evidence import Output
from servable_lora.engines.compared_model import ServedModel
from servable_lora.engines.pacer import Pacer
from servable_lora.formats.chat_templates import Chat

TEMPORARY_PREFIX = "servable-lora-"
"""Of the names under which an adapter is loaded only for a test."""

REPEATABLE_TOKENS = 16
"""A probe of this length is sent one request at a time, so that an idle server rounds it the same way each time."""


class Activity(NamedTuple):
    """What a server's metrics show at one moment."""

    started: float | None
    """When its process started."""
    engines: int
    prefix_cache: bool
    in_flight: int
    finished: int
    longest_seconds: float
    """A time within which nearly all of its requests have finished."""
    batches: Mapping[frozenset[str], float]
    """Each set of adapters that have had requests at the same time, and when they last did."""


class Client(Protocol):
    """A running server. An error status raises `HttpError`, and any other failure `NotRunError`."""

    is_shared: bool
    """Whether other clients may be using it. A probe then takes a request for each token."""
    left_loaded: bool
    """Whether an adapter could not be unloaded. Its files must then stay, because the server may read them again."""
    pacer: Pacer

    def is_healthy(self) -> bool: ...
    def version(self) -> str: ...
    def tokenize(self, model: str, text: str) -> list[int]: ...

    def chat_prompt(self, model: str, chat: Chat) -> list[int]:
        """The token ids into which it turns a chat request."""

    def shown_flags(self) -> list[str] | None:
        """The flags that it was started with. None if this engine does not show them."""

    def base_model(self) -> tuple[str, str]:
        """The name under which it serves its base model, and where it loaded that from."""

    def adapters(self) -> dict[str, str]:
        """The name and the path of each one that is loaded."""

    def activity(self) -> Activity | None:
        """None if it shows no metrics."""

    def may_have_run_adapters(self, seconds: float) -> bool:
        """For other clients, in the last so many seconds."""

    def check_loading(self) -> None:
        """Raise `NotRunError` if it would not let us load an adapter. It changes nothing, and computes nothing."""

    def load(self, name: str, path: str, *, fused_experts: bool, replace: bool = False) -> None:
        """Raises `NotVisibleError` if the server cannot open the path."""

    def unload(self, name: str) -> bool:
        """False if it has no such adapter."""

    def unload_request(self, name: str) -> tuple[str, dict[str, str]]:
        """The URL and the body with which a user can do that."""

    def adapter(self, path: str, *, fused_experts: bool) -> AbstractContextManager[str]:
        """Load an adapter under a new name, give that name, and unload it afterwards."""

    def served_model(self, name: str, base_name: str) -> ServedModel:
        """The adapter of this name for a comparison, or the base model if the two names are the same."""

    def log_probabilities(self, model: str, token_ids: Sequence[int], *, with_head_lora: bool = False) -> list[float]:
        """Of each token after the first. `with_head_lora` asks in a way that shows LoRA on `lm_head` too."""

    def pooled(
        self, model: str, task: Output, texts: Sequence[Sequence[int]], *, activation: bool | None = False
    ) -> list[list[float]]:
        """Each text's scores or its vector, by default as the model gives them.

        `activation` is for a softmax over the scores, or for normalizing the vector. None leaves that to the server.
        """


class ClientFactory(Protocol):
    def __call__(self, url: str, key: str | None, seconds_left: Callable[[], float], *, is_shared: bool) -> Client:
        """`seconds_left` is asked before each request, for the time that it may take."""
