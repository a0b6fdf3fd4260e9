"""The flags of a vLLM server that already exists."""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from servable_lora.errors import UsageError

RANK_LIMITS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # vllm/config/lora.py, `MaxLoRARanks` (0.11 to 0.35)
DEFAULT_RANK_LIMIT = 16

_SECRET = ("--api-key", "--hf-token")
# These can change what is applied, in ways that no rule follows.
_UNMODELLED = (
    "--config",
    "--convert",
    "--enable-moe-shared-loras",
    "--hf-config-path",
    "--hf-overrides",
    "--model-class-overrides",
    "--model-impl",
    "--runner",
)
_SWITCHES = {
    "enable_lora": ["--enable-lora"],
    "embedding_modules": ["--enable-lora-embedding-modules"],
    "towers": ["--enable-tower-connector-lora"],
    "language_model_only": ["--language-model-only"],
    "mixed_experts": ["--enable-mixed-moe-lora-format"],
    "fully_sharded": ["--fully-sharded-loras"],
    "expert_parallel": ["--enable-expert-parallel", "-ep"],
}
_WITH_VALUES: dict[tuple[str, ...], dict[str, Any]] = {
    ("--max-lora-rank",): {"type": int, "choices": RANK_LIMITS, "default": DEFAULT_RANK_LIMIT},
    ("--max-expert-lora-rank",): {"dest": "max_expert_rank", "type": int},
    ("--lora-target-modules",): {"dest": "target_modules", "nargs": "+"},
    ("--tensor-parallel-size", "-tp"): {"dest": "tensor_parallel", "type": int, "default": 1},
    ("--pipeline-parallel-size", "-pp"): {"dest": "pipeline_parallel", "type": int, "default": 1},
    **{(flag,): {"default": "auto"} for flag in ("--model-impl", "--dtype", "--lora-dtype")},
    ("--revision",): {},
}
_ON = [flag for flag, *_ in _SWITCHES.values()]
_OFF = [f"--no-{flag[2:]}" for flag in _ON]
_KNOWN = [*_ON, *_OFF, *_UNMODELLED, *(flags[0] for flags in _WITH_VALUES), "--model"]
# From 0.35 on, `--disable-x` is `--no-enable-x`, and the reverse (vllm/utils/argparse_utils.py).
_TWINS = {
    flag.replace("-enable-", "-disable-"): opposite
    for flag, opposite in zip(_ON + _OFF, _OFF + _ON, strict=True)
    if "-enable-" in flag
}
_SPELLINGS = _TWINS | {flag: flag for flag in _KNOWN}


@dataclass(frozen=True)
class ServerFlags:
    argv: tuple[str, ...]
    """The flags as given, without keys and tokens."""
    unmodelled: tuple[str, ...]
    enable_lora: bool
    embedding_modules: bool
    towers: bool
    language_model_only: bool
    mixed_experts: bool
    fully_sharded: bool
    expert_parallel: bool
    max_lora_rank: int
    max_expert_rank: int | None
    target_modules: list[str] | None
    tensor_parallel: int
    pipeline_parallel: int
    model_impl: str
    dtype: str
    lora_dtype: str
    revision: str | None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"The vLLM flags are not valid: {message}.")


def parse_flags(text: str) -> ServerFlags:
    if not isinstance(text, str):
        raise UsageError('The vLLM flags must be one string, such as "--enable-lora --max-lora-rank 64".')
    options = _options(text)
    argv = [word for option in options if not _is_secret(option[0]) for word in option]
    parser = _Parser(add_help=False, allow_abbrev=False)
    for field, names in _SWITCHES.items():
        parser.add_argument(*names, dest=field, action=argparse.BooleanOptionalAction, default=False)
    for flags, settings in _WITH_VALUES.items():
        parser.add_argument(*flags, **settings)
    parsed, _ = parser.parse_known_args(argv)
    if min(parsed.tensor_parallel, parsed.pipeline_parallel) < 1:
        parser.error("a parallel size must be at least 1")
    unmodelled = (name for name, *values in options if name.split(".")[0] in _UNMODELLED and values != ["auto"])
    return ServerFlags(tuple(argv), tuple(unmodelled), **vars(parsed))


def rank_limit(rank: int) -> int | None:
    """The lowest value of `--max-lora-rank` that allows this rank, if any does."""
    return next((limit for limit in RANK_LIMITS if limit >= rank), None)


def secrets_in(args: Sequence[str]) -> list[str]:
    return [word for option in _options(shlex.join(args)) if _is_secret(option[0]) for word in option]


def without(argv: Sequence[str], starts: tuple[str, ...]) -> list[str]:
    """`argv` without the flags whose names start in one of these ways, and without their values."""
    return [word for option in _options(shlex.join(argv)) if not option[0].startswith(starts) for word in option]


def _options(text: str) -> list[list[str]]:
    """Each flag with its values. vLLM takes `--max_lora_rank=8` for `--max-lora-rank 8`."""
    try:
        words = shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        raise UsageError(f"The vLLM flags cannot be split into words ({error}). Check their quotes.") from None
    options: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            name, dot, field = flag.partition(".")
            options.append([_in_full(name.replace("_", "-")) + dot + field, *([value] if equals else [])])
        elif word[:1] == "-" and word[1:2].isalpha():
            options.append(word.split("=", 1))
        elif options:
            options[-1].append(word)
        else:
            raise UsageError("The vLLM flags must start with a flag. Leave out `vllm serve` and the model.")
    if any(option[0] == "--model" for option in options):
        raise UsageError("Leave `--model` out of the vLLM flags: the model is the adapter's base.")
    return options


def _in_full(flag: str) -> str:
    """vLLM takes any start of a flag that only one has."""
    meant = {full for spelling, full in _SPELLINGS.items() if spelling.startswith(flag)}
    return _SPELLINGS.get(flag) or (meant.pop() if len(meant) == 1 else flag)


def _is_secret(flag: str) -> bool:
    return len(flag) > 4 and any(secret.startswith(flag) for secret in _SECRET)  # vLLM accepts abbreviations
