"""Reading a server's flags as argparse does, from the words of its command and from its `--config` file."""

import contextlib
import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from servable_lora.errors import ReadError, UsageError
from servable_lora.formats.small_files import decode_object, read_small
from servable_lora.text import did_you_mean

Option = tuple[str, ...]
"""A flag and its values."""

_MAX_CONFIG_BYTES = 100_000
_VALUE_COUNTS = {"0": range(1), "1": range(1, 2), "?": range(2), "+": range(1, 10**9), "*": range(10**9)}


class Flag(msgspec.Struct, frozen=True):
    """One flag of a server."""

    aliases: list[str] = []
    off: list[str] = []
    """For a switch, the spellings that turn it off."""
    takes: str = "1"
    """How many values, as argparse's `nargs`."""
    choices: list[str] = []


def options_of(words: Sequence[str]) -> list[Option]:
    """`--max_lora_rank=8` becomes `--max-lora-rank 8`. The first word must be a flag."""
    options: list[Option] = []
    for word in words:
        if _is_flag(word):
            flag, equals, value = word.partition("=")
            name, dot, field = flag.partition(".")
            options.append((name.replace("_", "-") + dot + field, *([value] if equals else [])))
        else:
            options[-1] += (word,)
    return options


def _is_flag(word: str) -> bool:
    return word.startswith("--") or (word[:1] == "-" and word[1:2].isalpha())


def without(argv: Sequence[str], starts: tuple[str, ...]) -> list[str]:
    """`argv` without the flags whose names start in one of these ways, and without their values."""
    return [word for option in options_of(argv) if not option[0].startswith(starts) for word in option]


def with_entries(argv: Sequence[str], flag: str, entries: Sequence[str]) -> list[str]:
    """With further values for `flag`. Where it is given twice, only the last one counts."""
    if flag not in argv:
        return [*argv, flag, *entries]
    after = len(argv) - argv[::-1].index(flag)
    return [*argv[:after], *entries, *argv[after:]]


class CommandLine(NamedTuple):
    engine: str
    model_flags: tuple[str, ...]
    secret_flags: tuple[str, ...]
    is_plain_argparse: bool = False
    """Otherwise it also takes `-O3`, and its choices in any case."""

    def split(self, text: str) -> list[str]:
        if not isinstance(text, str):
            raise UsageError(f'The {self.engine} flags must be one string, such as "--enable-lora --max-lora-rank 64".')
        try:
            return shlex.split(text.replace("\\\r\n", " ").replace("\\\n", " "))
        except ValueError as error:
            message = f"The {self.engine} flags cannot be split into words ({error}). Check their quotes."
            raise UsageError(message) from None

    def public_options(self, words: Sequence[str]) -> tuple[Option, ...]:
        """Without keys and tokens. The entries of a `--config` file come first, so that the other flags win."""
        return tuple(option for option in self._with_config(words) if not self._is_secret(option[0]))

    def secrets_in(self, words: Sequence[str]) -> list[str]:
        return [word for option in self._with_config(words) if self._is_secret(option[0]) for word in option]

    def _is_secret(self, flag: str) -> bool:
        return len(flag) > 4 and any(secret.startswith(flag) for secret in self.secret_flags)  # or an abbreviation

    def _with_config(self, words: Sequence[str]) -> list[Option]:
        """A file that is not on this machine stays a flag, whose effect is then not known."""
        name = self.engine
        if words and not _is_flag(words[0]):
            raise UsageError(
                f"The {name} flags must start with a flag. Leave out `{name.lower()} serve` and the model."
            )
        options = options_of(words)
        if model := next((option[0] for option in options if option[0] in self.model_flags), None):
            raise UsageError(f"Leave `{model}` out of the {name} flags: the model is the adapter's base.")
        if any(word.startswith("--config=") for word in words):
            raise UsageError(
                f"{name} accepts --config=FILE, but does not read the file. Write --config FILE, with a space."
            )
        configs = [option for option in options if option[0] == "--config"]
        if len(configs) > 1 or any(len(option) != 2 or not option[1].endswith((".yaml", ".yml")) for option in configs):
            raise UsageError(
                f"The {name} flags are not valid: --config takes one file, whose name ends in .yaml or .yml."
            )
        if not configs or not Path(configs[0][1]).is_file():
            return options
        return [*_read_config(Path(configs[0][1]), name), *(option for option in options if option not in configs)]


def _read_config(path: Path, engine: str) -> Iterator[Option]:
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
            yield (*options_of([f"--{key}"])[0], *words)
    except (ReadError, yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text quotes the line, which may hold a key
        reason = f"line {mark.line + 1} is not valid YAML" if mark else str(error).partition("\n")[0]
        raise UsageError(f"{engine}'s config file {path} cannot be used: {reason}. Correct it, in UTF-8.") from None


class ParsedFlags:
    """The flags of a server that already exists, as one version of its engine understands them."""

    def __init__(self, line: CommandLine, options: Sequence[Option], known: Mapping[str, Flag]) -> None:
        self._line, self._known, self._values = line, known, dict[str, list[str]]()
        self._objects: dict[str, dict[str, Any]] = {}
        self._spellings = {word: name for name, flag in known.items() for word in (name, *flag.aliases, *flag.off)}
        self.rejected: list[str] = []
        """Why the engine's argument parser would exit."""
        self.argv = tuple(word for option in options for word in self._read(*option))
        """The flags, with their names in full, and without keys and tokens."""

    def has(self, flag: str) -> bool:
        return flag in self._values

    def value(self, flag: str) -> str | None:
        return next(iter(self._values.get(flag, ())), None)

    def number(self, flag: str) -> int | None:
        with contextlib.suppress(ValueError):
            if not self.has(flag) or int(self.value(flag) or "") > 0:
                return int(self._values[flag][0]) if self.has(flag) else None
        raise UsageError(f"The {self._line.engine} flags are not valid: {flag} takes a whole number of at least 1.")

    def _read(self, typed: str, *values: str) -> Option:
        """Note one flag, and give it as it is printed."""
        if typed.startswith("-O") and not self._line.is_plain_argparse:
            return (typed, *values)
        start, dot, field = typed.partition(".")
        longer = [word for word in self._spellings if start.startswith("--") and word.startswith(start)]
        spelling = start if start in self._spellings else longer[0] if len(longer) == 1 else None
        if spelling is None:
            hint = "It is the start of several. " if longer else did_you_mean(start, list(self._known))
            self.rejected.append(f"It has no flag {start}. {hint}".strip())
            return (typed, *values)
        name, flag = self._spellings[spelling], self._known[self._spellings[spelling]]
        self.rejected += _wrong_values(name, flag, values, str if self._line.is_plain_argparse else str.upper)
        if spelling in flag.off:
            self._values.pop(name, None)
            return (f"--no-{name[2:]}",)
        self._values[name] = list(values)
        if field and values:  # `--hf-overrides.rope_parameters.factor 2`
            *parents, leaf = field.split(".")
            inner = self._objects.setdefault(name, {})
            for parent in parents:
                inner[parent] = inner[parent] if isinstance(inner.get(parent), dict) else {}
                inner = inner[parent]
            inner[leaf] = json_or_text(values[0])
        if name in self._line.model_flags:  # from a config file. The printed command names the model in its own way
            return ()
        return ((name if spelling.startswith("--") else spelling) + dot + field, *values)

    def _object(self, flag: str) -> dict[str, Any]:
        try:
            return self._objects.get(flag) or decode_object((self.value(flag) or "{}").encode(errors="replace"), flag)
        except ReadError as error:
            self.rejected.append(f"The value of {error}.")
            return {}


def _wrong_values(name: str, flag: Flag, values: Sequence[str], fold: Callable[[str], str]) -> Iterator[str]:
    depends_on_platform = name.endswith(("-backend", "-device"))
    if len(values) not in _VALUE_COUNTS[flag.takes]:
        yield f"{name} takes {'no value' if flag.takes == '0' else 'a value' if not values else 'only one value'}."
    elif flag.choices and not depends_on_platform and name != "--collect-detailed-traces":  # which takes `a,b` too
        wrong = (value for value in values if fold(value) not in map(fold, flag.choices))
        yield from (f"{name} cannot be {value}. The choices are {', '.join(flag.choices)}." for value in wrong)


def dtype_name(name: str | None) -> str:
    return {"half": "float16", "float": "float32"}.get(name or "", name or "auto")


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
