"""Can the server be set up for the adapter, or is the given one set up for it?"""

from collections.abc import Iterator

from servable_lora.model import keys
from servable_lora.rules.case import Case
from servable_lora.rules.core import Family, Problem
from servable_lora.rules.features import MERGE
from servable_lora.target.facts import nearest_known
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


@rules.rule("error", unless=["rank-too-high", "non-finite"])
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
    if needs.embedding_flag and not flags.embedding_modules and "--lora-target-modules" not in flags.unmodelled:
        yield Problem(
            "The adapter has LoRA on the embeddings or lm_head, which the server ignores.",
            "Start it with --enable-lora-embedding-modules.",
        )
    may_be_float16 = flags.dtype in ("float16", "half") or (flags.dtype == "auto" and needs.bfloat16)
    if case.beyond_float16 and may_be_float16:
        yield Problem(
            f"Values in {some([keys.short(key) for key in case.beyond_float16])} overflow float16, and give NaN.",
            "Start the server with --dtype bfloat16.",
            case.beyond_float16,
        )


@rules.rule("unchecked")
def unchecked_flag(case: Case) -> Iterator[Problem]:
    """The server has a flag that can change which tensors are applied, and whose effect is not checked."""
    if case.target.flags and (flags := case.target.flags.unmodelled):
        yield Problem(
            f"The effect of {some(flags)} on the adapter was not checked.",
            "Compare the served model's output with the trained model's, or verify for a server without it.",
        )


@rules.rule("warning")
def newer_version(case: Case) -> Iterator[Problem]:
    """The target is a later minor release than any on record, so the verdict is the one for the nearest earlier one."""
    known = nearest_known(case.target.version)
    if known and known.release[:2] != case.target.version.release[:2]:
        yield Problem(
            f"{case.target} is not on record, so the adapter was judged for {known}.",
            "Upgrade servable-lora.",
        )
