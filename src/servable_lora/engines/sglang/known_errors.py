"""What SGLang logs when LoRA fails, with the cause and the remedy."""

from servable_lora.engines.diagnosis import BASE_MODEL_ERRORS, KnownError

_VERIFY = "Run `servable-lora verify --sglang VERSION` on the adapter."
_FIX = "`servable-lora fix --sglang VERSION` writes a form that SGLang serves."
_SIZES = "Sizes of tensors must match except in dimension"

KNOWN_ERRORS = (
    *BASE_MODEL_ERRORS,
    KnownError(
        "sglang-uneven-memory",
        "environment",
        ("RuntimeError: The memory capacity is unbalanced",),
        "SGLang splits a model only between GPUs whose free memory is within 10%.",
        "Free the fuller GPU, or choose others with CUDA_VISIBLE_DEVICES.",
    ),
    KnownError(
        "sglang-memory",
        "environment",
        ("Not enough memory … --mem-fraction-static",),
        "The model does not fit into the share of the GPU's free memory that SGLang may take.",
        "Raise --mem-fraction-static, free some memory, or spread the model over more GPUs.",
    ),
    KnownError(
        "sglang-buffer-shape",
        "adapter",
        ("LoRA buffer shape … does not match weight shape",),
        "A tensor does not have the rank in the config, or the size of its layer. SGLang ends at the first request.",
        _VERIFY,
    ),
    KnownError(
        "sglang-flat-tensor",
        "adapter",
        ("too many indices for tensor of dimension 1 … srt/lora/",),
        "A tensor is empty or flat, as after a ZeRO-3 save that did not gather the weights.",
        "`servable-lora fix` rebuilds the weights from the checkpoint's shards.",
    ),
    KnownError(
        "sglang-target-pattern",
        "adapter",
        ("Only 'all' or 'all-linear' can be used as the string", "SGLang does not recognize target_modules"),
        "target_modules is a regular expression, and SGLang takes only a list.",
        _FIX,
    ),
    KnownError(
        "sglang-missing-projection",
        "adapter",
        ("Failed to load LoRA adapter … v_proj.lora_A.weight'", "loaded_adapters … v_proj.lora_A.weight'"),
        "A layer has LoRA on q_proj and not on v_proj. SGLang needs both.",
        _FIX,
    ),
    KnownError(
        "sglang-rank-pattern",
        "adapter",
        (f"Failed to load LoRA adapter … {_SIZES}", f"loaded_adapters … {_SIZES}"),
        "Projections that SGLang joins into one layer have different ranks.",
        _FIX,
    ),
    KnownError(
        "sglang-dora",
        "adapter",
        ("LoRA serving currently doesn't support DoRA",),
        "SGLang does not support DoRA.",
        "`servable-lora fix --merge` merges the adapter into a full model.",
    ),
    KnownError(
        "sglang-added-tokens",
        "adapter",
        ("doesn't support adapters that add tokens",),
        "added_tokens.json in the adapter's folder has a token beyond the base model's vocabulary.",
        _VERIFY,
    ),
    KnownError(
        "sglang-skipped-weights",
        "adapter",
        ("skipped because they did not match any target module",),
        "SGLang serves the adapter without some of its tensors.",
        _VERIFY,
    ),
    KnownError(
        "sglang-memory-pool",
        "command",
        ("incompatible with the current LoRA memory pool", "not included in the specified --lora-target-modules"),
        "The server was started for a lower rank, or for other modules, than the adapter has.",
        "Start it with the --max-lora-rank and --lora-target-modules that `servable-lora verify --sglang` prints.",
        needs_lora_flags=True,
    ),
    KnownError(
        "sglang-no-shapes",
        "command",
        ("you need to specify both --max-lora-rank and --lora-target-modules",),
        "Without an adapter at the start, SGLang does not know for which ranks and modules to keep memory.",
        "Add --max-lora-rank and --lora-target-modules.",
        needs_lora_flags=True,
    ),
    KnownError(
        "sglang-unknown-module",
        "adapter",
        ("get_hidden_dim not implemented for", "No corresponding LoRA layer supported for"),
        "The targets include a kind of layer on which SGLang has no LoRA.",
        _VERIFY,
    ),
)
