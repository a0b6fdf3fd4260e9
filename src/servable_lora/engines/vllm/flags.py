"""The flags of a vLLM server that already exists, as one version of vLLM understands them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from servable_lora.engines.vllm.flag_classes import CLASSES, HARMLESS_VALUES, FlagClass
from servable_lora.errors import UsageError
from servable_lora.formats.command_line import (
    CommandLine,
    Flag,
    Option,
    ParsedFlags,
    dtype_name,
    json_or_text,
    options_of,
)

RANK_LIMITS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # vllm/config/lora.py, `MaxLoRARanks` (0.11 to 0.36)
DEFAULT_RANK_LIMIT = 16

COMMAND_LINE = CommandLine("vLLM", ("--model",), ("--api-key", "--hf-token"))


class ServerFlags(ParsedFlags):
    def __init__(
        self, options: Sequence[Option], known: Mapping[str, Flag], *, towers_enable_lora: bool = False
    ) -> None:
        super().__init__(COMMAND_LINE, options, known)
        self.embedding_modules = self.has("--enable-lora-embedding-modules")
        self.towers = self.has("--enable-tower-connector-lora")
        if self.towers and towers_enable_lora:
            self.enable_lora = True
            if "--no-enable-lora" in self.argv and not self.has("--enable-lora"):
                self.rejected.append("--enable-tower-connector-lora needs LoRA, which is switched off.")
        self.language_model_only = self.has("--language-model-only")
        self.mixed_experts = self.has("--enable-mixed-moe-lora-format")
        self.fully_sharded = self.has("--fully-sharded-loras")
        self.expert_parallel = self.has("--enable-expert-parallel")
        self.max_lora_rank = self.number("--max-lora-rank") or DEFAULT_RANK_LIMIT
        self.max_expert_rank = self.number("--max-expert-lora-rank")
        self.tensor_parallel = self.number("--tensor-parallel-size") or 1
        self.pipeline_parallel = self.number("--pipeline-parallel-size") or 1
        self.data_parallel = self.number("--data-parallel-size") or 1
        self.max_loras = self.number("--max-loras") or 1
        self.max_cpu_loras = self.number("--max-cpu-loras")
        self.target_modules = self._values.get("--lora-target-modules")
        self.model_impl = self.value("--model-impl") or "auto"
        self.lora_dtype = dtype_name(self.value("--lora-dtype"))
        self.overrides = self._object("--hf-overrides")
        self.processor_arguments = self._object("--mm-processor-kwargs")
        self.pooler = self._object("--pooler-config")
        self.template_variables = self._object("--default-chat-template-kwargs")

        base_names = [(name, "") for name in self._values.get("--served-model-name", ())]
        self.served_names = [*base_names, *self._adapters()]

        if self.max_lora_rank not in RANK_LIMITS:
            raise UsageError(f"The vLLM flags are not valid: --max-lora-rank must be one of {RANK_LIMITS}.")

    def of_class(self, *classes: FlagClass) -> list[str]:
        """Return the given flags of these classes, except those with a harmless value.

        A flag that has no class counts as unchecked.
        """
        selected = []
        for flag in self._values:
            flag_class = CLASSES.get(flag, FlagClass.UNCHECKED)
            harmless_values = ("auto", *HARMLESS_VALUES.get(flag, ()))
            if flag_class in classes and self.value(flag) not in harmless_values:
                selected.append(flag)
        return selected

    @property
    def quantization(self) -> str | None:
        method = self.value("--quantization")
        if method not in (None, "None"):
            return method
        if self.value("--load-format") == "bitsandbytes":
            return "bitsandbytes"
        return None

    @property
    def relevant(self) -> list[str]:
        return self.of_class(*(set(FlagClass) - {FlagClass.IRRELEVANT}))

    def includes(self, flag: str, value: str | None = None) -> bool:
        """Whether a flag is set, and to this value if one is given. `--flag.field` names a switch in a JSON object."""
        name, _, field = flag.partition(".")
        if field:
            fields = self._objects.get(name) or json_or_text(self.value(name) or "")
            return isinstance(fields, dict) and str(fields.get(field)).lower() == value
        if flag == "--max-cpu-loras":
            return self.max_cpu_loras not in (None, self.max_loras)  # which is its default
        return self.has(flag) and value in (None, self.value(flag))

    def conflicts(self) -> Iterator[str]:
        if self.enable_lora and (self.max_cpu_loras or self.max_loras) < self.max_loras:
            yield "--max-cpu-loras is below --max-loras."
        if self.enable_lora and (self.max_expert_rank or 0) > self.max_lora_rank:
            yield "--max-expert-lora-rank is above --max-lora-rank."

    def _adapters(self) -> Iterator[tuple[str, str]]:
        """Yield the name and the path of each entry of `--lora-modules`, as vLLM's `LoRAParserAction` reads them."""
        for word in self._values.get("--lora-modules", ()):
            if not word:
                continue
            if self._refuse_json_list("--lora-modules", word):
                continue
            if word.count("=") == 1 and "," not in word:
                name, path = word.split("=")
                yield name, path
                continue

            entry = json_or_text(word)
            if isinstance(entry, dict) and entry.keys() >= {"name", "path"}:
                yield str(entry["name"]), str(entry["path"])
            else:
                self.rejected.append(f"{word} in --lora-modules is not NAME=PATH.")


def rank_limit(rank: int) -> int | None:
    """Return the lowest value of `--max-lora-rank` that allows this rank, or None if no value does."""
    return next((limit for limit in RANK_LIMITS if limit >= rank), None)


def server_flags(argv: Sequence[str]) -> list[str] | None:
    """Return the flags in the command line of vLLM's own process, without the model, or None for another program."""
    is_vllm = list(argv[1:2]) == ["serve"] or "/vllm/entrypoints/" in argv[0]
    if not is_vllm:
        return None

    from_first_flag = list(itertools.dropwhile(lambda word: not word.startswith("-"), argv[1:]))
    words: list[str] = []
    for option in options_of(from_first_flag):
        if option[0] != "--model":
            words += option
    return words
