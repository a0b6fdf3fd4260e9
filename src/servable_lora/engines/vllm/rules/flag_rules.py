"""Can the server be set up for the adapter, or is the given one set up for it?"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import LoraPair, keys_of
from servable_lora.artifacts.layout import Layout
from servable_lora.engines.vllm.behaviour import Vllm
from servable_lora.engines.vllm.command import needs_embedding_flag
from servable_lora.engines.vllm.flags import RANK_LIMITS, ServerFlags, rank_limit
from servable_lora.rules import (
    MERGE,
    CheckOn,
    Conversion,
    Fix,
    Problem,
    Problems,
    Remedy,
    RuleGroup,
    Topic,
    start_rules,
)
from servable_lora.rules.placement import LayerMap
from servable_lora.text import some

rules = RuleGroup("vLLM flags", Topic.SERVER)


@rules.rule("error", stops_preflight=True)
def rank_too_high(check: CheckOn[Vllm]) -> Problems:
    """The LoRA rank is above the highest `--max-lora-rank` that vLLM offers."""
    if rank_limit(check.config.max_rank) is None:
        yield Problem(
            f"The LoRA rank is {check.config.max_rank}, and vLLM rejects any above {RANK_LIMITS[-1]}.",
            Remedy("Train with a lower rank.", MERGE),
        )


@rules.part_of(start_rules.missing_flag)
def missing_flag(check: CheckOn[Vllm]) -> Problems:
    flags = check.engine.flags
    if flags is None or not flags.are_all_known:
        return

    yield from _rank_problems(check, flags)

    if needs_embedding_flag(check.engine, check) and not flags.embedding_modules and flags.target_modules is None:
        yield Problem(
            "The adapter has LoRA on the embeddings or on lm_head, which the server ignores.",
            Remedy("Start the server with --enable-lora-embedding-modules."),
        )

    yield from _tower_problems(check.layers, flags)

    if check.layers.has_other_expert_layout and not flags.mixed_experts:
        saved = "fused" if check.layers.has_fused_experts else "stored per expert"
        yield Problem(
            f"The LoRA weights of the experts are {saved}, which the server rejects.",
            Remedy("A server with --enable-mixed-moe-lora-format accepts them.", Fix(Conversion.EXPERT_LAYOUT)),
        )


def _rank_problems(check: CheckOn[Vllm], flags: ServerFlags) -> Problems:
    rank = check.config.max_rank
    if rank > flags.max_lora_rank:
        yield Problem(
            f"The LoRA rank is {rank}, and the server rejects any above {flags.max_lora_rank}.",
            Remedy(f"Start the server with --max-lora-rank {rank_limit(rank)}."),
        )

    if not flags.max_expert_rank:
        return
    expert_rank = max(_expert_ranks(check), default=0)
    if expert_rank > flags.max_expert_rank:
        yield Problem(
            f"The LoRA rank of the experts is {expert_rank}, and the server rejects any above {flags.max_expert_rank}.",
            Remedy("Start the server without --max-expert-lora-rank."),
        )


def _tower_problems(layers: LayerMap, flags: ServerFlags) -> Problems:
    on_towers = layers.nonzero("tower")
    if on_towers:
        if not flags.towers or flags.language_model_only:
            yield Problem(
                "The adapter has LoRA on a vision or audio encoder, which the server ignores.",
                Remedy("Start the server with --enable-tower-connector-lora, and without --language-model-only."),
                keys_of(placed.pair for placed in on_towers),
            )
    elif flags.language_model_only:
        rejected = _only_in_towers(layers)
        if rejected:
            yield Problem(
                "The server does not load the vision or audio encoder. It rejects the adapter for its LoRA weights "
                "there, although they are all zero.",
                Remedy("A server without --language-model-only accepts them.", Fix(Conversion.DROP_ZERO)),
                keys_of(rejected),
            )


def _only_in_towers(layers: LayerMap) -> list[LoraPair]:
    """Return the pairs on towers whose name ends in a part that no layer of the language model has."""
    text_leaves = set()
    if layers.layout:
        text_leaves = {name.rpartition(".")[2] for name in layers.layout.modules.get("applied", ())}

    pairs = []
    for placed in layers.placements:
        is_on_tower = placed.support in ("tower", "ignored") and keys.is_tower(placed.served_name)
        if is_on_tower and placed.served_name.rpartition(".")[2] not in text_leaves:
            pairs.append(placed.pair)
    return pairs


def _expert_ranks(check: CheckOn[Vllm]) -> set[int]:
    return {check.config.rank(placed.pair.module) for placed in check.layers.on_experts}


@rules.part_of(start_rules.excluded_module)
def excluded_module(check: CheckOn[Vllm]) -> Problems:
    """vLLM applies only the rest of the adapter."""
    flags = check.engine.flags
    layout = check.layers.layout
    if flags is None or flags.target_modules is None or layout is None:
        return

    targeted = set(flags.target_modules)
    left_out = defaultdict(list)
    for support in ("applied", "embedding", "tower", "experts"):
        for placed in check.layers.nonzero(support):
            module = keys.expert_layer(placed.served_name) or placed.served_name
            parent, _, leaf = module.rpartition(".")
            layer, parts = _packed_layer(layout, leaf)
            selecting_names = [layer]
            if check.engine.targets_packed_parts:
                selecting_names += [f"{parent}.{layer}".lstrip("."), *parts]
            if targeted.isdisjoint(selecting_names):
                left_out[layer].append(placed.pair)

    if left_out:
        yield Problem(
            f"--lora-target-modules leaves out {some(list(left_out))}, so the server ignores the adapter's LoRA there.",
            Remedy(f"Add {' '.join(left_out)} to --lora-target-modules, or start the server without that flag."),
            keys_of(chain.from_iterable(left_out.values())),
        )


def _packed_layer(layout: Layout, leaf: str) -> tuple[str, Sequence[str]]:
    """Return the layer into which vLLM packs this projection, and all its parts. A layer of its own has no parts."""
    for layer, parts in layout.packed.items():
        if leaf in parts:
            return layer, parts
    return leaf, []


@rules.rule("error", unless=["invalid-flag"])
def uneven_sharding(check: CheckOn[Vllm]) -> Problems:
    """Under `--fully-sharded-loras`, a rank or a layer's width is not divisible by the number of GPUs. vLLM fails.

    Plain tensor parallelism puts no limit on an adapter.
    """
    flags = check.engine.flags
    if flags is None or not flags.fully_sharded or flags.tensor_parallel == 1:
        return

    remedy = Remedy("Start the server without --fully-sharded-loras.")
    if flags.expert_parallel and check.layers.base_experts:
        yield Problem("vLLM fails with both --fully-sharded-loras and --enable-expert-parallel.", remedy)
        return

    gpus = flags.tensor_parallel
    for name, size in _sharded_sizes(check, flags):
        if size % gpus != 0:
            yield Problem(f"{name} is {size}, which is not divisible by {gpus} GPUs, so vLLM fails.", remedy)
            return


def _sharded_sizes(check: CheckOn[Vllm], flags: ServerFlags) -> list[tuple[str, int]]:
    """Return each size that `--fully-sharded-loras` splits between the GPUs, with its name for a message."""
    sizes = [("--max-lora-rank", flags.max_lora_rank)]
    for rank in sorted(_expert_ranks(check)):
        sizes.append(("The LoRA rank of the experts", rank))
    if check.base:
        for name, size in check.base.modules.items():
            if name.endswith("o_proj") and isinstance(size, tuple):
                sizes.append(("The hidden size", size[0]))
    return sizes
