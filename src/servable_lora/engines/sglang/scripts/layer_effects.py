"""What a server does with LoRA on each kind of a model's layers.

Each adapter changes one kind of layer, and the change in the server's log-probabilities is compared with transformers'.
"""

import contextlib
import json
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cpu_server import TOKENS, NotStartedError, Server
from safetensors.torch import save_file

RANK = 4
Pairs = dict[str, tuple[torch.Tensor, torch.Tensor]]


class Names(NamedTuple):
    """From `engines/sglang/layers.py`."""

    packed: list[list[str]]
    expert_parts: list[str]
    tower: str


def kinds_of_layers(model: Any, names: Names) -> list[dict[str, Any]]:
    """The layers that differ only in their block's number, by name."""
    kinds: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, module in model.named_modules():
        is_layer = isinstance(module, torch.nn.Linear | torch.nn.Embedding) and not name.endswith(".router")
        if (is_layer or hasattr(getattr(module, "gate_up_proj", None), "shape")) and not re.search(names.tower, name):
            kinds[re.sub(r"\.\d+\b", "", name)][name] = module
    return list(kinds.values())


def base_output(server: Server) -> Any:
    try:
        return server.log_probabilities()
    except OSError:
        raise NotStartedError(server.log.read_text()) from None


def measure(server: Server, model: Any, kinds: list[dict[str, Any]], names: Names) -> dict[str, str | None]:
    """For the first layer of each kind: `applied`, `ignored`, `rejected`, or None if that could not be seen."""
    untrained, served = _log_probabilities(model), base_output(server)
    if not (untrained - served).abs().max() < 0.01:
        raise ValueError("without any adapter, SGLang and transformers give different results")
    torch.manual_seed(0)
    found: dict[str, str | None] = {}
    for layers in kinds:
        pairs, first = Pairs(), next(iter(layers))
        with contextlib.ExitStack() as undo:
            for name, layer in layers.items():
                pairs |= (_change_layer if hasattr(layer, "weight") else _change_experts)(model, name, names, undo)
            want = _log_probabilities(model) - untrained
        got = server.outcome(_save(model, pairs))
        if isinstance(got, str):  # any other crash may be for want of a GPU
            found[first] = "rejected" if got == "rejected" or "lora/mem_pool.py" in server.last_words else None
        elif want.norm() < 0.05:
            found[first] = None
        else:
            found[first] = "applied" if (got - served - want).norm() < 0.02 * want.norm() else "ignored"
    return found


def _log_probabilities(model: Any) -> Any:
    ids = torch.tensor([TOKENS])
    with torch.no_grad():
        return model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def _random(outputs: int, inputs: int, size: float = 0.15) -> tuple[torch.Tensor, torch.Tensor]:
    return size * torch.randn(RANK, inputs), size * torch.randn(outputs, RANK)


def _change_layer(model: Any, name: str, names: Names, undo: contextlib.ExitStack) -> Pairs:
    """The other parts of a layer that SGLang joins get zeros."""
    layer = model.get_submodule(name)
    if isinstance(layer, torch.nn.Embedding):
        a, b = _random(layer.embedding_dim, layer.num_embeddings)
        scale = getattr(layer, "embed_scale", 1)
        undo.enter_context(layer.register_forward_hook(lambda _, given, out: out + scale * (b @ a).T[given[0]]))
        return {name: (a, b)}
    a, b = _random(*layer.weight.shape)
    undo.enter_context(layer.register_forward_hook(lambda _, given, out: out + given[0] @ (b @ a).T))
    (parent, _, leaf), pairs = name.rpartition("."), Pairs()
    for part in next((parts for parts in names.packed if leaf in parts), ()):
        if isinstance(other := getattr(model.get_submodule(parent), part, None), torch.nn.Linear):
            pairs[f"{parent}.{part}"] = _random(other.out_features, other.in_features, 0)
    return pairs | {name: (a, b)}


def _change_experts(model: Any, name: str, names: Names, undo: contextlib.ExitStack) -> Pairs:
    experts, pairs = model.get_submodule(name), Pairs()
    gate_up, down = experts.gate_up_proj.data, experts.down_proj.data
    for weight in (gate_up, down):
        undo.callback(weight.copy_, weight.clone())
    if gate_up.shape[2] != model.config.get_text_config().hidden_size:
        gate_up, down = gate_up.mT, down.mT
    gate, up = (gate_up[:, ::2], gate_up[:, 1::2]) if model.config.model_type == "gpt_oss" else gate_up.chunk(2, 1)
    for part, weights in zip(names.expert_parts, (gate, down, up), strict=True):
        for number, weight in enumerate(weights):
            a, b = pairs[f"{name}.{number}.{part}"] = _random(*weight.shape)
            weight += b @ a
    return pairs


def _save(model: Any, pairs: Pairs) -> Path:
    embeddings = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)}
    tensors = {
        f"base_model.model.{name}.lora_{f'embedding_{letter}' if name in embeddings else f'{letter}.weight'}": tensor
        for name, pair in pairs.items()
        for letter, tensor in zip("AB", pair, strict=True)
    }
    folder = Path(tempfile.mkdtemp())
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
