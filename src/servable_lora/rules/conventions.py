"""Where an engine departs from vLLM's conventions, which the rest of the package assumes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from servable_lora.artifacts.adapter import Adapter

if TYPE_CHECKING:
    from servable_lora.rules.inputs import CheckInput, Target


class Conventions:
    """An engine that differs in any of these inherits from this class."""

    default_port = 8000
    replaces_in_place = True
    """Whether it can load an adapter over one in use. Otherwise it unloads that one, once its requests have ended."""
    flag_names: ClassVar[Mapping[str, str]] = {}
    """Its own name for a flag of vLLM's."""
    joined_projections: ClassVar[Sequence[tuple[str, ...]]] = ()
    """Of each group of layers: it finds the others only through the first, and then needs all but the optional."""
    optional_projections: ClassVar[Sequence[str]] = ()

    def as_read(self, adapter: Adapter) -> Adapter:
        """With the usual name for each tensor that it understands under another."""
        return adapter

    def passes_over(self, key: str) -> bool:
        """Whether it loads an adapter that has this whole weight, and leaves the weight unused."""
        return False

    def request_model(self, base_name: str, name: str) -> str:
        """The `model` with which a request gets the adapter of this name."""
        return name

    def prompt_flag(self, flag: str, path: str) -> list[str]:
        return [self.flag_names.get(flag, flag), path]

    def may_end_server(self, check: "CheckInput[Target]") -> bool:
        """Whether a request for this adapter could do that, although no error was found in it."""
        return False


def conventions(target: "Target") -> Conventions:
    return target if isinstance(target, Conventions) else Conventions()


def flag_name(target: "Target", flag: str) -> str:
    return conventions(target).flag_names.get(flag, flag)


def key_of(target: "Target") -> str:
    """`vllm` or `sglang`, as in our own flags and in reports."""
    return target.name.lower()
