"""Sound and damaged adapters for any base, each with what the model that was trained does."""

import copy
import re
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer

from tests.support import tiny, zoo
from tests.support.adapters import Folder, as_if_trained, nudged

TOWER = re.compile(r"vis(ion|ual)|connector|projector")
TOLERANCE = 5e-3
"""The largest `Engine.error` at which a served model counts as the trained one."""


def _first(adapter, ending):
    return min(name for name in adapter.tensors if name.endswith(ending))


def _zero_tower(model):
    for name, parameter in model.named_parameters():
        if TOWER.search(name) and "lora_B" in name:
            parameter.data.zero_()


def _zero_in_experts(module, part):
    """For a run that did not train this part of the experts' lora_B."""

    def zero(model):
        for name, parameter in model.named_parameters():
            if re.search(rf"experts\.{module}lora_B", name):
                parameter.data[part] = 0

    return {"after": zero}


def _split_experts(adapter):
    """The per-expert layout of the same update, as transformers 4 models gave it."""
    tensors = adapter.tensors
    r = adapter.config["r"]
    for key in [key for key in tensors if key.endswith("experts.lora_A.weight")]:
        layer = key.removesuffix(".lora_A.weight")
        for module, parts in [(f"{layer}.base_layer", ["gate_proj", "up_proj"]), (layer, ["down_proj"])]:
            a, b = (tensors.pop(f"{module}.lora_{letter}.weight") for letter in "AB")
            count = len(a) // r
            for part, rows in zip(parts, b.chunk(len(parts)), strict=True):
                for expert in range(count):
                    tensors[f"{layer}.{expert}.{part}.lora_A.weight"] = a[expert * r : (expert + 1) * r].clone()
                    tensors[f"{layer}.{expert}.{part}.lora_B.weight"] = rows[:, expert::count].clone()
    return adapter.store(tensors)


def _without(adapter, text):
    return adapter.put({name: None for name in adapter.tensors if text in name})


# Each has LoRA settings, and what is then done to its files. `targets` picks the layers from their names.
ANY_MODEL = {
    "plain": ({}, None),
    "one layer": ({"targets": lambda name: ".1.self_attn" in name}, None),
    "rslora": ({"use_rslora": True}, None),
    "patterns": ({"rank_pattern": {"o_proj": 3, "dense": 3}, "alpha_pattern": {"down_proj": 40, "fc2": 40}}, None),
    "embedding": ({"also": "embed_tokens"}, None),
    "head": ({"also": "lm_head"}, None),
    "rank 32": ({"r": 32}, None),
    "dora": ({"use_dora": True}, None),
    "saved norm": ({"modules_to_save": ["input_layernorm"]}, None),
    "pickled": ({}, Folder.pickle),
    "loose config": ({}, lambda a: a.configure(r=7.0, lora_alpha=14.0, peft_type="lora")),
    "no prefix": ({}, lambda a: a.rename("base_model.model.", "")),
    "no model level": ({}, lambda a: a.rename("base_model.model.model.", "base_model.model.")),
    "compiled": ({}, lambda a: a.rename(".layers.", "._orig_mod.layers.")),
    "adapter's name": ({}, lambda a: a.rename(".weight", ".default.weight")),
    "past the end": ({}, lambda a: a.rename("layers.1.", "layers.2.")),
    "stale rank": ({}, lambda a: a.configure(r=14)),
    "zero alpha": ({}, lambda a: a.configure(lora_alpha=0)),
    "extra dimension": ({}, lambda a: a.store({name: tensor[None] for name, tensor in a.tensors.items()})),
    "empty": ({}, lambda a: a.put({_first(a, "lora_B.weight"): torch.empty(0)})),
    "unpaired": ({}, lambda a: a.put({_first(a, "lora_B.weight"): None})),
}
NEEDS_OUTPUTS = {  # a loader sees nothing wrong with these
    "pissa": ({"init_lora_weights": "pissa", "train": nudged}, None),
    "integers": ({}, lambda a: a.store({name: (500 * t).to(torch.int8) for name, t in a.tensors.items()})),
    "narrow": ({}, lambda a: a.put({_first(a, "lora_A.weight"): a.tensors[_first(a, "lora_A.weight")][:, :32]})),
}
TEXT_MODEL = {"multimodal names": ({}, lambda a: a.rename("model.layers.", "model.language_model.layers."))}
MULTIMODAL = {
    "text names": ({}, lambda a: a.rename(".language_model.", ".").rename(".text_model.", ".")),
    "idle tower": ({"towers": True, "after": _zero_tower}, None),
}
NEEDS_IMAGES = {"tower": ({"towers": True}, None)}
_BOTH = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MIXTURE = {
    "fused": (_BOTH, None),
    "fused, down alone": ({"target_parameters": ["experts.down_proj"]}, None),
    "fused, gate and up alone": (
        {"target_parameters": ["experts.gate_up_proj"], "rank_pattern": {"gate_up_proj": 5}},
        None,
    ),
    "fused, patterns": (_BOTH | {"rank_pattern": {"gate_up_proj": 14}, "alpha_pattern": {"gate_up_proj": 7}}, None),
    "per expert": (_BOTH, _split_experts),
    "per expert, one missing": (
        _BOTH | _zero_in_experts(".*", (..., slice(2, None, 4))),
        lambda a: _without(_split_experts(a), "experts.2."),
    ),
    "per expert, no up": (
        _BOTH | _zero_in_experts("base_layer.", slice(48, None)),
        lambda a: _without(_split_experts(a), "up_proj"),
    ),
}


def _strengthen_routers(model):
    """So that an ignored router shows."""
    for name, parameter in model.named_parameters():
        parameter.data *= 3 if re.search(r"\.(gate|router)\.lora_", name) else 1


_ROUTERS = {"target_parameters": ["gate.weight", "router.weight"], "after": _strengthen_routers}
ROUTER = {"router": (_ROUTERS | {"targets": lambda name: "o_proj" in name}, None)}  # it loads even where it is ignored


@dataclass
class Sample:
    name: str
    adapter: Folder
    log_probabilities: torch.Tensor
    scales: set[float]
    """Those that the trained model's layers had."""


def flags_for(architecture):
    return ["--enable-lora", *(["--language-model-only"] if architecture in zoo.MULTIMODAL else [])]


def kinds_for(architecture, *, engine):
    kinds = ANY_MODEL | (NEEDS_OUTPUTS if engine else {})
    if architecture in zoo.MULTIMODAL:
        return kinds | MULTIMODAL | ({} if engine else NEEDS_IMAGES)
    return kinds | TEXT_MODEL | (MIXTURE | (ROUTER if engine else {}) if architecture in zoo.MIXTURES else {})


def make(base, folder, kinds):
    network = zoo.load(base)
    for number, (name, (settings, damage)) in enumerate(kinds.items()):
        model = _train(copy.deepcopy(network), **settings)
        model.save_pretrained(folder / str(number))
        adapter = Folder(folder / str(number))
        scales = {layer.scaling["default"] for layer in model.modules() if isinstance(layer, LoraLayer)}
        yield Sample(name, damage(adapter) if damage else adapter, tiny.log_probabilities(model), scales)


def _is_linear(name, module):
    return isinstance(module, torch.nn.Linear) and not name.endswith(".router")  # Llama 4's gives two values


def _train(network, targets=lambda name: True, also=None, towers=False, train=as_if_trained, after=None, **lora):
    names = [
        name
        for name, module in network.named_modules()
        if (also and name.endswith(also))
        or (_is_linear(name, module) and name != "lm_head" and (towers or not TOWER.search(name)))
    ]
    pattern = "|".join(re.escape(name) for name in names if targets(name))
    model = train(get_peft_model(network, LoraConfig(**{"r": 7, "lora_alpha": 14} | lora, target_modules=pattern)))
    if after:
        after(model)
    return model
