"""Asking vLLM's own argument checks which flags it refuses together with LoRA.

They run without a GPU here, and some of them refuse that. So a refusal counts only if it goes away with LoRA.
"""

import copy
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

# What else a refusal may depend on. `Condition` in `records.py` has the same names.
_FLAGS_BY_CONDITION = {
    "lm_head": ["--enable-lora-embedding-modules"],
    "towers": ["--enable-tower-connector-lora"],
    "tensor_parallel": ["--tensor-parallel-size", "2"],
    "data_parallel": ["--data-parallel-size", "2"],
    "expert_parallel": ["--enable-expert-parallel"],
}
# The words with which to try a flag that takes a number, or needs another flag.
_COMPANIONS = {
    "--data-parallel-rank": ["0"],
    "--data-parallel-external-lb": ["--data-parallel-rank", "0"],
    "--data-parallel-hybrid-lb": ["--data-parallel-size-local", "1"],
    "--max-cpu-loras": ["2"],
}
_NOT_TRIED = ("--enable-lora", "--max-lora-rank", "--log-level", "--collect-detailed-traces")
_CONFIG_CLASSES = {  # by whether the model has experts, and whether it is multimodal
    (False, False): ("Qwen3Config", "Qwen3ForCausalLM"),
    (True, False): ("Qwen3MoeConfig", "Qwen3MoeForCausalLM"),
    (False, True): ("Qwen3VLConfig", "Qwen3VLForConditionalGeneration"),
    (True, True): ("Qwen3VLMoeConfig", "Qwen3VLMoeForConditionalGeneration"),
}


@functools.cache
def parser() -> Any:
    from vllm.entrypoints.cli import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return serve.make_arg_parser(FlexibleArgumentParser())


def refusal(model: str, flags: Sequence[str]) -> str | None:
    """Return why vLLM refuses these flags, if it accepts them with LoRA switched off."""
    error = _error(model, flags, with_lora=True)
    if error and not _error(model, flags, with_lora=False):
        return error
    return None


def _error(model: str, flags: Sequence[str], *, with_lora: bool) -> str | None:
    from vllm.engine.arg_utils import AsyncEngineArgs

    try:
        with mock.patch.dict(os.environ):  # some flags set variables
            arguments = parser().parse_args(["--model", model, "--skip-tokenizer-init", *flags])
            arguments = copy.deepcopy(arguments)  # vLLM changes the objects that are the parser's defaults
            if not with_lora:
                arguments.enable_lora = False
                arguments.enable_tower_connector_lora = False
            AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    except (Exception, SystemExit) as error:
        details = getattr(error, "errors", None)  # pydantic's
        text = details()[0]["msg"].removeprefix("Value error, ") if details else str(error)
        return " ".join(text.split()) or type(error).__name__
    return None


def refused_with_lora(known_flags: Mapping[str, Mapping[str, Any]], folder: Path) -> list[dict[str, Any]]:
    """Try each switch and each choice with LoRA, and return those that are refused, as `Refusal` describes them."""
    models = _save_configs(folder)

    def server(conditions: Sequence[str], option: Sequence[str]) -> tuple[str, list[str]]:
        flags = ["--enable-lora", "--dtype", "bfloat16", "--max-model-len", "64"]
        for condition in conditions:
            flags += _FLAGS_BY_CONDITION.get(condition, [])
        if "lm_head_in_targets" not in conditions and "--lora-target-modules" in known_flags:
            flags += ["--lora-target-modules", "o_proj"]
        flags += [*option, *_COMPANIONS.get(option[0], [])]
        return models["experts" in conditions, "multimodal" in conditions], flags

    everything = [name for name, flags in _FLAGS_BY_CONDITION.items() if flags[0] in known_flags]
    everything += ["lm_head_in_targets", "experts", "multimodal"]

    model, flags = server(everything, ["--enforce-eager"])
    error = _error(model, flags, with_lora=True)
    if error:
        raise ValueError(f"vLLM refuses the flags with which the others are tried: {error}")

    refusals = []
    for option in _options(known_flags):
        message = refusal(*server(everything, option))
        if message is None:
            continue
        needed = list(everything)
        for condition in everything:
            fewer = [name for name in needed if name != condition]
            if _error(*server(fewer, option), with_lora=True) == message:
                needed = fewer
        refusals.append({"option": option, "when": needed, "message": message})
    return refusals


def _options(known_flags: Mapping[str, Mapping[str, Any]]) -> Iterator[list[str]]:
    """Yield each of the engine's switches, each flag with each of its choices, and the switches for compilation."""
    from vllm.config import CompilationConfig
    from vllm.engine.arg_utils import AsyncEngineArgs

    for name, flag in known_flags.items():
        field = name.removeprefix("--").replace("-", "_")
        if field not in AsyncEngineArgs.__dataclass_fields__ or name in _NOT_TRIED:
            continue
        if flag.get("takes") == "0" or name in _COMPANIONS:
            yield [name]
        for choice in flag.get("choices", ()):
            if choice != "None":
                yield [name, choice]

    for name, definition in CompilationConfig.__dataclass_fields__.items():
        if definition.type is bool:
            yield [f"--compilation-config.{name}", "true"]


def _save_configs(folder: Path) -> dict[tuple[bool, bool], str]:
    import transformers

    models = {}
    for kind, (config_class, architecture) in _CONFIG_CLASSES.items():
        config = getattr(transformers, config_class)(architectures=[architecture], dtype="bfloat16")
        config.save_pretrained(folder / architecture)
        models[kind] = str(folder / architecture)
    return models
