"""Does the given server start with LoRA, and on the model that was trained on?"""

import json
import os
from collections import Counter

from servable_lora.artifacts import keys, model_config
from servable_lora.engines import start_rules
from servable_lora.engines.overrides import compare_overrides
from servable_lora.engines.vllm import pooling_flags
from servable_lora.engines.vllm.behaviour import VllmTarget
from servable_lora.engines.vllm.flag_classes import FlagClass
from servable_lora.engines.vllm.flags import ServerFlags
from servable_lora.rules import CheckInput, Problem, Problems, Remedy, RuleGroup
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import shell_command, some

rules = RuleGroup("The vLLM server", needs_config=False)

# The models that split tokens between the GPUs of a tensor-parallel group (`use_sequence_parallel_moe` in models/).
_SEQUENCE_PARALLEL = ("Qwen3", "Deepseek", "Glm4MoeLite", "GptOss", "Llama4", "GraniteMoe", "NemotronH")
_WITHOUT_CALIBRATION = ("fp8", "bitsandbytes", "experts_int8", "mxfp8")


def _flags(check: CheckInput[VllmTarget]) -> ServerFlags | None:
    """Return the given server's flags, or None if there are none, or no adapter or merged model to check them for."""
    if check.adapter.config or check.is_merged:
        return check.target.flags
    return None


def _is_recorded(target: VllmTarget) -> bool:
    return target.known is not None and target.known.release[:2] == target.version.release[:2]


@rules.rule("error", server_setting=True)
def invalid_flag(check: CheckInput[VllmTarget]) -> Problems:
    """This version of vLLM does not start with the given flags: it lacks one, or does not accept its value."""
    flags = _flags(check)
    if flags is None:
        return

    reasons = []
    if _is_recorded(check.target):
        reasons += flags.rejected
    if flags.enable_lora and (flags.max_cpu_loras or flags.max_loras) < flags.max_loras:
        reasons.append("--max-cpu-loras is below --max-loras.")
    if flags.enable_lora and (flags.max_expert_rank or 0) > flags.max_lora_rank:
        reasons.append("--max-expert-lora-rank is above --max-lora-rank.")
    reasons += start_rules.uneven_splits(check, flags.tensor_parallel, vocabulary_padding=64)

    for reason in reasons:
        yield Problem(
            f"{check.target} does not start with these flags. {reason}",
            Remedy("Correct the flag. If the server has another version, pass that with --vllm."),
        )


@rules.rule("error", server_setting=True)
def duplicate_name(check: CheckInput[VllmTarget]) -> Problems:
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


@rules.rule("error", server_setting=True)
def dummy_weights(check: CheckInput[VllmTarget]) -> Problems:
    """`--load-format dummy` fills the model with random values, for benchmarks."""
    flags = _flags(check)
    if flags and flags.value("--load-format") == "dummy":
        yield Problem(
            "With --load-format dummy, the server uses random values instead of the base model's weights.",
            Remedy("Start the server without that flag."),
        )


@rules.rule("error", unless=["invalid-flag"], server_setting=True)
def unsupported_dtype(check: CheckInput[VllmTarget]) -> Problems:
    """vLLM's LoRA kernels for GPUs need the model and the adapter in the same 16-bit type, and fail on an assertion.

    A CPU build has no such limit. `--vllm-python`, a smoke test, or a version such as `0.32.0+cpu` shows one.
    """
    flags = _flags(check)
    if flags is None or not flags.enable_lora or check.is_merged or check.target.is_cpu_build:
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


def _wraps_experts(check: CheckInput[VllmTarget], flags: ServerFlags) -> bool:
    """Whether vLLM prepares the experts for LoRA. It does so even if no adapter has LoRA there."""
    if not flags.enable_lora or check.is_merged:
        return False
    if check.base is None or not check.base.experts:
        return False
    return flags.target_modules is None or any("experts" in name for name in flags.target_modules)


def _splits_experts(flags: ServerFlags) -> bool:
    return flags.expert_parallel and flags.tensor_parallel * flags.data_parallel > 1


def _splits_tokens(flags: ServerFlags) -> bool:
    return flags.expert_parallel and min(flags.tensor_parallel, flags.data_parallel) > 1


@rules.rule("error", unless=["unsupported-architecture", "invalid-flag"], server_setting=True)
def unsupported_expert_flags(check: CheckInput[VllmTarget]) -> Problems:
    """On a mixture-of-experts model, vLLM does not start with both LoRA and these flags, whatever the adapter holds."""
    flags = _flags(check)
    if flags is None or not _wraps_experts(check, flags):
        return

    culprit = _unsupported_expert_flag(check, flags)
    if culprit:
        yield Problem(
            f"With --enable-lora, {check.target} does not start on this model with {culprit}.",
            Remedy("Start the server without that."),
        )


def _unsupported_expert_flag(check: CheckInput[VllmTarget], flags: ServerFlags) -> str | None:
    """Return the flag that does not work with LoRA on the experts, as a message names it, or None if all work."""
    moe_backend = flags.value("--moe-backend") or ""
    if "mega" in moe_backend or "moe_ep" in moe_backend:  # config/lora.py
        return f"--moe-backend {moe_backend}"

    # The other limits are in lora/layers/fused_moe.py.
    if not _splits_experts(flags):
        return None
    if not check.target.splits_expert_lora:
        return "--enable-expert-parallel"

    all2all_backend = flags.value("--all2all-backend")
    if all2all_backend not in (None, "auto", "allgather_reducescatter"):
        return f"--all2all-backend {all2all_backend}"

    is_sequence_parallel = check.base is not None and (check.base.architecture or "").startswith(_SEQUENCE_PARALLEL)
    if _splits_tokens(flags) and is_sequence_parallel:
        return "--enable-expert-parallel together with both tensor and data parallelism"
    return None


@rules.rule("error", server_setting=True)
def missing_override(check: CheckInput[VllmTarget]) -> Problems:
    """Training changed the model's config as it loaded it, for example its RoPE scaling, and the server does not."""
    flags = _flags(check)
    if flags is None:
        return

    missing, _ = compare_overrides(check, flags.hf_overrides)
    if missing:
        flag = shell_command(["--hf-overrides", json.dumps(check.config_overrides)])
        yield Problem(
            f"Training used another {some(missing)} than the server will, so the model computes something else.",
            Remedy(f"Start the server with {flag}."),
        )


@rules.rule("note")
def config_override(check: CheckInput[VllmTarget]) -> Problems:
    """Training changed the model's config as it loaded it, for example its RoPE scaling. vLLM reads the saved one."""
    if check.target.flags is None and check.config_overrides:
        flag = shell_command(["--hf-overrides", json.dumps(check.config_overrides)])
        names = list(model_config.settings(check.config_overrides))
        yield Problem(
            f"Training used another {some(names)} than the base model's config.json has.",
            Remedy(f"The serve command includes {flag}, which applies to every model on that server."),
        )


@rules.rule("unchecked", settled_by_parity=True)
def unchecked_override(check: CheckInput[VllmTarget]) -> Problems:
    """Training changed the model's config in a way that `--hf-overrides` is not known to reproduce."""
    settings = model_config.settings(check.config_overrides)
    unchecked = set(settings)
    rope_type = settings.get(model_config.ROPE, {}).get("rope_type")
    if check.target.reads_rope_parameters and rope_type in ("default", "linear", "yarn", "llama3"):
        unchecked -= {model_config.ROPE, model_config.LENGTH}

    if unchecked:
        message = f"It is not known whether {check.target} follows {some(sorted(unchecked))} as training did."
        yield Problem(message, Remedy(RUN_SMOKE_TEST))


@rules.rule("error")
def rounded_update(check: CheckInput[VllmTarget]) -> Problems:
    """Merging rounded away more than a tenth of the update, or the server will, as it loads the weights in 16 bits."""
    flags = check.target.flags
    yield from start_rules.lost_to_rounding(check, flags.dtype if flags else None)


@rules.rule("unchecked", unless=["dummy-weights", "invalid-flag", "unsupported-expert-flags"], settled_by_parity=True)
def unchecked_flag(check: CheckInput[VllmTarget]) -> Problems:
    """The server has a flag that can change what is served, and whose effect is not checked."""
    flags = _flags(check)
    if flags is None:
        return

    names = _unchecked_by_class(check, flags) + _unchecked_by_value(check, flags)
    if names:
        advice = RUN_SMOKE_TEST
        if "--config" in names:
            advice = f"Pass a --config file that is on this machine. {RUN_SMOKE_TEST}"
        yield Problem(f"The effect of {some(names)} on the adapter was not checked.", Remedy(advice))

    if flags.rejected and not _is_recorded(check.target):
        yield Problem(
            f"The flags of {check.target} are not known, and the nearest known version does not accept these. "
            f"{flags.rejected[0]}",
            Remedy(RUN_SMOKE_TEST),
        )


def _unchecked_by_class(check: CheckInput[VllmTarget], flags: ServerFlags) -> list[str]:
    """Return the given flags that can affect this adapter, and that no rule reads."""
    classes = [FlagClass.UNCHECKED]
    if _wraps_experts(check, flags):
        classes.append(FlagClass.UNCHECKED_FOR_EXPERTS)
    if any(keys.is_tower(pair.module) for pair in check.adapter.pairs):
        classes.append(FlagClass.UNCHECKED_FOR_TOWERS)
    return [name for name in flags.of_class(*classes) if name not in pooling_flags.modelled(flags, check)]


def _unchecked_by_value(check: CheckInput[VllmTarget], flags: ServerFlags) -> list[str]:
    """Return the given flags that the rules read, but whose effect with this value they do not know."""
    base = check.base
    names = []

    architecture = check.target.architecture(base)
    default_backend = "vllm"
    if architecture and architecture.transformers_backend:
        default_backend = "transformers"
    if flags.model_impl not in ("auto", default_backend):
        names.append("--model-impl")

    _, further_overrides = compare_overrides(check, flags.hf_overrides)
    if further_overrides:
        names.append("--hf-overrides")
    if check.is_merged:
        names += [flag for flag in ("--tokenizer", "--chat-template") if flags.has(flag)]
    if _wraps_experts(check, flags) and _splits_tokens(flags):
        names.append("--enable-expert-parallel")
    if start_rules.other_revision(check, flags.revision):
        names.append(f"--revision {flags.revision}")
    if flags.quantization and not _is_checked_quantization(check, flags.quantization):
        names.append(f"--quantization {flags.quantization}")

    model = flags.value("--model")
    if model and base and base.id not in (model, os.path.abspath(model)):  # noqa: PTH100
        names.append(f"`model: {model}`")
    return names


def _is_checked_quantization(check: CheckInput[VllmTarget], method: str) -> bool:
    """Whether this is the base model's own method or, if it is not quantized, a method that needs no calibration."""
    if check.base and check.base.quantization:
        return method.startswith(check.base.quantization)
    return method in _WITHOUT_CALIBRATION
