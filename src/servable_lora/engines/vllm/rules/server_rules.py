"""Does the given server start with LoRA, and on the model that was trained on?"""

import json
from collections import Counter

from servable_lora.artifacts import keys, model_config
from servable_lora.engines.vllm import command, pooling_flags
from servable_lora.engines.vllm.behaviour import Vllm
from servable_lora.engines.vllm.flag_classes import FlagClass
from servable_lora.engines.vllm.flags import ServerFlags
from servable_lora.engines.vllm.records import Condition
from servable_lora.rules import CheckOn, Problem, Problems, Remedy, RuleGroup, Topic, run_rules, start_rules
from servable_lora.rules.overrides import compare_overrides
from servable_lora.text import shell_command, some

rules = RuleGroup("The vLLM server", Topic.SERVER, needs_config=False)

# The models that split tokens between the GPUs of a tensor-parallel group (`use_sequence_parallel_moe` in models/).
_SEQUENCE_PARALLEL = ("Qwen3", "Deepseek", "Glm4MoeLite", "GptOss", "Llama4", "GraniteMoe", "NemotronH")
_WITHOUT_CALIBRATION = ("fp8", "bitsandbytes", "experts_int8", "mxfp8")


def _flags(check: CheckOn[Vllm]) -> ServerFlags | None:
    return check.engine.flags if start_rules.has_something_to_serve(check) else None


@rules.rule("error", server_setting=True)
def duplicate_name(check: CheckOn[Vllm]) -> Problems:
    """The server has two models of one name, in `--lora-modules` or `--served-model-name`. Requests reach only one."""
    flags = _flags(check)
    if flags is None:
        return

    uses_by_name = Counter(name for name, _ in set(flags.served_names))
    for name, uses in sorted(uses_by_name.items()):
        if uses > 1:
            yield Problem(
                f"The server has {uses} models named {name}, and only one of them answers.",
                Remedy("Give each entry of --lora-modules a name of its own."),
            )


@rules.rule("error", unless=["invalid-flag"], server_setting=True)
def unsupported_dtype(check: CheckOn[Vllm]) -> Problems:
    """vLLM's LoRA kernels for GPUs need the model and the adapter in the same 16-bit type, and fail on an assertion.

    A CPU build has no such limit. `--vllm-python`, a smoke test, or a version such as `0.32.0+cpu` shows one.
    """
    flags = _flags(check)
    if flags is None or not flags.enable_lora or check.facts.is_merged or check.engine.is_cpu_build:
        return

    dtype = flags.dtype
    if dtype == "auto":
        base_is_float16 = check.base is not None and check.base.dtype == "float16"
        dtype = "float16" if base_is_float16 else "bfloat16"

    on_a_cpu = "If the server is a CPU build of vLLM, pass its Python with --vllm-python."
    if dtype == "float32":
        yield Problem(
            "With --dtype float32, vLLM's LoRA kernels for GPUs fail: they accept only 16-bit types.",
            Remedy(f"Start the server with --dtype bfloat16. {on_a_cpu}"),
        )
    elif check.base and flags.lora_dtype not in ("auto", dtype):
        yield Problem(
            f"--lora-dtype is {flags.lora_dtype} and the model runs in {dtype}, so vLLM's LoRA kernels for GPUs fail.",
            Remedy(f"Start the server without --lora-dtype. {on_a_cpu}"),
        )


def _wraps_experts(check: CheckOn[Vllm], flags: ServerFlags) -> bool:
    """Whether vLLM prepares the experts for LoRA. It does so even if no adapter has LoRA there."""
    if not flags.enable_lora or check.facts.is_merged:
        return False
    if check.base is None or not check.base.experts:
        return False
    return flags.target_modules is None or any("experts" in name for name in flags.target_modules)


def _splits_experts(flags: ServerFlags) -> bool:
    return flags.expert_parallel and flags.tensor_parallel * flags.data_parallel > 1


def _splits_tokens(flags: ServerFlags) -> bool:
    return flags.expert_parallel and min(flags.tensor_parallel, flags.data_parallel) > 1


@rules.rule("error", unless=["unsupported-architecture", "invalid-flag"], server_setting=True)
def unsupported_expert_flags(check: CheckOn[Vllm]) -> Problems:
    """On a mixture-of-experts model, vLLM does not start with both LoRA and these flags, whatever the adapter holds."""
    flags = _flags(check)
    if flags is None or not _wraps_experts(check, flags):
        return

    culprit = _unsupported_expert_flag(check, flags)
    if culprit:
        yield Problem(
            f"With --enable-lora, {check.engine} does not start on this model with {culprit}.",
            Remedy("Start the server without that."),
        )


def _unsupported_expert_flag(check: CheckOn[Vllm], flags: ServerFlags) -> str | None:
    """Return the flag that does not work with LoRA on the experts, as a message names it, or None if all work."""
    moe_backend = flags.value("--moe-backend") or ""
    if "mega" in moe_backend or "moe_ep" in moe_backend:  # config/lora.py
        return f"--moe-backend {moe_backend}"

    # The other limits are in lora/layers/fused_moe.py.
    if not _splits_experts(flags):
        return None
    if not check.engine.splits_expert_lora:
        return "--enable-expert-parallel"

    all2all_backend = flags.value("--all2all-backend")
    if all2all_backend not in (None, "auto", "allgather_reducescatter"):
        return f"--all2all-backend {all2all_backend}"

    is_sequence_parallel = check.base is not None and (check.base.architecture or "").startswith(_SEQUENCE_PARALLEL)
    if _splits_tokens(flags) and is_sequence_parallel:
        return "--enable-expert-parallel together with both tensor and data parallelism"
    return None


@rules.part_of(start_rules.invalid_flag)
def invalid_flag(check: CheckOn[Vllm]) -> Problems:
    """What vLLM refuses only together with LoRA was recorded from the argument checks of each release."""
    flags = _flags(check)
    if flags is None or check.base is None:
        return

    conditions = _conditions(check, flags)
    if flags.expert_parallel and "experts" not in conditions and check.base.has_all_shapes:
        yield Problem(
            f"{check.engine} does not start with --enable-expert-parallel on a model without experts.",
            Remedy("Start the server without that flag."),
        )
    if not flags.enable_lora or check.facts.is_merged:
        return

    for refusal in check.engine.refusals:
        if flags.includes(*refusal.option) and conditions.issuperset(refusal.when):
            yield Problem(
                f"{check.engine} does not start with these flags. Its own check says: {refusal.message}",
                Remedy(f"Start the server without {' '.join(refusal.option)}."),
            )


def _conditions(check: CheckOn[Vllm], flags: ServerFlags) -> set[Condition]:
    assert check.base is not None
    prepares_lm_head = flags.embedding_modules
    if flags.target_modules is not None:
        prepares_lm_head = any("lm_head" in name for name in flags.target_modules)

    holds: dict[Condition, bool] = {
        "experts": bool(check.base.experts),
        "multimodal": any(keys.is_tower(module) for module in check.base.modules),
        "lm_head": prepares_lm_head,
        "lm_head_in_targets": flags.target_modules is None or prepares_lm_head,
        "towers": flags.towers,
        "tensor_parallel": flags.tensor_parallel > 1,
        "data_parallel": flags.data_parallel > 1,
        "expert_parallel": flags.expert_parallel,
    }
    return {condition for condition, is_true in holds.items() if is_true}


@rules.part_of(start_rules.missing_override)
def missing_override(check: CheckOn[Vllm]) -> Problems:
    yield from start_rules.overrides_lacking(check, check.facts.config_overrides)


@rules.rule("note")
def config_override(check: CheckOn[Vllm]) -> Problems:
    """Training changed the model's config as it loaded it, for example its RoPE scaling. vLLM reads the saved one."""
    if check.engine.flags is None and check.facts.config_overrides:
        flag = shell_command(["--hf-overrides", json.dumps(check.facts.config_overrides)])
        names = list(model_config.settings(check.facts.config_overrides))
        yield Problem(
            f"Training used another {some(names)} than the base model's config.json has.",
            Remedy(f"The serve command includes {flag}, which applies to every model on that server."),
        )


@rules.part_of(run_rules.image_settings)
def image_settings(check: CheckOn[Vllm]) -> Problems:
    if check.engine.flags is None and check.facts.image_arguments:
        flag = shell_command(command.image_flags(check))
        yield Problem(
            "Training made another number of tokens of an image than the base model's processor does by default.",
            Remedy(f"The serve command includes {flag}, which applies to every model on that server."),
        )


@rules.part_of(run_rules.other_image_tokens)
def other_image_tokens(check: CheckOn[Vllm]) -> Problems:
    flags = _flags(check)
    if flags and not check.facts.image_arguments.items() <= flags.processor_arguments.items():
        yield Problem(
            "The server's processor has other settings for the size of an image than training's had.",
            Remedy(f"Start the server with {shell_command(command.image_flags(check))}."),
        )


@rules.part_of(start_rules.unchecked_flag)
def unchecked_flag(check: CheckOn[Vllm]) -> Problems:
    flags = _flags(check)
    if flags:
        names = _unchecked_by_class(check, flags) + _unchecked_by_value(check, flags)
        yield from start_rules.effect_not_checked(check, flags, names)


def _unchecked_by_class(check: CheckOn[Vllm], flags: ServerFlags) -> list[str]:
    """Return the given flags that can affect this adapter, and that no rule reads."""
    classes = [FlagClass.UNCHECKED]
    if _wraps_experts(check, flags):
        classes.append(FlagClass.UNCHECKED_FOR_EXPERTS)
    if any(keys.is_tower(pair.module) for pair in check.adapter.pairs):
        classes.append(FlagClass.UNCHECKED_FOR_TOWERS)
    modelled = ["--mm-processor-kwargs"] if _was_trained_on_images(check) else []
    modelled += pooling_flags.modelled(flags, check)
    return [name for name in flags.of_class(*classes) if name not in modelled]


def _was_trained_on_images(check: CheckOn[Vllm]) -> bool:
    return check.facts.training is not None and check.facts.training.images is not None


def _unchecked_by_value(check: CheckOn[Vllm], flags: ServerFlags) -> list[str]:
    """Return the given flags that the rules read, but whose effect with this value they do not know."""
    names = []

    architecture = check.engine.architecture(check.base)
    default_backend = "vllm"
    if architecture and architecture.transformers_backend:
        default_backend = "transformers"
    if flags.model_impl not in ("auto", default_backend):
        names.append("--model-impl")

    if compare_overrides(check, flags.overrides).further:
        names.append("--hf-overrides")
    if _was_trained_on_images(check) and flags.processor_arguments.keys() - check.facts.image_arguments.keys():
        names.append("--mm-processor-kwargs")
    if _wraps_experts(check, flags) and _splits_tokens(flags):
        names.append("--enable-expert-parallel")
    if flags.quantization and not _is_checked_quantization(check, flags.quantization):
        names.append(f"--quantization {flags.quantization}")
    return names


def _is_checked_quantization(check: CheckOn[Vllm], method: str) -> bool:
    """Whether this is the base model's own method or, if it is not quantized, a method that needs no calibration."""
    if check.base and check.base.quantization:
        return method.startswith(check.base.quantization)
    return method in _WITHOUT_CALIBRATION
