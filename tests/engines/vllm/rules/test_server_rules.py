import pytest

from tests.support import systems, zoo
from tests.support.adapters import save_adapter

PRODUCTION = [
    "--host 0.0.0.0 --port 8000 --api-key hush --served-model-name base --uvicorn-log-level warning",
    "--tensor-parallel-size 2 --gpu-memory-utilization 0.92 --max-model-len 8192 --max-num-seqs 128 --dtype auto",
    "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 --trust-remote-code",
    "--enable-prefix-caching --enable-chunked-prefill --max-num-batched-tokens 8192 --kv-cache-dtype fp8",
    "-tp 2 -pp 2 --distributed-executor-backend ray --disable-custom-all-reduce --seed 0",
    "--data-parallel-size 4 --api-server-count 4 --max-loras 8 --max-cpu-loras 32 --max-lora-rank 64",
    "--ssl-keyfile /tls/key --ssl-certfile /tls/cert --root-path /a --allowed-origins '[\"*\"]' --disable-fastapi-docs",
    "--otlp-traces-endpoint grpc://collector:4317 --disable-log-stats --enable-request-id-headers --max-log-len 200",
    "--load-format safetensors --download-dir /cache --cpu-offload-gb 4 --enforce-eager --generation-config vllm",
    "--dtype bfloat16 --compilation-config '{\"cudagraph_capture_sizes\": [1, 8]}' --scheduling-policy priority "
    "--override-generation-config '{\"temperature\": 0.2}' --lora-modules other=/adapters/other",
]


@pytest.mark.parametrize("version", ["0.13", "0.26", "0.35"])
@pytest.mark.parametrize("flags", PRODUCTION)
def test_production_command_lines_are_conclusive(even_adapter, version, flags):
    assert even_adapter.outcome(vllm=version, vllm_args=f"--enable-lora {flags}") == ("servable",)


@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        ("--load-format dummy", ("unservable", "dummy-weights")),
        ("--tokenizer gpt2-that-is-elsewhere", ("inconclusive", "unchecked-prompt")),
        ("--dtype float32", ("unservable", "unsupported-dtype")),
        ("--lora-dtype float16", ("unservable", "unsupported-dtype")),
        ("--dtype half --lora-dtype float16", ("servable",)),
        ("--lora-modules a=/one a=/two", ("unservable", "duplicate-name")),
        ("--served-model-name a --lora-modules a=/one", ("unservable", "duplicate-name")),
        ("--max-lora-ranks 64", ("unservable", "invalid-flag")),
        ("--swap-space 4", ("unservable", "invalid-flag")),
        ("--scheduling-policy fastest", ("unservable", "invalid-flag")),
        ("--max-loras 4 --max-cpu-loras 2", ("unservable", "invalid-flag")),
        ("--quantization fp8", ("servable", "quantized-training")),
        ("--quantization awq", ("inconclusive", "unchecked-flag", "quantized-training")),
        ("--config-format mistral --load-format mistral", ("inconclusive", "unchecked-flag")),
        ("--hf-overrides.rms_norm_eps 0.1", ("inconclusive", "unchecked-flag")),
        ("--worker-cls my.Worker", ("inconclusive", "unchecked-flag")),
        ("--tokenizer-mode mistral", ("inconclusive", "unchecked-prompt")),
        ("-tp 2 --moe-backend deep_gemm_mega_moe --limit-mm-per-prompt.image 0", ("servable",)),
    ],
)
def test_flags_that_change_what_is_served(even_adapter, flags, outcome):
    assert even_adapter.outcome(vllm="0.35", vllm_args=f"--enable-lora {flags}") == outcome


def test_a_flag_is_valid_in_the_versions_that_have_it(adapter):
    assert adapter.outcome(vllm="0.13", vllm_args="--enable-lora --swap-space 4") == ("servable",)
    assert adapter.outcome(vllm="0.99", vllm_args="--enable-lora --new")[:2] == ("inconclusive", "unchecked-flag")


def test_the_command_does_not_take_a_name_that_the_server_has(adapter):
    argv = adapter.report(vllm_args="--enable-lora --lora-modules adapter=/other").serve.argv
    assert argv[-2:] == (f"adapter-2={adapter.path}", "adapter=/other")


@pytest.mark.slow
def test_a_cpu_build_runs_lora_in_float32(adapter):
    flags = "--enable-lora --dtype float32"
    assert adapter.outcome(vllm_args=flags, vllm_python=systems.python_of("vllm")) == ("servable",)
    assert adapter.outcome(vllm_args=flags, vllm="0.32.0+cpu") == ("servable",)
    assert adapter.outcome(vllm_args=flags, vllm_python=systems.python_of("official"))[0] == "unservable"


@pytest.fixture(scope="module")
def on_experts_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return save_adapter(zoo.save("qwen3_moe", folder / "base"), folder / "adapter", target_modules=["q_proj"])


@pytest.mark.parametrize(
    ("version", "flags", "last"),
    [
        ("0.19.1", "-tp 2 -ep", "unsupported-expert-flags"),
        ("0.35", "-tp 2 -ep", "servable"),
        ("0.35", "-tp 2 -dp 4", "servable"),
        ("0.35", "-tp 2 -dp 4 -ep", "unsupported-expert-flags"),
        ("0.35", "-dp 2 -ep --all2all-backend deepep_low_latency", "unsupported-expert-flags"),
        ("0.35", "--moe-backend deep_gemm_mega_moe", "unsupported-expert-flags"),
        ("0.35", "-dp 2 -ep --enable-eplb", "unchecked-flag"),
        ("0.35", "-tp 2 -dp 4 -ep --lora-target-modules q_proj", "servable"),
    ],
)
def test_a_server_with_experts_that_cannot_start_with_lora(on_experts_model, version, flags, last):
    assert on_experts_model.outcome(vllm=version, vllm_args=f"--enable-lora {flags}")[-1] == last
