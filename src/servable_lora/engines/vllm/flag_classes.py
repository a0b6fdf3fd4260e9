"""What each flag of `vllm serve` means for an adapter. A test compares this with the recorded versions' flags."""

from enum import Enum, auto


class FlagClass(Enum):
    MODELLED = auto()
    """The rules read its value."""
    UNCHECKED = auto()
    """It can change the weights, the computation or the way in which LoRA is applied, and no rule knows how."""
    UNCHECKED_FOR_EXPERTS = auto()
    UNCHECKED_FOR_TOWERS = auto()
    UNCHECKED_FOR_PROMPTS = auto()
    IRRELEVANT = auto()
    """It is about the network, logs, scheduling, memory, kernels, default sampling or parsing the answer.

    Some of these, such as the type of the KV cache, change the rounding, and do so for the base model too.
    """


HARMLESS_VALUES = {  # besides `auto`
    "--load-format": ("hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "bitsandbytes"),
    "--config-format": ("hf",),
    "--convert": ("none",),
    "--runner": ("generate",),
    "--task": ("generate",),
    "--kv-offloading-backend": ("native",),
    "--prefill-context-parallel-size": ("1",),
    "--ubatch-size": ("0", "1"),
    "--moe-backend": ("triton",),
    "--expert-placement-strategy": ("linear",),
    "--mm-encoder-tp-mode": ("weights",),
    "--tokenizer-mode": ("hf",),
    "--chat-template-content-format": ("string",),
}
_NAMES = {
    FlagClass.MODELLED: """
        all2all-backend chat-template data-parallel-size default-chat-template-kwargs dtype enable-expert-parallel
        enable-lora enable-lora-embedding-modules enable-mixed-moe-lora-format enable-tower-connector-lora
        fully-sharded-loras generation-config hf-overrides language-model-only lora-dtype lora-modules
        lora-target-modules max-cpu-loras max-expert-lora-rank max-lora-cls-labels max-lora-rank max-loras model
        model-impl pipeline-parallel-size quantization revision served-model-name tensor-parallel-size tokenizer
    """,
    FlagClass.UNCHECKED: """
        additional-config code-revision config config-format convert default-mm-loras diffusion-config
        disable-sliding-window enable-dbo enable-hc-sp engram-config hf-config-path ignore-patterns io-processor-plugin
        kv-offloading-backend kv-sharing-fast-prefill kv-transfer-config load-format logits-processors masked-token-ids
        mm-encoder-only model-class-overrides model-share-config monokernel override-pooler-config pooler-config
        prefill-context-parallel-size quantization-config runner task ubatch-size watermark-config
        weight-transfer-config worker-cls worker-extension-cls
    """,
    FlagClass.UNCHECKED_FOR_EXPERTS: """
        enable-elastic-ep enable-eplb enable-moe-shared-loras expert-placement-strategy kernel-config moe-backend
        num-redundant-experts
    """,
    FlagClass.UNCHECKED_FOR_TOWERS: """
        ec-transfer-config enable-mm-embeds enable-multimodal-encoder-data-parallel interleave-mm-strings
        limit-mm-per-prompt media-io-kwargs mm-encoder-attn-dtype mm-encoder-tp-mode mm-processor-kwargs
        video-pruning-rate
    """,
    FlagClass.UNCHECKED_FOR_PROMPTS: """
        chat-template-content-format skip-tokenizer-init tokenizer-mode tokenizer-revision tokens-only
    """,
    FlagClass.IRRELEVANT: """
        aggregate-engine-logging all2all-timeout-seconds allow-credentials allow-deprecated-quantization allowed-headers
        allowed-local-media-path allowed-media-domains allowed-methods allowed-origins
        anthropic-disabled-thinking-effort api-key api-server-count async-scheduling async-scheduling-depth
        attention-backend attention-config aux-output-config block-size cache-aware-admission-threshold
        cache-aware-admission-window calculate-kv-scales checkpoint-prepare-on-startup cohere-format
        cohere-is-reasoning-model collect-detailed-traces compilation-config cp-kv-cache-interleave-size
        cpu-distributed-timeout-seconds cpu-offload-gb cpu-offload-params cuda-graph-sizes cudagraph-capture-sizes
        cudagraph-metrics custom-histogram-buckets data-parallel-address data-parallel-backend
        data-parallel-coordinator-startup-timeout-seconds data-parallel-external-lb data-parallel-hybrid-lb
        data-parallel-multi-port-external-lb data-parallel-rank data-parallel-rpc-port data-parallel-size-local
        data-parallel-start-rank data-parallel-supervisor-port dbo-decode-token-threshold dbo-prefill-token-threshold
        dbo-schedule dcp-comm-backend dcp-kv-cache-interleave-size dcp-q-replicate decode-context-parallel-size
        device-ids disable-access-log-for-endpoints disable-cascade-attn disable-chunked-mm-input
        disable-custom-all-reduce disable-fastapi-docs disable-frontend-multiprocessing disable-hybrid-kv-cache-manager
        disable-log-requests disable-log-stats disable-mm-preprocessor-cache disable-nccl-for-dp-synchronization
        disable-uvicorn-access-log distributed-executor-backend distributed-timeout-seconds download-dir
        dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s
        dp-sync-interval ec-events-config ec-manager-config elastic-ep-max-dp-size enable-auto-tool-choice
        enable-batch-sharded-sampling enable-bf16x3-router-gemm enable-chunked-prefill enable-cumem-allocator
        enable-ep-weight-filter enable-extensible-kv-cache enable-fault-tolerance enable-flash-late-interaction
        enable-flashinfer-autotune enable-force-include-usage enable-layerwise-nvtx-tracing enable-log-deltas
        enable-log-outputs enable-log-requests enable-logging-iteration-details enable-mamba-cache-stochastic-rounding
        enable-mamba-fine-grained-prefix-cache enable-mamba-shared-prefix-checkpoint enable-mfu-metrics
        enable-nccl-comm-suspend enable-offline-docs enable-per-request-metrics enable-prefill-hold
        enable-prefix-caching enable-prompt-embeds enable-prompt-token-ids enable-prompt-tokens-details
        enable-request-id-headers enable-return-routed-experts enable-scale-out enable-server-load-tracking
        enable-shm-tensor-arena enable-sleep-mode enable-ssl-refresh enable-tokenizer-info-endpoint enable-trace-replay
        encoder-cache-size endpoint-plugin-stop-timeout enforce-eager eplb-config eplb-log-balancedness
        eplb-step-interval eplb-window-size exclude-tools-when-tool-choice-none fail-on-environ-validation
        fault-tolerance-config fingerprint-mode fingerprint-value gdn-prefill-backend gpu-memory-utilization grpc
        grpc-port guided-decoding-backend guided-decoding-disable-additional-properties
        guided-decoding-disable-any-whitespace guided-decoding-disable-fallback h11-max-header-count
        h11-max-incomplete-event-size headless headless-client-handshake-address hf-token host ir-op-priority
        jit-monitor-mode jit-monitor-verbose kda-decode-backend kda-prefill-backend kv-cache-dtype
        kv-cache-dtype-skip-layers kv-cache-memory-bytes kv-cache-metrics kv-cache-metrics-sample kv-events-config
        kv-offloading-size linear-backend log-config-file log-error-stack log-level logging-config
        logits-processor-pattern logprobs-mode long-prefill-token-threshold long-prefill-token-threshold-adaptive
        lora-extra-vocab-size lora-split-k-reduction mamba-backend mamba-block-size mamba-cache-dtype mamba-cache-mode
        mamba-cache-philox-rounds mamba-prefill-backend mamba-ssm-cache-dtype mamba-ssu-algorithm master-addr
        master-port max-async-kv-loads-per-step max-cudagraph-capture-size max-log-len max-logprobs
        max-long-partial-prefills max-model-len max-num-active-seqs max-num-batched-tokens max-num-inflight-kv-loads
        max-num-partial-prefills max-num-queued-reqs max-num-queued-tokens max-num-scheduled-tokens max-num-seqs
        max-parallel-loading-workers max-tokenize-tokens middleware mm-device-do-normalize mm-encoder-attn-backend
        mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-every-wrap mm-encoder-fp8-scale-save-margin
        mm-encoder-fp8-scale-save-path mm-hasher-algorithm mm-ipc-gpu-memory-gb mm-processor-cache-gb
        mm-processor-cache-type mm-processor-device mm-shm-cache-buffer-name mm-shm-cache-max-object-size-mb
        mm-tensor-ipc mm-tensor-refs-config model-loader-extra-config nnodes node-rank num-gpu-blocks-override
        num-lookahead-slots numa-bind numa-bind-cpus numa-bind-nodes offload-backend offload-group-size
        offload-num-in-group offload-params offload-prefetch-step optimization-level otlp-traces-endpoint
        override-attention-dtype override-generation-config per-request-spec-decode-metrics performance-mode port
        pp-microbatch-min-tokens prefill-hold-max-wait prefill-hold-ttft-weight prefill-schedule-interval
        prefix-cache-retention-interval prefix-caching-hash-algo prefix-match-unit profiler-config pt-load-map-location
        ray-workers-use-nsight reasoning-config reasoning-effort-map reasoning-parser reasoning-parser-plugin
        release-weight-page-cache renderer-num-workers replayssm-buffer-len response-role return-sampling-mask
        return-tokens-as-token-ids root-path safetensors-load-strategy safetensors-prefetch-block-size
        safetensors-prefetch-num-threads scheduler-cls scheduler-reserve-full-isl scheduling-policy seed
        show-hidden-metrics-for-version shuffle-safetensors-files shutdown-timeout skip-mm-profiling sleep-mode-backend
        sleep-mode-offload-cudagraph sleep-preserve-parameter-names sparse-indexer-topk-backend spec-method spec-model
        spec-tokens specialize-active-lora speculative-config sse-keep-alive-interval ssl-ca-certs ssl-cert-reqs
        ssl-certfile ssl-ciphers ssl-keyfile stream-interval structured-outputs-config swa-bounded-replay swap-space
        tool-call-parser tool-parser-plugin tool-server tool-strict-level trust-remote-code trust-request-chat-template
        trust-request-mm-kwargs uds use-fp64-gumbel use-gpu-for-pooling-score use-replayssm use-tqdm-on-load
        uvicorn-log-level video-pruning-method watchdog-config watermark
    """,
}
CLASSES = {f"--{name}": kind for kind, names in _NAMES.items() for name in names.split()}
