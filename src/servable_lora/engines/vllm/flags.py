"""The flags of a vLLM server that already exists, as one version of vLLM understands them."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from servable_lora.engines.vllm.flag_classes import CLASSES, HARMLESS_VALUES, FlagClass
from servable_lora.engines.vllm.flag_words import Option
from servable_lora.engines.vllm.records import Flag
from servable_lora.errors import ReadError, UsageError
from servable_lora.formats.small_files import decode_object
from servable_lora.text import did_you_mean

RANK_LIMITS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # vllm/config/lora.py, `MaxLoRARanks` (0.11 to 0.35)
DEFAULT_RANK_LIMIT = 16
_VALUE_COUNTS = {"0": range(1), "1": range(1, 2), "?": range(2), "+": range(1, 10**9), "*": range(10**9)}


class ServerFlags:
    def __init__(self, options: Sequence[Option], known: Mapping[str, Flag]) -> None:
        self._known, self._values = known, dict[str, list[str]]()
        self._objects: dict[str, dict[str, Any]] = {}
        self._spellings = {word: name for name, flag in known.items() for word in (name, *flag.aliases, *flag.off)}
        self.rejected: list[str] = []
        """Why vLLM's argument parser would exit."""
        self.argv = tuple(word for option in options for word in self._read(*option))
        """The flags, with their names in full, and without keys and tokens."""

        self.enable_lora = self.has("--enable-lora")
        self.embedding_modules = self.has("--enable-lora-embedding-modules")
        self.towers = self.has("--enable-tower-connector-lora")
        self.language_model_only = self.has("--language-model-only")
        self.mixed_experts = self.has("--enable-mixed-moe-lora-format")
        self.fully_sharded = self.has("--fully-sharded-loras")
        self.expert_parallel = self.has("--enable-expert-parallel")
        self.max_lora_rank = self.number("--max-lora-rank") or DEFAULT_RANK_LIMIT
        self.max_expert_rank = self.number("--max-expert-lora-rank")
        self.tensor_parallel = self.number("--tensor-parallel-size") or 1
        self.pipeline_parallel = self.number("--pipeline-parallel-size") or 1
        self.data_parallel = self.number("--data-parallel-size") or 1
        self.max_loras, self.max_cpu_loras = self.number("--max-loras") or 1, self.number("--max-cpu-loras")
        self.target_modules = self._values.get("--lora-target-modules")
        self.model_impl = self.value("--model-impl") or "auto"
        self.dtype, self.lora_dtype = (_dtype(self.value(flag)) for flag in ("--dtype", "--lora-dtype"))
        self.revision = self.value("--revision")
        self.hf_overrides = self._object("--hf-overrides")
        self.pooler = self._object("--pooler-config")
        self.template_variables = self._object("--default-chat-template-kwargs")
        self.served_names = [*((name, "") for name in self._values.get("--served-model-name", ())), *self._adapters()]
        """Each name that requests can give as their model, with the adapter's path if it is an adapter's."""
        if self.max_lora_rank not in RANK_LIMITS:
            raise UsageError(f"The vLLM flags are not valid: --max-lora-rank must be one of {RANK_LIMITS}.")

    def has(self, flag: str) -> bool:
        return flag in self._values

    def value(self, flag: str) -> str | None:
        return next(iter(self._values.get(flag, ())), None)

    def number(self, flag: str) -> int | None:
        with contextlib.suppress(ValueError):
            if not self.has(flag) or int(self.value(flag) or "") > 0:
                return int(self._values[flag][0]) if self.has(flag) else None
        raise UsageError(f"The vLLM flags are not valid: {flag} takes a whole number of at least 1.")

    def of_class(self, *classes: FlagClass) -> list[str]:
        """The given flags of these classes, unless their value is harmless. One without a class counts as unchecked."""
        return [
            flag
            for flag in self._values
            if CLASSES.get(flag, FlagClass.UNCHECKED) in classes
            and self.value(flag) not in ("auto", *HARMLESS_VALUES.get(flag, ()))
        ]

    @property
    def quantization(self) -> str | None:
        in_4_bits = "bitsandbytes" if self.value("--load-format") == "bitsandbytes" else None
        return in_4_bits if self.value("--quantization") in (None, "None") else self.value("--quantization")

    def _read(self, typed: str, *values: str) -> Option:
        """Note one flag, and give it as it is printed."""
        if typed.startswith("-O"):  # `-O3`, in every version
            return (typed, *values)
        start, dot, field = typed.partition(".")
        longer = [word for word in self._spellings if start.startswith("--") and word.startswith(start)]
        spelling = start if start in self._spellings else longer[0] if len(longer) == 1 else None
        if spelling is None:
            hint = "It is the start of several. " if longer else did_you_mean(start, list(self._known))
            self.rejected.append(f"It has no flag {start}. {hint}".strip())
            return (typed, *values)
        name, flag = self._spellings[spelling], self._known[self._spellings[spelling]]
        self.rejected += _wrong_values(name, flag, values)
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
            inner[leaf] = _json_or_text(values[0])
        if name == "--model":  # from a config file. The printed command names the model in its own way
            return ()
        return ((name if spelling.startswith("--") else spelling) + dot + field, *values)

    def _object(self, flag: str) -> dict[str, Any]:
        try:
            return self._objects.get(flag) or decode_object((self.value(flag) or "{}").encode(errors="replace"), flag)
        except ReadError as error:
            self.rejected.append(f"The value of {error}.")
            return {}

    def _adapters(self) -> Iterator[tuple[str, str]]:
        """As `LoRAParserAction` reads them."""
        for word in (word for word in self._values.get("--lora-modules", ()) if word):
            is_plain = word.count("=") == 1 and "," not in word
            entry = dict(zip(("name", "path"), word.split("="), strict=True)) if is_plain else _json_or_text(word)
            if isinstance(entry, dict) and entry.keys() >= {"name", "path"}:
                yield str(entry["name"]), str(entry["path"])
            else:
                self.rejected.append(f"{word} in --lora-modules is not NAME=PATH.")


def rank_limit(rank: int) -> int | None:
    """The lowest value of `--max-lora-rank` that allows this rank, if any does."""
    return next((limit for limit in RANK_LIMITS if limit >= rank), None)


def _wrong_values(name: str, flag: Flag, values: Sequence[str]) -> Iterator[str]:
    depends_on_platform = name.endswith(("-backend", "-device"))
    if len(values) not in _VALUE_COUNTS[flag.takes]:
        yield f"{name} takes {'no value' if flag.takes == '0' else 'a value' if not values else 'only one value'}."
    elif flag.choices and not depends_on_platform and name != "--collect-detailed-traces":  # which takes `a,b` too
        wrong = (value for value in values if value.upper() not in map(str.upper, flag.choices))
        yield from (f"{name} cannot be {value}. The choices are {', '.join(flag.choices)}." for value in wrong)


def _dtype(name: str | None) -> str:
    return {"half": "float16", "float": "float32"}.get(name or "", name or "auto")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
