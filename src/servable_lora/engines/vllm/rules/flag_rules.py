"""Can the server be set up for the adapter, or is the given one set up for it?"""

from collections import defaultdict

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import LoraPair, keys_of
from servable_lora.engines.overrides import needs_bfloat16
from servable_lora.engines.vllm.behaviour import VllmTarget
from servable_lora.engines.vllm.command import needs_embedding_flag
from servable_lora.engines.vllm.flags import RANK_LIMITS, rank_limit
from servable_lora.rules import MERGE, CheckInput, Conversion, Fix, Problem, Problems, Remedy, RuleGroup
from servable_lora.rules.placement import LayerMap
from servable_lora.text import some

rules = RuleGroup("vLLM flags")


@rules.rule("error", stops_preflight=True)
def rank_too_high(check: CheckInput[VllmTarget]) -> Problems:
    """The LoRA rank is above the highest `--max-lora-rank` that vLLM offers."""
    if rank_limit(check.config.max_rank) is None:
        yield Problem(
            f"The LoRA rank is {check.config.max_rank}, and vLLM rejects any above {RANK_LIMITS[-1]}.",
            Remedy("Train with a lower rank.", MERGE),
        )


@rules.rule(
    "error", unless=["rank-too-high", "non-finite", "expert-layout", "old-version", "invalid-flag"], server_setting=True
)
def missing_flag(check: CheckInput[VllmTarget]) -> Problems:
    """The server given by `--vllm-args` lacks a flag that the adapter needs.

    Without `--vllm-args` this is never reported, because the printed command includes the flag.
    """
    flags, layers, rank = check.target.flags, check.layers, check.config.max_rank
    if flags is None or flags.has("--config"):  # a file that could not be read may hold any flag
        return
    if not flags.enable_lora:
        yield Problem("LoRA is disabled on the server, so it loads no adapter.", Remedy("Start it with --enable-lora."))
    if rank > flags.max_lora_rank:
        yield Problem(
            f"The LoRA rank is {rank}, and the server rejects any above {flags.max_lora_rank}.",
            Remedy(f"Start the server with --max-lora-rank {rank_limit(rank)}."),
        )
    if flags.max_expert_rank and (rank := max(_expert_ranks(check), default=0)) > flags.max_expert_rank:
        yield Problem(
            f"The LoRA rank of the experts is {rank}, and the server rejects any above {flags.max_expert_rank}.",
            Remedy("Start the server without --max-expert-lora-rank."),
        )
    if needs_embedding_flag(check.target, check) and not flags.embedding_modules and flags.target_modules is None:
        yield Problem(
            "The adapter has LoRA on the embeddings or on lm_head, which the server ignores.",
            Remedy("Start the server with --enable-lora-embedding-modules."),
        )
    towers = layers.nonzero("tower")
    if flags.language_model_only and not towers and (unknown := _only_in_towers(layers)):
        yield Problem(
            "The server does not load the vision or audio encoder. It rejects the adapter for its LoRA weights there, "
            "although they are all zero.",
            Remedy("A server without --language-model-only accepts them.", Fix(Conversion.DROP_ZERO)),
            keys_of(unknown),
        )
    if towers and (not flags.towers or flags.language_model_only):
        yield Problem(
            "The adapter has LoRA on a vision or audio encoder, which the server ignores.",
            Remedy("Start the server with --enable-tower-connector-lora, and without --language-model-only."),
            keys_of(placed.pair for placed in towers),
        )
    if layers.has_other_expert_layout and not flags.mixed_experts:
        yield Problem(
            f"The LoRA weights of the experts are {'fused' if layers.has_fused_experts else 'stored per expert'}, "
            "which the server rejects.",
            Remedy("A server with --enable-mixed-moe-lora-format accepts them.", Fix(Conversion.EXPERT_LAYOUT)),
        )
    dtype = flags.dtype if flags.lora_dtype == "auto" else flags.lora_dtype
    in_float16 = dtype == "float16" or (dtype == "auto" and needs_bfloat16(check))
    if in_float16 and (large := check.adapter.beyond_float16):
        yield Problem(
            f"Values in {some([keys.short(key) for key in large])} overflow float16, so the server gives NaN.",
            Remedy("A server with --dtype bfloat16 accepts them.", Fix(Conversion.REBALANCE)),
            large,
        )


def _only_in_towers(layers: LayerMap) -> list[LoraPair]:
    """The modules whose last name part no layer of the language model has."""
    known = {name.rpartition(".")[2] for name in (layers.layout.modules.get("applied", ()) if layers.layout else ())}
    towers = (p for p in layers.placements if p.support in ("tower", "ignored") and keys.is_tower(p.served_name))
    return [each.pair for each in towers if each.served_name.rpartition(".")[2] not in known]


def _expert_ranks(check: CheckInput[VllmTarget]) -> set[int]:
    return {check.config.rank(placed.pair.module) for placed in check.layers.on_experts}


@rules.rule("error")
def excluded_module(check: CheckInput[VllmTarget]) -> Problems:
    """The server's `--lora-target-modules` leaves out a layer that the adapter changes. vLLM applies only the rest."""
    flags, layout = check.target.flags, check.layers.layout
    if flags is None or flags.target_modules is None or layout is None:
        return
    left_out = defaultdict(list)
    for placed in (p for kind in ("applied", "embedding", "tower", "experts") for p in check.layers.nonzero(kind)):
        parent, _, leaf = (keys.expert_layer(placed.served_name) or placed.served_name).rpartition(".")
        layer, parts = next(((name, parts) for name, parts in layout.packed.items() if leaf in parts), (leaf, []))
        names = [layer, f"{parent}.{layer}".lstrip("."), *parts] if check.target.targets_packed_parts else [layer]
        if set(flags.target_modules).isdisjoint(names):
            left_out[layer].append(placed.pair)
    if left_out:
        yield Problem(
            f"--lora-target-modules leaves out {some(list(left_out))}, so the server ignores the adapter's LoRA there.",
            Remedy(f"Add {' '.join(left_out)} to --lora-target-modules, or start the server without that flag."),
            keys_of(pair for pairs in left_out.values() for pair in pairs),
        )


@rules.rule("error", unless=["invalid-flag"])
def uneven_sharding(check: CheckInput[VllmTarget]) -> Problems:
    """Under `--fully-sharded-loras`, a rank or a layer's width is not divisible by the number of GPUs. vLLM fails.

    Plain tensor parallelism puts no limit on an adapter.
    """
    flags = check.target.flags
    if flags is None or not flags.fully_sharded or (gpus := flags.tensor_parallel) == 1:
        return
    remedy = Remedy("Start the server without --fully-sharded-loras.")
    modules = check.base.modules if check.base else {}
    sizes = [
        ("--max-lora-rank", flags.max_lora_rank),
        *(("The LoRA rank of the experts", rank) for rank in sorted(_expert_ranks(check))),
        *(("The hidden size", s[0]) for n, s in modules.items() if n.endswith("o_proj") and isinstance(s, tuple)),
    ]
    if flags.expert_parallel and check.layers.base_experts:
        yield Problem("vLLM fails with both --fully-sharded-loras and --enable-expert-parallel.", remedy)
    elif uneven := next(((name, size) for name, size in sizes if size % gpus), None):
        yield Problem(f"{uneven[0]} is {uneven[1]}, which is not divisible by {gpus} GPUs, so vLLM fails.", remedy)
