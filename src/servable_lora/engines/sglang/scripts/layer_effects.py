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
    """The names of layers that `engines/sglang/layers.py` defines."""

    packed: list[list[str]]
    expert_parts: list[str]
    tower: str


def kinds_of_layers(model: Any, names: Names) -> list[dict[str, Any]]:
    """Group the layers whose names differ only in their block's number. Each group maps names to layers."""
    kinds: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, module in model.named_modules():
        is_layer = isinstance(module, torch.nn.Linear | torch.nn.Embedding) and not name.endswith(".router")
        is_experts = hasattr(getattr(module, "gate_up_proj", None), "shape")
        if (is_layer or is_experts) and not re.search(names.tower, name):
            kind = re.sub(r"\.\d+\b", "", name)
            kinds[kind][name] = module
    return list(kinds.values())


def base_output(server: Server) -> Any:
    try:
        return server.log_probabilities()
    except OSError:
        raise NotStartedError(server.log.read_text()) from None


def measure(server: Server, model: Any, kinds: list[dict[str, Any]], names: Names) -> dict[str, str | None]:
    """Return what the server does with LoRA on each kind of layer, by the name of the kind's first layer.

    A value is `applied`, `ignored`, `rejected`, or None if the effect could not be seen.
    """
    untrained = _log_probabilities(model)
    served_base = base_output(server)
    bases_agree = (untrained - served_base).abs().max() < 0.01
    if not bases_agree:
        raise ValueError("without any adapter, SGLang and transformers give different results")

    torch.manual_seed(0)
    effects: dict[str, str | None] = {}
    for layers in kinds:
        first = next(iter(layers))
        pairs: Pairs = {}
        with contextlib.ExitStack() as undo:
            for name, layer in layers.items():
                if hasattr(layer, "weight"):
                    pairs |= _change_layer(model, name, names, undo)
                else:
                    pairs |= _change_experts(model, name, names, undo)
            expected_change = _log_probabilities(model) - untrained

        outcome = server.outcome(_save(model, pairs))
        if isinstance(outcome, str):
            # Any other crash may have happened only because there is no GPU.
            is_rejected = outcome == "rejected" or "lora/mem_pool.py" in server.last_words
            effects[first] = "rejected" if is_rejected else None
        elif expected_change.norm() < 0.05:
            effects[first] = None
        elif (outcome - served_base - expected_change).norm() < 0.02 * expected_change.norm():
            effects[first] = "applied"
        else:
            effects[first] = "ignored"
    return effects


def _log_probabilities(model: Any) -> torch.Tensor:
    ids = torch.tensor([TOKENS])
    next_ids = ids[0, 1:, None]
    with torch.no_grad():
        logits: torch.Tensor = model(input_ids=ids).logits[0, :-1]
        return logits.log_softmax(-1).gather(1, next_ids)[:, 0]


def _random(outputs: int, inputs: int, size: float = 0.15) -> tuple[torch.Tensor, torch.Tensor]:
    return size * torch.randn(RANK, inputs), size * torch.randn(outputs, RANK)


def _change_layer(model: Any, name: str, names: Names, undo: contextlib.ExitStack) -> Pairs:
    """Apply a random LoRA to the layer until `undo` closes, and return its factors.

    If SGLang packs the layer with others, those get factors of zeros.
    """
    layer = model.get_submodule(name)
    if isinstance(layer, torch.nn.Embedding):
        a, b = _random(layer.embedding_dim, layer.num_embeddings)
        scale = getattr(layer, "embed_scale", 1)
        undo.enter_context(layer.register_forward_hook(lambda _, given, out: out + scale * (b @ a).T[given[0]]))
        return {name: (a, b)}

    a, b = _random(*layer.weight.shape)
    undo.enter_context(layer.register_forward_hook(lambda _, given, out: out + given[0] @ (b @ a).T))

    parent, _, leaf = name.rpartition(".")
    pairs: Pairs = {}
    for part in _packed_with(leaf, names):
        sibling = getattr(model.get_submodule(parent), part, None)
        if isinstance(sibling, torch.nn.Linear):
            pairs[f"{parent}.{part}"] = _random(sibling.out_features, sibling.in_features, size=0)
    pairs[name] = (a, b)
    return pairs


def _packed_with(leaf: str, names: Names) -> list[str]:
    """Return all parts of the packed layer to which `leaf` belongs, or an empty list if it belongs to none."""
    for parts in names.packed:
        if leaf in parts:
            return parts
    return []


def _change_experts(model: Any, name: str, names: Names, undo: contextlib.ExitStack) -> Pairs:
    """Add a random LoRA to each expert's weights until `undo` closes, and return the factors."""
    experts = model.get_submodule(name)
    gate_up = experts.gate_up_proj.data
    down = experts.down_proj.data
    for weight in (gate_up, down):
        undo.callback(weight.copy_, weight.clone())

    if gate_up.shape[2] != model.config.get_text_config().hidden_size:
        gate_up = gate_up.mT
        down = down.mT
    if model.config.model_type == "gpt_oss":
        gate = gate_up[:, ::2]
        up = gate_up[:, 1::2]
    else:
        gate, up = gate_up.chunk(2, 1)

    pairs: Pairs = {}
    for part, weights in zip(names.expert_parts, (gate, down, up), strict=True):
        for number, weight in enumerate(weights):
            a, b = _random(*weight.shape)
            pairs[f"{name}.{number}.{part}"] = (a, b)
            weight += b @ a
    return pairs


def _save(model: Any, pairs: Pairs) -> Path:
    """Write the factors as an adapter in a new temporary folder, and return that folder."""
    embeddings = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)}
    tensors = {}
    for name, (a, b) in pairs.items():
        prefix = f"base_model.model.{name}"
        if name in embeddings:
            tensors[f"{prefix}.lora_embedding_A"] = a
            tensors[f"{prefix}.lora_embedding_B"] = b
        else:
            tensors[f"{prefix}.lora_A.weight"] = a
            tensors[f"{prefix}.lora_B.weight"] = b

    folder = Path(tempfile.mkdtemp())
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
