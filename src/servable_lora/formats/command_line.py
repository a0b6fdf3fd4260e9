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
    """How many values the flag takes, written like argparse's `nargs`."""
    choices: list[str] = []


def options_of(words: Sequence[str]) -> list[Option]:
    """Group the words into flags with their values. The first word must be a flag.

    The spelling is normalized, so that `--max_lora_rank=8` becomes `--max-lora-rank 8`.
    """
    options: list[Option] = []
    for word in words:
        if not _is_flag(word):
            options[-1] += (word,)
            continue

        flag, equals, value = word.partition("=")
        name, dot, field = flag.partition(".")
        normalized = name.replace("_", "-") + dot + field
        if equals:
            options.append((normalized, value))
        else:
            options.append((normalized,))
    return options


def _is_flag(word: str) -> bool:
    is_short_flag = word.startswith("-") and word[1:2].isalpha()
    return is_short_flag or word.startswith("--")


def without(argv: Sequence[str], starts: tuple[str, ...]) -> list[str]:
    """Return `argv` without the flags whose names begin with one of `starts`, and without their values."""
    words: list[str] = []
    for option in options_of(argv):
        if not option[0].startswith(starts):
            words.extend(option)
    return words


def with_entries(argv: Sequence[str], flag: str, entries: Sequence[str]) -> list[str]:
    """Return `argv` with further values for `flag`. Where the flag is given twice, only the last one counts."""
    if flag not in argv:
        return [*argv, flag, *entries]
    after = len(argv) - argv[::-1].index(flag)
    return [*argv[:after], *entries, *argv[after:]]


class CommandLine(NamedTuple):
    engine: str
    model_flags: tuple[str, ...]
    secret_flags: tuple[str, ...]
    is_plain_argparse: bool = False
    """Whether the parser is plain argparse. Otherwise it also takes `-O3`, and choices in upper or lower case."""
    flag_names: Mapping[str, str] = {}
    """Its own name for each flag that the rest of the package knows under another."""
    prompt_flags_without_path: tuple[str, ...] = ()
    """The files of an adapter that it cannot be pointed to, by our name for their flag."""

    def own_name(self, flag: str) -> str:
        return self.flag_names.get(flag, flag)

    def prompt_flag(self, flag: str, path: str) -> list[str]:
        """Return the words that give the server a tokenizer, a chat template or a generation config."""
        if flag in self.prompt_flags_without_path:
            return []
        return [self.own_name(flag), path]

    def split(self, text: str) -> list[str]:
        if not isinstance(text, str):
            raise UsageError(f'The {self.engine} flags must be one string, such as "--enable-lora --max-lora-rank 64".')
        try:
            return shlex.split(text.replace("\\\r\n", " ").replace("\\\n", " "))
        except ValueError as error:
            message = f"The {self.engine} flags cannot be split into words ({error}). Check their quotes."
            raise UsageError(message) from None

    def public_options(self, words: Sequence[str]) -> tuple[Option, ...]:
        """Return the options without keys and tokens.

        The entries of a `--config` file come first, so that the other flags override them.
        """
        return tuple(option for option in self._with_config(words) if not self._is_secret(option[0]))

    def secrets_in(self, words: Sequence[str]) -> list[str]:
        secrets: list[str] = []
        for option in self._with_config(words):
            if self._is_secret(option[0]):
                secrets.extend(option)
        return secrets

    def _is_secret(self, flag: str) -> bool:
        """Whether this is one of `secret_flags`, or an abbreviation of one."""
        return len(flag) > 4 and any(secret.startswith(flag) for secret in self.secret_flags)

    def _with_config(self, words: Sequence[str]) -> list[Option]:
        """Return the options in `words`, with the entries of their `--config` file first.

        If that file is not on this machine, `--config` stays a flag, and its effect is not known.
        """
        engine = self.engine
        if words and not _is_flag(words[0]):
            raise UsageError(
                f"The {engine} flags must start with a flag. Leave out `{engine.lower()} serve` and the model."
            )

        options = options_of(words)
        for flag, *_ in options:
            if flag in self.model_flags:
                raise UsageError(f"Leave `{flag}` out of the {engine} flags: the model is the adapter's base.")
        if any(word.startswith("--config=") for word in words):
            raise UsageError(
                f"{engine} accepts --config=FILE, but does not read the file. Write --config FILE, with a space."
            )

        config_file = self._config_file(options)
        if config_file is None or not config_file.is_file():
            return options
        others = [option for option in options if option[0] != "--config"]
        return [*_read_config(config_file, engine), *others]

    def _config_file(self, options: Sequence[Option]) -> Path | None:
        configs = [option for option in options if option[0] == "--config"]
        if not configs:
            return None

        _, *files = configs[0]
        has_one_file = len(configs) == 1 and len(files) == 1
        if not has_one_file or not files[0].endswith((".yaml", ".yml")):
            raise UsageError(
                f"The {self.engine} flags are not valid: --config takes one file, whose name ends in .yaml or .yml."
            )
        return Path(files[0])


def _read_config(path: Path, engine: str) -> Iterator[Option]:
    import yaml  # few calls need it

    try:
        raw = read_small(path)
        if len(raw) > _MAX_CONFIG_BYTES:
            raise ReadError(f"it is larger than {_MAX_CONFIG_BYTES // 1000} kB")

        text = raw.decode()
        alias_count = sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text))
        if alias_count > 8:
            raise ReadError("it has more than 8 aliases")  # each can double the size

        entries = yaml.safe_load(text)
        if not isinstance(entries, dict):
            raise ReadError("it does not hold entries such as `max-lora-rank: 64`")

        for key, value in entries.items():
            if value is False or value == []:
                continue
            option = options_of([f"--{key}"])[0]
            yield (*option, *_as_words(value))
    except (ReadError, yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text quotes the line, which may hold a key
        reason = f"line {mark.line + 1} is not valid YAML" if mark else str(error).partition("\n")[0]
        raise UsageError(f"{engine}'s config file {path} cannot be used: {reason}. Correct it, in UTF-8.") from None


def _as_words(value: object) -> list[str]:
    """Return the words that follow a flag on the command line, for its value in a config file."""
    if value is True:
        return []
    if isinstance(value, list):
        return [str(item) for item in value]
    if isinstance(value, dict):
        return [json.dumps(value)]
    return [str(value)]


class ParsedFlags:
    """The flags of a server that already exists, as one version of its engine understands them."""

    def __init__(self, line: CommandLine, options: Sequence[Option], known: Mapping[str, Flag]) -> None:
        self._line = line
        self._known = known
        self._values: dict[str, list[str]] = {}
        self._objects: dict[str, dict[str, Any]] = {}
        self._spellings: dict[str, str] = {}
        for name, flag in known.items():
            for spelling in (name, *flag.aliases, *flag.off):
                self._spellings[spelling] = name

        self.unknown: list[str] = []
        """The given flags that this version does not have."""
        self.rejected: list[str] = []
        """The other reasons why the engine's argument parser would exit."""

        words: list[str] = []
        for option in options:
            words.extend(self._read(*option))
        self.argv = tuple(words)
        """The flags, with their names in full, and without keys and tokens."""

        # What the shared rules read. A subclass sets those for which its engine has flags.
        self.enable_lora = self.has("--enable-lora")
        self.dtype = dtype_name(self.value("--dtype"))
        self.lora_dtype = "auto"
        self.tensor_parallel = 1
        self.pipeline_parallel = 1
        self.overrides: dict[str, Any] = {}
        """Its changes to the model's config."""
        self.served_names: list[tuple[str, str]] = []
        """Each name that requests can give as their model, with the adapter's path, or "" for the base model."""

    @property
    def are_all_known(self) -> bool:
        """False if there is a `--config` file that could not be read, which may hold any flag."""
        return not self.has("--config")

    @property
    def gpu_count(self) -> int:
        """The GPUs that one replica takes."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def quantization(self) -> str | None:
        return self.value("--quantization")

    @property
    def relevant(self) -> list[str]:
        """The given flags that can change what is served."""
        return list(self._values)

    def refusals(self, others: Sequence[CommandLine]) -> list[str]:
        """Return why the engine's argument parser would exit. `others` are those of the other engines."""
        return [f"It has no flag {flag}. {self._hint(flag, others)}".strip() for flag in self.unknown] + self.rejected

    def _hint(self, flag: str, others: Sequence[CommandLine]) -> str:
        """Suggest the flag that was meant: the counterpart of another engine's, or else one that is spelt alike."""
        for other in others:
            for shared in (*other.flag_names, *self._line.flag_names):
                counterpart = self._line.own_name(shared)
                if len(flag) > 6 and other.own_name(shared).startswith(flag) and counterpart in self._known:
                    return f"That is a flag of {other.engine}. In {self._line.engine}, use {counterpart}."

        if any(spelling.startswith(flag) for spelling in self._spellings):
            return "It is the start of several."
        return did_you_mean(flag, list(self._known))

    def conflicts(self) -> Iterator[str]:
        """Yield why no version starts with this combination of flags."""
        yield from ()

    def has(self, flag: str) -> bool:
        return flag in self._values

    def value(self, flag: str) -> str | None:
        values = self._values.get(flag)
        return values[0] if values else None

    def number(self, flag: str) -> int | None:
        if not self.has(flag):
            return None
        with contextlib.suppress(ValueError):
            number = int(self.value(flag) or "")
            if number > 0:
                return number
        raise UsageError(f"The {self._line.engine} flags are not valid: {flag} takes a whole number of at least 1.")

    def _read(self, typed: str, *values: str) -> Option:
        """Record one flag with its values, and return them as they are printed in a command."""
        if typed.startswith("-O") and not self._line.is_plain_argparse:
            return (typed, *values)

        start, dot, field = typed.partition(".")
        spelling = self._full_spelling(start)
        if spelling is None:
            return (typed, *values)

        name = self._spellings[spelling]
        flag = self._known[name]
        fold = str if self._line.is_plain_argparse else str.upper
        self.rejected.extend(_wrong_values(name, flag, values, fold))
        if spelling in flag.off:
            self._values.pop(name, None)
            return (f"--no-{name[2:]}",)

        self._values[name] = list(values)
        if field and values:
            self._set_field(name, field, values[0])
        if name in self._line.model_flags:  # from a config file. The printed command names the model in its own way
            return ()

        printed = name if spelling.startswith("--") else spelling
        return (printed + dot + field, *values)

    def _full_spelling(self, start: str) -> str | None:
        """Return the spelling that `start` is or abbreviates. If there is not exactly one, add to `unknown`."""
        if start in self._spellings:
            return start

        longer = []
        if start.startswith("--"):
            longer = [spelling for spelling in self._spellings if spelling.startswith(start)]
        if len(longer) == 1:
            return longer[0]

        self.unknown.append(start)
        return None

    def _refuse_json_list(self, flag: str, word: str) -> bool:
        """The engines would take the list's brackets and quotes for parts of a name and a path."""
        is_list = isinstance(json_or_text(word), list)
        if is_list:
            self.rejected.append(
                f"{flag} takes NAME=PATH for each adapter, with spaces between them, and no JSON list."
            )
        return is_list

    def _set_field(self, flag: str, field: str, value: str) -> None:
        """Set one field of the flag's JSON object, as `--hf-overrides.rope_parameters.factor 2` does."""
        *parents, leaf = field.split(".")
        inner = self._objects.setdefault(flag, {})
        for parent in parents:
            if not isinstance(inner.get(parent), dict):
                inner[parent] = {}
            inner = inner[parent]
        inner[leaf] = json_or_text(value)

    def _object(self, flag: str) -> dict[str, Any]:
        """Return the flag's JSON object, whether it was given field by field or as a whole."""
        fields = self._objects.get(flag)
        if fields:
            return fields

        text = self.value(flag) or "{}"
        try:
            return decode_object(text.encode(errors="replace"), flag)
        except ReadError as error:
            self.rejected.append(f"The value of {error}.")
            return {}


def _wrong_values(name: str, flag: Flag, values: Sequence[str], fold: Callable[[str], str]) -> Iterator[str]:
    """Yield the reasons why the parser would refuse these values. Values and choices are compared after `fold`."""
    if len(values) not in _VALUE_COUNTS[flag.takes]:
        if flag.takes == "0":
            yield f"{name} takes no value."
        elif not values:
            yield f"{name} takes a value."
        else:
            yield f"{name} takes only one value."
        return

    depends_on_platform = name.endswith(("-backend", "-device"))
    takes_joined_choices = name == "--collect-detailed-traces"  # such as `a,b`
    if not flag.choices or depends_on_platform or takes_joined_choices:
        return

    choices = {fold(choice) for choice in flag.choices}
    for value in values:
        if fold(value) not in choices:
            yield f"{name} cannot be {value}. The choices are {', '.join(flag.choices)}."


def dtype_name(name: str | None) -> str:
    if not name:
        return "auto"
    return {"half": "float16", "float": "float32"}.get(name, name)


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
