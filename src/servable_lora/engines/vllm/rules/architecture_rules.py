"""Can vLLM apply LoRA to this base model?"""

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import keys_of
from servable_lora.engines.vllm.behaviour import Vllm
from servable_lora.engines.vllm.command import needs_embedding_flag
from servable_lora.rules import MERGE, CheckOn, Problem, Problems, Remedy, RuleGroup, Topic
from servable_lora.rules.module_rules import NO_TEXT_LORA, among_modules
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST

rules = RuleGroup("Architectures in vLLM", Topic.ARCHITECTURE)

_LATENT_SIZES = (320, 512, 576)  # model_executor/layers/attention/mla_attention.py


@rules.rule("error", stops_preflight=True)
def unsupported_architecture(check: CheckOn[Vllm]) -> Problems:
    """vLLM runs this architecture, but without LoRA: `--enable-lora` fails at start-up."""
    if check.base is None:
        return
    architecture = check.engine.architecture(check.base)
    if architecture and architecture.lora is False:
        yield Problem(
            f"{check.engine} has no LoRA support for {check.base.architecture}, and does not start with --enable-lora.",
            Remedy("Choose another base model.", MERGE),
        )


@rules.rule("unchecked", needs_config=False)
def unknown_model(check: CheckOn[Vllm]) -> Problems:
    """After `fix --merge`: servable-lora does not know whether this version of vLLM runs the model's architecture."""
    if check.facts.is_merged and check.base and check.engine.architecture(check.base) is None:
        yield Problem(
            f"servable-lora does not know whether {check.engine} runs {check.base.architecture}.",
            Remedy("Start vLLM on the merged model to find out."),
        )


@rules.rule("error", unless=["unsupported-architecture"], stops_preflight=True)
def large_vocabulary(check: CheckOn[Vllm]) -> Problems:
    """vLLM prepares `lm_head` for LoRA, and fails at start-up because the vocabulary is too large for that."""
    engine = check.engine
    base = check.base
    layout = check.layers.layout
    if base is None or layout is None:
        return

    limit = 258_048 if engine.allows_larger_vocabulary else 257_024
    if (base.vocab_size or 0) <= limit:
        return

    if _wraps_lm_head(check) and any(name.endswith("lm_head") for name in layout.modules.get("embedding", ())):
        yield Problem(
            f"The base model has {base.vocab_size} tokens. With LoRA on lm_head, {engine} does not start on more "
            f"than {limit}.",
            Remedy("Start the server with --lora-target-modules, and leave lm_head out of the list.", MERGE),
        )


def _wraps_lm_head(check: CheckOn[Vllm]) -> bool:
    """Whether the server's flags make vLLM prepare `lm_head` for LoRA, on a model that supports it there."""
    engine = check.engine
    if engine.flags and engine.flags.target_modules is not None:
        return "lm_head" in engine.flags.target_modules
    if not engine.embeddings_need_flag:
        return True
    if engine.flags:
        return engine.flags.embedding_modules
    return needs_embedding_flag(engine, check)


@rules.rule("error", unless=NO_TEXT_LORA, stops_preflight=True)
def shared_key_value(check: CheckOn[Vllm]) -> Problems:
    """The adapter is on a `k_proj` that also gives its layer's values, as in Gemma 4 with `attention_k_eq_v`.

    Before 0.34, vLLM copies the base weights of `k_proj` to the values, but applies its LoRA to the keys alone.
    """
    if check.engine.shares_key_lora_with_values:
        return
    if check.base is None or not check.base.settings.get("attention_k_eq_v"):
        return

    pairs = []
    for placed in check.layers.nonzero("applied"):
        is_on_keys = placed.in_base and placed.served_name.endswith("k_proj")
        if is_on_keys and placed.served_name.replace("k_proj", "v_proj") not in check.layers.base_modules:
            pairs.append(placed.pair)

    if pairs:
        yield Problem(
            f"{among_modules(check, pairs)} give both the keys and the values of their layer (attention_k_eq_v). "
            f"{check.engine} applies their LoRA only to the keys.",
            Remedy("Serve it with vLLM 0.34 or later, or train again without k_proj in target_modules.", MERGE),
            keys_of(pairs),
        )


@rules.rule("error", unless=NO_TEXT_LORA, stops_preflight=True)
def reordered_rows(check: CheckOn[Vllm]) -> Problems:
    """As it loads Llama 4, vLLM reorders the rows of `q_proj` and `k_proj`. It does not reorder their LoRA weights."""
    if check.layers.layout is None or check.base is None:
        return
    if not (check.base.architecture or "").startswith("Llama4"):
        return

    pairs = []
    for placed in check.layers.placements:
        has_unknown_effect = placed.in_base and placed.support is None and not placed.zero
        if not has_unknown_effect or keys.is_tower(placed.served_name):
            continue
        if placed.pair.module.endswith((".q_proj", ".k_proj")):
            pairs.append(placed.pair)

    if pairs:
        yield Problem(
            f"{check.engine} applies the LoRA of {among_modules(check, pairs)} to the wrong rows of their layers.",
            Remedy("To serve an adapter, train again without q_proj and k_proj in target_modules.", MERGE),
            keys_of(pairs),
        )


@rules.rule("unchecked", unless=NO_TEXT_LORA, settled_by_parity=True)
def unusual_latent_size(check: CheckOn[Vllm]) -> Problems:
    """The model's latent attention has a size that vLLM's kernels lack, and it runs on the Transformers back end.

    vLLM then falls back on full attention, in which its LoRA kernel for `kv_b_proj` writes outside its buffer.
    """
    architecture = check.engine.architecture(check.base)
    if check.base is None or architecture is None or not architecture.transformers_backend:
        return

    latent = check.base.settings.get("kv_lora_rank")
    rotary = check.base.settings.get("qk_rope_head_dim")
    if not isinstance(latent, int) or not isinstance(rotary, int):
        return

    size = latent + rotary
    if size not in _LATENT_SIZES:
        yield Problem(
            f"The base model's latent attention has the size {size}, on which {check.engine} can crash with LoRA.",
            Remedy(RUN_SMOKE_TEST),
        )


@rules.rule("warning", unless=[*NO_TEXT_LORA, "missing-flag"])
def tower_lora(check: CheckOn[Vllm]) -> Problems:
    """The adapter changes a vision or audio encoder, or its connector. vLLM's support for that is experimental.

    Without `--enable-tower-connector-lora`, vLLM ignores that part. If it is all zero, no flag is needed.
    """
    pairs = [placed.pair for placed in check.layers.nonzero("tower")]
    if pairs:
        yield Problem(
            f"{among_modules(check, pairs)} are in a vision or audio encoder, or in its connector. vLLM applies them "
            "only with --enable-tower-connector-lora, which is experimental.",
            Remedy("Compare the served model's answers about an image or a sound with the trained model's."),
            keys_of(pairs),
        )
