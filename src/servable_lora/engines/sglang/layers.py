"""How SGLang finds a tensor's layer: by the block's number and the last part of its name (srt/lora/lora.py)."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from servable_lora.artifacts import keys
from servable_lora.artifacts.layout import LayerSupport, Layout

EMBEDDINGS = {"embed_tokens": "model.embed_tokens", "lm_head": "lm_head"}
EXPERTS = "model.layers.*.mlp.experts"
EXPERT_PARTS = ["gate_proj", "down_proj", "up_proj"]
ON_EXPERTS = {"gate_up_proj", "down_proj"}
"""SGLang prepares the experts for LoRA only if it targets both of these."""

PACKED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}
"""The projections that SGLang joins into one layer. It looks for the other parts only where it finds the first."""

_TARGETS = {  # srt/lora/lora_config.py, `get_normalized_target_modules`
    **{part: whole for whole, parts in PACKED.items() for part in parts},
    **dict.fromkeys(["vocab_emb", "embeddings", "word_embeddings"], "embed_tokens"),
    **dict.fromkeys(["output", "unembed_tokens"], "lm_head"),
}
_OLD_PARTS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_IN_BLOCK = re.compile(r"layers\.(\d{1,9})\.(.+)", re.DOTALL)
_IN_EXPERTS = re.compile(r"(?:^|\.)experts(\..+|$)", re.DOTALL)


def targets(names: Iterable[str]) -> set[str]:
    """Return the targets that these entries of `target_modules`, or of `--lora-target-modules`, mean to SGLang."""
    leaves = (name.rpartition(".")[2] for name in names)
    return {_TARGETS.get(leaf, leaf) for leaf in leaves}


def usual_name(module: str) -> str:
    """Return the name that this module would have in Llama, whatever stands before the number of its block."""
    if keys.is_tower(module):
        return module

    block = _IN_BLOCK.search(keys.without_wrappers(module))
    if block is None:
        leaf = module.rpartition(".")[2].replace("unembed_tokens", "lm_head")
        return EMBEDDINGS.get(leaf, module)

    number, inner = block.groups()
    parent, dot, leaf = inner.rpartition(".")
    inner = parent + dot + _OLD_PARTS.get(leaf, leaf)
    experts = _IN_EXPERTS.search(inner)
    if experts:
        inner = f"mlp.experts{experts[1]}"
    return f"model.layers.{number}.{inner}"


class SglangLayout(Layout, frozen=True, dict=True):
    targets: tuple[str, ...] = ()
    """The targets that `--lora-target-modules all` stands for."""
    fails_with_all: bool = False
    """Whether the model fails once its embedding is prepared for LoRA, as `all` does. `targets` then lacks it."""
    skips_others: bool = True
    """Whether SGLang skips a block's tensor that matches no target. Before 1.0, such a tensor crashes the server."""

    def served_name(self, module: str) -> str:
        name = usual_name(module)
        if keys.any_layer(name) in self._supports or keys.is_tower(name) or keys.is_expert(name):
            return name

        block = _IN_BLOCK.search(name)
        if block is None:
            return name

        same_leaf = self._by_leaf.get(name.rpartition(".")[2], [])
        if len(same_leaf) == 1 and not self.experts:
            return same_leaf[0].replace("*", block[1], 1)
        return name

    def served_base_name(self, module: str) -> str:
        """HY-V3's files have `mlp.shared_mlp` where transformers and SGLang both have `mlp.shared_experts`."""
        renamed = module.replace(".mlp.shared_mlp.", ".mlp.shared_experts.")
        if keys.any_layer(renamed) in self._supports:
            module = renamed
        return self.served_name(module)

    def support(self, served_name: str, *, tied: bool = False) -> LayerSupport | None:
        is_in_block = _IN_BLOCK.search(served_name) is not None
        if keys.is_tower(served_name):  # with `layers.N.` in its name, it is taken for the language model's
            return "rejected" if is_in_block else "ignored"

        is_plain = is_in_block and not keys.is_expert(served_name)
        if is_plain and self.target_of(served_name) not in self.targets:
            return "ignored" if self.skips_others else "rejected"
        return super().support(served_name, tied=tied)

    def target_of(self, served_name: str) -> str:
        """Return the target that selects this layer.

        A part of a joined layer can be a target itself: a few models without gate_proj give up_proj its own buffer.
        """
        leaf = served_name.rpartition(".")[2]
        if leaf in self.targets:
            return leaf
        return _TARGETS.get(leaf, leaf)

    @cached_property
    def _by_leaf(self) -> dict[str, list[str]]:
        """The names of the recorded layers, grouped by their last part."""
        names = defaultdict(list)
        for name in self._supports:
            names[name.rpartition(".")[2]].append(name)
        return names
