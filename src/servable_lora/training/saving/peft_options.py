"""What we change in a call of PEFT's `save_pretrained`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from peft import PeftModel

from servable_lora.training.patching import Call, argument, replaced
from servable_lora.training.upstream import LoraModel


def embedding_choice(model: LoraModel, call: Call, *, resized: bool) -> dict[str, Any]:
    """Return the argument that keeps PEFT from asking the Hub at every save whether the vocabulary has changed."""
    is_undecided = isinstance(model, PeftModel) and argument(call, "save_embedding_layers", "auto") == "auto"
    if is_undecided and not resized:
        return {"save_embedding_layers": False}
    return {}


@contextlib.contextmanager
def sorted_sets(model: LoraModel) -> Iterator[None]:
    """Replace each set in the model's PEFT configs by a sorted list, until the `with` block ends.

    The order in which PEFT writes a set differs between processes, so ranks that share a folder would write different
    bytes.
    """
    with contextlib.ExitStack() as stack:
        for config in model.peft_config.values():
            for name, value in list(vars(config).items()):
                if isinstance(value, set):
                    stack.enter_context(replaced(config, name, sorted(value)))
        yield
