"""Splitting the words of a `vllm serve` command into flags, as vllm/utils/argparse_utils.py does in every version."""

import itertools
import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from servable_lora.errors import ReadError, UsageError
from servable_lora.formats.small_files import read_small

Option = tuple[str, ...]
"""A flag and its values."""

_SECRET = ("--api-key", "--hf-token")
_MAX_CONFIG_BYTES = 100_000


def split_text(text: str) -> list[str]:
    if not isinstance(text, str):
        raise UsageError('The vLLM flags must be one string, such as "--enable-lora --max-lora-rank 64".')
    try:
        return shlex.split(text.replace("\\\r\n", " ").replace("\\\n", " "))
    except ValueError as error:
        raise UsageError(f"The vLLM flags cannot be split into words ({error}). Check their quotes.") from None


def public_options(words: Sequence[str]) -> tuple[Option, ...]:
    """Without keys and tokens. The entries of a `--config` file come first, so that the other flags win."""
    return tuple(option for option in _with_config(words) if not _is_secret(option[0]))


def secrets_in(words: Sequence[str]) -> list[str]:
    return [word for option in _with_config(words) if _is_secret(option[0]) for word in option]


def without(argv: Sequence[str], starts: tuple[str, ...]) -> list[str]:
    """`argv` without the flags whose names start in one of these ways, and without their values."""
    return [word for option in _options(argv) if not option[0].startswith(starts) for word in option]


def server_flags(argv: Sequence[str]) -> list[str] | None:
    """From the command line of vLLM's own process, without the model. None for any other program."""
    if list(argv[1:2]) != ["serve"] and "/vllm/entrypoints/" not in argv[0]:
        return None
    flags = itertools.dropwhile(lambda word: not word.startswith("-"), argv[1:])
    return [word for option in _options(list(flags)) if option[0] != "--model" for word in option]


def _options(words: Sequence[str]) -> list[Option]:
    """vLLM takes `--max_lora_rank=8` for `--max-lora-rank 8`."""
    options: list[Option] = []
    for word in words:
        if word.startswith("--") or (word[:1] == "-" and word[1:2].isalpha()):
            flag, equals, value = word.partition("=")
            name, dot, field = flag.partition(".")
            options.append((name.replace("_", "-") + dot + field, *([value] if equals else [])))
        elif options:
            options[-1] += (word,)
        else:
            raise UsageError("The vLLM flags must start with a flag. Leave out `vllm serve` and the model.")
    return options


def _with_config(words: Sequence[str]) -> list[Option]:
    """A file that is not on this machine stays a flag, whose effect is then not known."""
    options = _options(words)
    if any(option[0] == "--model" for option in options):
        raise UsageError("Leave `--model` out of the vLLM flags: the model is the adapter's base.")
    if any(word.startswith("--config=") for word in words):
        raise UsageError("vLLM accepts --config=FILE, but does not read the file. Write --config FILE, with a space.")
    configs = [option for option in options if option[0] == "--config"]
    if len(configs) > 1 or any(len(option) != 2 or not option[1].endswith((".yaml", ".yml")) for option in configs):
        raise UsageError("The vLLM flags are not valid: --config takes one file, whose name ends in .yaml or .yml.")
    if not configs or not Path(configs[0][1]).is_file():
        return options
    return [*_read_config(Path(configs[0][1])), *(option for option in options if option not in configs)]


def _read_config(path: Path) -> Iterator[Option]:
    import yaml  # few calls need it

    try:
        if len(raw := read_small(path)) > _MAX_CONFIG_BYTES:
            raise ReadError(f"it is larger than {_MAX_CONFIG_BYTES // 1000} kB")
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(raw.decode())) > 8:
            raise ReadError("it has more than 8 aliases")  # each can double the size
        if not isinstance(entries := yaml.safe_load(raw.decode()), dict):
            raise ReadError("it does not hold entries such as `max-lora-rank: 64`")
        for key, value in entries.items():
            if value is False or value == []:
                continue
            values = [] if value is True else value if isinstance(value, list) else [value]
            words = (json.dumps(each) if isinstance(value, dict) else str(each) for each in values)
            yield (*_options([f"--{key}"])[0], *words)
    except (ReadError, yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text quotes the line, which may hold a key
        reason = f"line {mark.line + 1} is not valid YAML" if mark else str(error).partition("\n")[0]
        raise UsageError(f"vLLM's config file {path} cannot be used: {reason}. Correct it, in UTF-8.") from None


def _is_secret(flag: str) -> bool:
    return len(flag) > 4 and any(secret.startswith(flag) for secret in _SECRET)  # vLLM accepts abbreviations
