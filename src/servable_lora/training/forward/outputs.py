"""What is kept of one forward pass. The live model and the one built from its files are both run through this."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from peft.tuners.lora import LoraLayer

from servable_lora.artifacts import keys

_POSITIONS = 32
_LIKELY_TOKENS = 8

Floats = NDArray[np.float32]
Replace = Callable[[str, Floats], Floats | None]
"""Is given a layer's name and its output, and may return another output for the model to go on with."""


class Outputs(NamedTuple):
    tokens: NDArray[np.int64]
    """For each compared position, the row's next token and the most likely ones."""
    log_probabilities: Floats
    """Of those tokens."""
    states: dict[str, Floats]
    """The output of the embedding and of each layer, in the order in which they ran."""


def compared_positions(length: int) -> list[int]:
    """Return positions that are spread over a row, and that each have a next token."""
    stride = length // _POSITIONS + 1
    return list(range(length - 2, -1, -stride))[::-1]


def layers_of(model: Any) -> dict[str, torch.nn.Module]:
    """Return the members of the model's outermost lists of modules, by their names without any wrapper's."""
    layers: dict[str, torch.nn.Module] = {}
    lists: list[str] = []
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and not path.startswith(tuple(lists)):
            lists.append(f"{path}.")
            for number, layer in module.named_children():
                layers[keys.without_prefix(keys.without_wrappers(f"{path}.{number}"))] = layer
    return layers


@contextlib.contextmanager
def keeping_states(model: Any, replace: Replace | None = None) -> Iterator[dict[str, Floats]]:
    states: dict[str, Floats] = {}

    def keep(name: str, _module: object, _inputs: object, output: Any) -> object:
        state = output[0] if isinstance(output, tuple) else output
        if not isinstance(state, torch.Tensor) or state.ndim != 3:
            return None
        states[name] = state[0].to("cpu", torch.float32, copy=True).numpy()

        values = replace(name, states[name]) if replace else None
        if values is None:
            return None
        other = torch.tensor(values[None], dtype=state.dtype)
        return (other, *output[1:]) if isinstance(output, tuple) else other

    watched = {"the embedding": model.get_input_embeddings(), **layers_of(model)}
    with contextlib.ExitStack() as hooks:
        for name, module in watched.items():
            hooks.enter_context(module.register_forward_hook(functools.partial(keep, name)))
        yield states


def outputs_of(logits: torch.Tensor, ids: Sequence[int], states: dict[str, Floats], like: Outputs | None) -> Outputs:
    """`logits` are those of the compared positions. With `like`, the same tokens are kept as there."""
    if like is None:
        following = torch.tensor([[ids[position + 1]] for position in compared_positions(len(ids))])
        tokens = torch.cat([following, logits.topk(_LIKELY_TOKENS).indices.cpu()], 1)
    else:
        tokens = torch.from_numpy(like.tokens)
    totals = torch.stack([position.float().logsumexp(0) for position in logits])
    values = logits.gather(1, tokens.to(logits.device)).float() - totals[:, None]
    return Outputs(tokens.numpy(), values.cpu().numpy(), states)


@contextlib.contextmanager
def amplified(model: Any, adapter: str, gain: float) -> Iterator[None]:
    """Multiply the adapter's update by `gain`. PEFT's own switch would change which parameters are trained."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer) and adapter in module.scaling]
    scales = [layer.scaling[adapter] for layer in layers]
    try:
        for layer, scale in zip(layers, scales, strict=True):
            layer.scaling[adapter] = scale * gain
        yield
    finally:
        for layer, scale in zip(layers, scales, strict=True):
            layer.scaling[adapter] = scale


def distance(one: Outputs, other: Outputs, *, typical: bool = False) -> float:
    """Return how far apart the log-probabilities are, in nats."""
    with np.errstate(invalid="ignore"):
        squares = np.square(one.log_probabilities - other.log_probabilities).mean(1)
    return overall(squares, typical=typical)


def overall(squares: Floats, *, typical: bool) -> float:
    """Return the root of the mean of each position's squared error.

    With `typical`, the median takes the place of the mean, because rounding can send a few tokens to other experts.
    """
    return float(np.sqrt(np.median(squares) if typical else squares.mean()))
