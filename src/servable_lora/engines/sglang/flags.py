"""The flags of an SGLang server, and which of them can change what an adapter serves."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from servable_lora.formats.command_line import CommandLine, Flag, Option, ParsedFlags, json_or_text

OVERRIDES = "--json-model-override-args"
COMMAND_LINE = CommandLine(
    "SGLang",
    ("--model-path", "--model"),
    ("--api-key", "--admin-api-key", "--ssl-keyfile-password"),
    is_plain_argparse=True,
    flag_names={
        "--tokenizer": "--tokenizer-path",
        "--generation-config": OVERRIDES,
        "--hf-overrides": OVERRIDES,
        "--lora-modules": "--lora-paths",
        "--tensor-parallel-size": "--tp-size",
        "--pipeline-parallel-size": "--pp-size",
        "--data-parallel-size": "--dp-size",
        "--max-model-len": "--context-length",
        "--max-num-seqs": "--max-running-requests",
        "--gpu-memory-utilization": "--mem-fraction-static",
        "--max-loras": "--max-device-loras",
        "--max-cpu-loras": "--max-host-loras",
        "--seed": "--random-seed",
    },
    prompt_flags_without_path=("--generation-config",),  # the stop tokens are among the overrides instead
)

# The rules read these.
_MODELLED = f"""
    chat-template default-chat-template-kwargs disable-shared-experts-fusion dp-size dtype enable-lora {OVERRIDES[2:]}
    lora-paths lora-target-modules max-lora-rank quantization revision tokenizer-path
"""
# The network, logs, scheduling, memory, caches, kernels for attention, default sampling, and parsing the answer.
_IRRELEVANT = """
    host port nccl-port dist-.* nnodes node-rank ssl-.* enable-ssl-refresh fastapi-root-path enable-http2 http2-.*
    served-model-name download-dir trust-remote-code device base-gpu-id gpu-id-step numa-node tp-size random-seed
    log-.* .*metric.* bucket-.* .*-buckets enable-trace otlp-.* trace-modules decode-log-interval uvicorn-.*
    enable-cache-report show-time-cost enable-request-time-stats-logging crash-dump-folder .*watchdog-timeout gc-.*
    mem-fraction-static context-length max-(running|queued)-requests max-(total|prefill)-tokens chunked-prefill-size
    page-size schedule-.* .*priority.* prefill-max-requests enable-mixed-chunk disable-overlap-schedule sleep-on-idle
    num-continuous-decode-steps skip-server-warmup warmups load-balance-method (de)?tokenizer-worker-num stream-.*
    incremental-streaming-output kv-cache-dtype disable-radix-cache radix-eviction-.* enable-hierarchical-cache
    hicache-(?!storage).* swa-full-tokens-ratio disable-hybrid-swa-memory cuda-graph-(bs|max-bs)-.*
    disable-.*cuda-graph.*
    (decode-|prefill-|mm-)?attention-backend sampling-backend grammar-backend constrained-json-.* sampling-defaults
    preferred-sampling-params reasoning-parser tool-call-parser disable-custom-all-reduce enable-p2p-check
    (en|dis)able-multimodal limit-mm-data-per-request enable-deterministic-inference weight-loader-.* weight-version
    max-(host|device|loaded)-loras max-loras-per-batch (device-)?lora-eviction-policy lora-drain-wait-threshold
    max-lora-chunk-size lora-strict-loading enable-lora-overlap-loading
"""
_FOR_PROMPTS = ("--tokenizer-mode", "--tokenizer-backend", "--hf-chat-template-name", "--skip-tokenizer-init")
_HARMLESS_VALUES = {
    "--load-format": ("auto", "safetensors"),
    "--lora-backend": ("csgmv", "triton", "torch_native"),
    "--model-impl": ("auto",),
    "--moe-runner-backend": ("auto", "triton"),
    "--tokenizer-mode": ("auto",),
    "--tokenizer-backend": ("huggingface",),
    "--pp-size": ("1",),
    "--ep-size": ("1",),
}


class ServerFlags(ParsedFlags):
    def __init__(self, options: Sequence[Option], known: Mapping[str, Flag]) -> None:
        super().__init__(COMMAND_LINE, options, known)
        self.served_names = list(self._adapters())
        self.enable_lora = self.has("--enable-lora") or bool(self.served_names)
        self.max_lora_rank = self.number("--max-lora-rank")
        self.target_modules = self._values.get("--lora-target-modules") or None
        self.tensor_parallel = self.number("--tp-size") or 1
        self.pipeline_parallel = self.number("--pp-size") or 1
        self.data_parallel = self.number("--dp-size") or 1
        self.http_workers = self.number("--tokenizer-worker-num") or 1
        self.overrides = self._object(OVERRIDES)
        self.template_variables = self._object("--default-chat-template-kwargs")
        length = self.value("--context-length") or ""
        self.context_length = int(length) if length.isdecimal() else None

        self.number("--port")  # raises a UsageError if the value is not valid
        self.rejected += self._refusals()

    def conflicts(self) -> Iterator[str]:
        for name, uses in Counter(name for name, _ in self.served_names).items():
            if uses > 1:
                yield f"--lora-paths has {name} twice."

    def _refusals(self) -> Iterator[str]:
        """Yield each reason for which SGLang rejects this combination of flags (srt/arg_groups/lora_hook.py)."""
        # Before 1.0, each of the two limits had the second of these names.
        on_device = self.number("--max-device-loras") or self.number("--max-loras-per-batch") or 8
        on_host = self.number("--max-host-loras") or self.number("--max-loaded-loras")

        targets = set(self.target_modules or ())
        if "all" in targets and len(targets) > 1:
            yield "In --lora-target-modules, `all` must stand alone."

        needed_on_host = max(on_device, len(self.served_names))
        if on_host and on_host < needed_on_host:
            yield f"The limit on loaded adapters must be at least {needed_on_host}."

        allows_overlap = on_host is not None and on_host <= 2 * on_device
        if self.has("--enable-lora-overlap-loading") and not allows_overlap:
            yield f"--enable-lora-overlap-loading needs a limit on loaded adapters, of at most {2 * on_device}."

        if ":" in (self.value("--served-model-name") or ""):
            yield "--served-model-name cannot have a colon."

    @property
    def relevant(self) -> list[str]:
        """The given flags that can change what is served. They include any that servable-lora does not know."""
        irrelevant = re.compile(f"--({'|'.join(_IRRELEVANT.split())})")
        flags = []
        for flag in self._values:
            has_harmless_value = self.value(flag) in _HARMLESS_VALUES.get(flag, ())
            if not irrelevant.fullmatch(flag) and not has_harmless_value:
                flags.append(flag)
        return flags

    @property
    def unchecked(self) -> list[str]:
        return [flag for flag in self.relevant if flag[2:] not in _MODELLED.split() and flag not in _FOR_PROMPTS]

    @property
    def unchecked_for_prompts(self) -> list[str]:
        return [flag for flag in self.relevant if flag in _FOR_PROMPTS]

    def _adapters(self) -> Iterator[tuple[str, str]]:
        """Yield each name and path in `--lora-paths`, as `LoRAPathAction` and `check_lora_server_args` read them."""
        for word in self._values.get("--lora-paths", ()):
            if self._refuse_json_list("--lora-paths", word):
                continue
            if not word.strip().startswith("{"):
                name, _, path = word.partition("=")
                yield name, path or name
                continue

            entry = json_or_text(word)
            if isinstance(entry, dict) and entry.keys() >= {"lora_name", "lora_path"}:
                yield str(entry["lora_name"]), str(entry["lora_path"])
            else:
                self.rejected.append(f"{word} in --lora-paths is not NAME=PATH.")
