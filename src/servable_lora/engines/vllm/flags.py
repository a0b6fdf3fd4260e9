"""The flags of a vLLM server that already exists, as one version of vLLM understands them."""

from collections.abc import Iterator, Mapping, Sequence

from servable_lora.engines.command_line import Flag, Option, ParsedFlags, dtype_name, json_or_text
from servable_lora.engines.vllm.flag_classes import CLASSES, HARMLESS_VALUES, FlagClass
from servable_lora.engines.vllm.flag_words import COMMAND_LINE
from servable_lora.errors import UsageError

RANK_LIMITS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # vllm/config/lora.py, `MaxLoRARanks` (0.11 to 0.35)
DEFAULT_RANK_LIMIT = 16


class ServerFlags(ParsedFlags):
    def __init__(self, options: Sequence[Option], known: Mapping[str, Flag]) -> None:
        super().__init__(COMMAND_LINE, options, known)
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
        self.max_loras = self.number("--max-loras") or 1
        self.max_cpu_loras = self.number("--max-cpu-loras")
        self.target_modules = self._values.get("--lora-target-modules")
        self.model_impl = self.value("--model-impl") or "auto"
        self.dtype = dtype_name(self.value("--dtype"))
        self.lora_dtype = dtype_name(self.value("--lora-dtype"))
        self.revision = self.value("--revision")
        self.hf_overrides = self._object("--hf-overrides")
        self.pooler = self._object("--pooler-config")
        self.template_variables = self._object("--default-chat-template-kwargs")

        base_names = [(name, "") for name in self._values.get("--served-model-name", ())]
        self.served_names = [*base_names, *self._adapters()]
        """Each name that requests can give as their model, with the adapter's path, or "" for the base model."""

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

    def _adapters(self) -> Iterator[tuple[str, str]]:
        """Yield the name and the path of each entry of `--lora-modules`, as vLLM's `LoRAParserAction` reads them."""
        for word in self._values.get("--lora-modules", ()):
            if not word:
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
