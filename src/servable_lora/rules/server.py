"""Can the server be set up for the adapter, or is the given one set up for it?"""

from collections import defaultdict
from collections.abc import Iterator

from servable_lora.model import keys
from servable_lora.model.adapter import Pair
from servable_lora.model.sources import as_revision
from servable_lora.rules.case import Case, keys_of
from servable_lora.rules.core import Family, Problem
from servable_lora.rules.features import MERGE, SMOKE
from servable_lora.target.facts import KNOWN_VERSIONS
from servable_lora.target.flags import RANK_LIMITS
from servable_lora.text import some

rules = Family()


@rules.rule("error", irreparable=True)
def rank_too_high(case: Case) -> Iterator[Problem]:
    """The rank is above the highest `--max-lora-rank` that vLLM offers."""
    if case.needs.rank_limit is None:
        yield Problem(
            f"The rank is {case.needs.rank}, and vLLM serves at most {RANK_LIMITS[-1]}.",
            f"Train with a lower rank, or {MERGE}.",
        )


@rules.rule("error", unless=["rank-too-high", "non-finite", "expert-layout", "old-version"])
def missing_flag(case: Case) -> Iterator[Problem]:
    """The server given by `--vllm-args` lacks a flag that the adapter needs.

    Without `--vllm-args` this never fires: the printed command carries the flag.
    """
    flags, needs = case.target.flags, case.needs
    if flags is None:
        return
    if not flags.enable_lora:
        yield Problem("The server has LoRA switched off.", "Start it with --enable-lora.")
    if needs.rank > flags.max_lora_rank:
        yield Problem(
            f"The rank is {needs.rank}, and the server rejects any above {flags.max_lora_rank}.",
            f"Start it with --max-lora-rank {needs.rank_limit}.",
        )
    if flags.max_expert_rank and (rank := max(_expert_ranks(case), default=0)) > flags.max_expert_rank:
        yield Problem(
            f"The experts' rank is {rank}, and the server rejects any above {flags.max_expert_rank}.",
            "Start it without --max-expert-lora-rank.",
        )
    if needs.embedding_flag and not flags.embedding_modules and flags.target_modules is None:
        yield Problem(
            "The adapter has LoRA on the embeddings or lm_head, which the server ignores.",
            "Start it with --enable-lora-embedding-modules.",
        )
    if flags.language_model_only and not needs.tower_flag and (unknown := _only_in_towers(case)):
        yield Problem(
            "The server builds no tower, and so rejects the adapter's LoRA on one, although that is all zero.",
            "Start it without --language-model-only, or drop those tensors with `servable-lora fix`.",
            keys_of(unknown),
        )
    if needs.tower_flag and (not flags.towers or flags.language_model_only):
        yield Problem(
            "The adapter has LoRA on a vision or audio tower, which the server ignores.",
            "Start it with --enable-tower-connector-lora, and without --language-model-only.",
            keys_of(placed.pair for placed in case.placed("tower")),
        )
    if needs.mixed_experts and not flags.mixed_experts:
        yield Problem(
            f"The experts' LoRA is {'fused' if needs.fused_experts else 'per expert'}, which the server rejects.",
            "Start it with --enable-mixed-moe-lora-format.",
        )
    dtype = flags.dtype if flags.lora_dtype == "auto" else flags.lora_dtype
    if case.beyond_float16 and (dtype in ("float16", "half") or (dtype == "auto" and needs.bfloat16)):
        yield Problem(
            f"Values in {some([keys.short(key) for key in case.beyond_float16])} overflow float16, and give NaN.",
            "Start the server with --dtype bfloat16.",
            case.beyond_float16,
        )


def _only_in_towers(case: Case) -> list[Pair]:
    """The pairs whose last name part no layer of the language model has."""
    known = {name.rpartition(".")[2] for name in (case.layout.modules.get("applied", ()) if case.layout else ())}
    towers = (each for each in case.placements if each.fate in ("tower", "ignored") and keys.is_tower(each.served_name))
    return [each.pair for each in towers if each.served_name.rpartition(".")[2] not in known]


def _expert_ranks(case: Case) -> set[int]:
    return {case.config.rank(placed.pair.module) for placed in case.placements if placed.fate == "experts"}


@rules.rule("error")
def excluded_module(case: Case) -> Iterator[Problem]:
    """The server's `--lora-target-modules` leaves out a layer that the adapter changes. vLLM applies only the rest."""
    flags, layout = case.target.flags, case.layout
    if flags is None or flags.target_modules is None or layout is None:
        return
    left_out = defaultdict(list)
    for placed in (each for fate in ("applied", "embedding", "tower", "experts") for each in case.placed(fate)):
        parent, _, leaf = (keys.expert_layer(placed.served_name) or placed.served_name).rpartition(".")
        layer, parts = next(((name, parts) for name, parts in layout.packed.items() if leaf in parts), (leaf, []))
        names = [layer, f"{parent}.{layer}".lstrip("."), *parts] if case.target.targets_packed_parts else [layer]
        if set(flags.target_modules).isdisjoint(names):
            left_out[layer].append(placed.pair)
    if left_out:
        yield Problem(
            f"The server ignores the adapter's LoRA on {some(list(left_out))}.",
            f"Add {' '.join(left_out)} to --lora-target-modules, or start it without that flag.",
            keys_of(pair for pairs in left_out.values() for pair in pairs),
        )


@rules.rule("error")
def uneven_sharding(case: Case) -> Iterator[Problem]:
    """Under `--fully-sharded-loras`, a rank or a layer's width does not divide among the GPUs, and vLLM fails.

    Plain tensor parallelism puts no limit on an adapter.
    """
    flags = case.target.flags
    if flags is None or not flags.fully_sharded or (gpus := flags.tensor_parallel) == 1:
        return
    remedy = "Start the server without --fully-sharded-loras."
    modules = case.base.modules if case.base else {}
    sizes = [
        ("--max-lora-rank", flags.max_lora_rank),
        *(("the experts' rank", rank) for rank in sorted(_expert_ranks(case))),
        *(("the hidden size", s[0]) for n, s in modules.items() if n.endswith("o_proj") and isinstance(s, tuple)),
    ]
    if flags.expert_parallel and case.base_experts:
        yield Problem("vLLM cannot shard LoRA fully and spread the experts over the GPUs too.", remedy)
    elif uneven := next(((name, size) for name, size in sizes if size % gpus), None):
        yield Problem(f"{gpus} GPUs cannot share {uneven[0]}, {uneven[1]}, evenly.", remedy)


@rules.rule("error", unless=["unsupported-architecture"], irreparable=True)
def large_vocabulary(case: Case) -> Iterator[Problem]:
    """vLLM puts LoRA on the base's `lm_head`, and fails at start-up because the vocabulary is too large for that."""
    target, base, layout = case.target, case.base, case.layout
    if not (base and layout and (base.vocab_size or 0) > target.largest_vocabulary):
        return
    if target.flags and target.flags.target_modules is not None:
        wraps = "lm_head" in target.flags.target_modules
    else:
        switched_on = target.flags.embedding_modules if target.flags else case.needs.embedding_flag
        wraps = switched_on or not target.embeddings_need_flag
    if wraps and any(name.endswith("lm_head") for name in layout.modules.get("embedding", ())):
        yield Problem(
            f"The base has {base.vocab_size} tokens, and {target} starts with LoRA on at most "
            f"{target.largest_vocabulary}.",
            f"Start it with --lora-target-modules and leave lm_head out of the list, or {MERGE}.",
        )


@rules.rule("unchecked")
def unchecked_flag(case: Case) -> Iterator[Problem]:
    """The server has a flag that can change which tensors are applied, and whose effect is not checked."""
    if (flags := case.target.flags) is None:
        return
    default = "transformers" if case.architecture and case.architecture.transformers_backend else "vllm"
    names = [name for name in flags.unmodelled if name != "--model-impl" or flags.model_impl != default]
    named = case.adapter.config and as_revision(case.adapter.config.revision)
    trained = case.base.revision if case.base and (case.training or named) and not case.is_merged else None
    if trained and flags.revision and flags.revision != named and not trained.startswith(flags.revision):
        names.append(f"--revision {flags.revision}")
    if names:
        yield Problem(
            f"The effect of {some(names)} on the adapter was not checked.",
            SMOKE,
        )


@rules.rule("warning")
def newer_version(case: Case) -> Iterator[Problem]:
    """The target's minor release is not on record, so the verdict is for the nearest earlier release that is."""
    known = case.target.known
    if known and known.release[:2] != case.target.version.release[:2]:
        yield Problem(
            f"{case.target} is not on record, so the adapter was judged for {known}.",
            "Upgrade servable-lora." if known == KNOWN_VERSIONS[-1] else "Try the adapter on that server.",
        )
