"""The errors that vLLM is known to give with LoRA, and the cause of each."""

from servable_lora.engines.diagnosis import BASE_MODEL_ERRORS, LOAD_REQUEST, KnownError

_VERIFY = "Run `servable-lora verify ADAPTER`"
_FIX = "Run `servable-lora fix ADAPTER --out fixed`"
_DOCTOR = "`servable-lora doctor` checks this"

# What a log shows of each step. vLLM puts every adapter into its layers with the same code, so that shows none.
_FROM_DISK = (
    LOAD_REQUEST,
    "in add_lora",
    "add_lora method failed",
    "in _load_adapter",
    "in from_local_checkpoint",
    "in init_static_loras",
    "Loading lora … failed",
)
_AT_THE_START = ("in profile_run", "in maybe_setup_dummy_loras", "in add_dummy_lora", "in capture_model")
_FROM_MEMORY = ("unsloth_zoo", "TensorLoRARequest", "verl/utils/vllm")
_OTHER_STEPS = ("adapter-in-memory", "dummy-adapter", "encoder-as-text")
_FLAT = ("lora … too many indices for tensor of dimension 1", "lora … IndexError: tuple index out of range")

KNOWN_ERRORS = [
    *BASE_MODEL_ERRORS,
    KnownError(
        "libcuda",
        "environment",
        ("cannot find -lcuda", "cannot find -l:libcuda", "libcuda.so cannot found", "libcuda.so.1: cannot open"),
        "Triton cannot link against the NVIDIA driver's library. It compiles LoRA's kernels on first use, which is "
        "why vLLM runs until LoRA is enabled. The adapter is not at fault.",
        "Set TRITON_LIBCUDA_PATH to the folder of libcuda.so.1, and make a link named libcuda.so there if it has none. "
        f"{_DOCTOR}.",
    ),
    KnownError(
        "compiler",
        "environment",
        ("Failed to find C compiler",),
        "Triton needs a C compiler for LoRA's kernels, and finds none.",
        f"Install gcc, or name a compiler in CC. {_DOCTOR}.",
    ),
    KnownError(
        "python-headers",
        "environment",
        ("Python.h: No such file", "'Python.h' file not found"),
        "Triton needs Python's headers for LoRA's kernels, and they are not installed.",
        f"Install the python3-dev package for this Python's version. {_DOCTOR}.",
    ),
    KnownError(
        "no-kernels",
        "environment",
        ("no kernel image is available", "LoRA kernels require compute capability"),
        "This build of vLLM or torch has no kernels for this GPU. The adapter is not at fault.",
        f"Use a build for the GPU, or a newer GPU; {_DOCTOR}. FastChat's vllm_worker never passes an adapter to "
        "vLLM: give it a merged model (`servable-lora fix --merge`), or use `servable-lora serve`.",
    ),
    KnownError(
        "bfloat16",
        "environment",
        ("Bfloat16 is only supported on GPUs with compute capability",),
        "This GPU is too old for bfloat16.",
        "Start vLLM with --dtype float16, and give `servable-lora verify` that flag in --vllm-args.",
    ),
    KnownError(
        "driver",
        "environment",
        ("NVIDIA driver on your system is too old", "driver version is insufficient", "an unsupported toolchain"),
        "The NVIDIA driver is older than this build's CUDA needs.",
        f"Update the driver, or install a build for an earlier CUDA. {_DOCTOR}.",
    ),
    KnownError(
        "no-gpu",
        "environment",
        ("Failed to infer device type", "No CUDA GPUs are available", "Found no NVIDIA driver"),
        "This build of vLLM needs a GPU, and finds none.",
        "Run it where there is one, or use --smoke loader, which needs none.",
    ),
    KnownError(
        "memory",
        "environment",
        ("CUDA out of memory", "is less than desired GPU memory utilization", "No available memory for the cache"),
        "The GPU has too little free memory.",
        "Free some, spread the model over more GPUs, or change the share of memory that vLLM takes.",
    ),
    KnownError(
        "empty-tensor",
        "adapter",
        _FLAT,
        "The adapter has empty or flat tensors: it was saved under ZeRO-3 or FSDP without being gathered. A small "
        "rank can work where a larger fails.",
        f"{_FIX}: it rebuilds them from a checkpoint's shards. Train with ServableLoRA() to prevent it.",
        unless=_OTHER_STEPS,
        step=_FROM_DISK,
    ),
    KnownError(
        "adapter-in-memory",
        "trainer",
        _FLAT,
        "A trainer has handed vLLM an adapter in memory, as for rollouts, and no saved adapter was read. Either its "
        "loader does not suit this vLLM, as with an older unsloth-zoo on vLLM 0.25 and later, or the weights were not "
        "gathered under ZeRO-3 or FSDP.",
        "Without ZeRO-3 or FSDP, upgrade the trainer (for Unsloth, unsloth-zoo). With them, try one GPU to tell which.",
        step=_FROM_MEMORY,
    ),
    KnownError(
        "encoder-as-text",
        "server",
        ("assert token_lora_mapping.size(0) == M",),
        "The profile run has failed before any adapter was read. A layer with LoRA got another number of tokens than "
        "the text has, as when a release gives LoRA layers to the vision encoder of a multimodal model.",
        "Use a later vLLM, or merge the adapter with `servable-lora fix --merge`. For text alone, "
        "--language-model-only leaves the encoder out.",
        step=_AT_THE_START,
    ),
    KnownError(
        "half-of-a-layer",
        "adapter",
        ("expand_packed_lora … 'NoneType' object has no attribute 'shape'",),
        "This vLLM joins two projections, such as in_proj_qkv and in_proj_z, and fails unless both have LoRA.",
        f"{_FIX} with --vllm and the server's version: it adds zeros for the other one.",
    ),
    KnownError(
        "adapter-as-model",
        "command",
        ("KeyError: 'base_model.model.", "no module or parameter named 'base_model'"),
        "An adapter's tensors were loaded as the model's own weights.",
        "Give vLLM the base model as the model, and the adapter through --lora-modules or a LoRARequest, with a "
        "--max-lora-rank that fits. `servable-lora serve ADAPTER --print` shows the command.",
    ),
    KnownError(
        "missing-prefix",
        "adapter",
        ('assert parts[0] == "base_model"',),
        "A tensor's name lacks `base_model.model.`: the keys have no prefix, or a full lm_head.weight was saved.",
        f"{_FIX}: it renames the keys, and drops a copy that equals the base model's.",
    ),
    KnownError(
        "adapter-name-in-keys",
        "adapter",
        (".default.weight is unsupported LoRA weight",),
        "The adapter's name was left in its keys: a raw state dict was saved in place of save_pretrained().",
        f"{_FIX}: it renames them.",
    ),
    KnownError(
        "extra-tensor",
        "adapter",
        ("is unsupported LoRA weight", "is unsupported format"),
        "The adapter holds a tensor that is not a lora_A or lora_B, such as a full embedding or lm_head.",
        f"{_FIX}: it removes weights that equal the base model's. For trained ones, add --merge.",
        unless=("adapter-name-in-keys",),
    ),
    KnownError(
        "rank",
        "command",
        ("is greater than max_lora_rank", "above the MoE expert LoRA slot rank"),
        "The adapter's rank is above the server's limit, which is 16 by default.",
        "Start vLLM with a higher --max-lora-rank. `servable-lora serve` works it out.",
        needs_lora_flags=True,
    ),
    KnownError(
        "unexpected-module",
        "adapter",
        ("expected target modules in",),
        "The adapter has LoRA on a layer that this vLLM takes none on, often lm_head or embed_tokens, or it is for "
        "another architecture.",
        f"{_VERIFY}: it names the layers. Then try a later vLLM, or `servable-lora fix --merge`.",
    ),
    KnownError(
        "changed-base",
        "adapter",
        ("does not support init_lora_weights",),
        "The adapter was initialized by a method, such as PiSSA, that changed the base model's weights.",
        f"{_FIX}: it converts it to plain LoRA. Editing the config alone would serve a wrong model.",
    ),
    KnownError(
        "saved-module",
        "adapter",
        ("only supports modules_to_save",),
        "The adapter holds full modules (modules_to_save).",
        f"{_FIX}: it removes those that equal the base model's. Trained ones need --merge.",
    ),
    KnownError(
        "unsupported-feature",
        "adapter",
        (
            "does not yet support DoRA",
            "does not support LoRA bias",
            "Adapter bias",
            "not support Activated LoRA",
            "not support layer_replication",
            "not support block-diagonal",
            "not support QALoRA",
        ),
        "The adapter uses a variant of LoRA, such as DoRA or trained biases, that vLLM lacks.",
        f"{_FIX} with --merge, and serve the merged model.",
    ),
    KnownError(
        "new-vocabulary",
        "adapter",
        ("The embedding LoRA size", "is greater than lora_extra_vocab_size"),
        "The adapter was trained with another vocabulary than the base model has.",
        f"{_FIX} with --merge, and serve the merged model.",
    ),
    KnownError(
        "expert-layout",
        "command",
        ("contains fused 3D MoE weights",),
        "The adapter's experts are fused, and the server expects a pair for each expert.",
        f"`servable-lora serve` sets the flag and the request's field for it. To convert the adapter instead: {_FIX}.",
    ),
    KnownError(
        "wrong-base",
        "adapter",
        ("The size of tensor a … must match the size of tensor b",),
        "A tensor is wider than its layer: the adapter is for another base.",
        f"{_VERIFY}, with the served model as --base.",
        unless=_OTHER_STEPS,
        step=_FROM_DISK,
    ),
    KnownError(
        "damaged-file",
        "adapter",
        ("Error while deserializing header",),
        "The adapter's safetensors file is truncated, or is a Git LFS pointer.",
        "Copy or download it again.",
        step=_FROM_DISK,
    ),
    KnownError(
        "missing-file",
        "command",
        ("No adapter found for", "doesn't contain tensors", "No such file or directory … adapter_config.json"),
        "The server finds no adapter_config.json, or no weights, at that path. Rotation may have deleted the folder.",
        "Pass an absolute path that exists on the server's machine. Copies in the callback's export_dir always stay.",
    ),
    KnownError(
        "unpaired-tensor",
        "adapter",
        ("unsupported operand type(s) for *=: 'NoneType' and 'float'",),
        "A module has its lora_A and no lora_B.",
        "Save the adapter again with save_pretrained(), without filtering the state dict.",
    ),
    KnownError(
        "no-lora-support",
        "command",
        ("does not support LoRA yet", "LoRA is not supported for"),
        "vLLM has no LoRA support for this architecture.",
        f"{_FIX} with --merge, and serve the merged model.",
    ),
    KnownError(
        "ignored-embeddings",
        "command",
        ("Ignoring weights for disabled embedding modules",),
        "The server ignores the adapter's LoRA on the embeddings or lm_head.",
        "Start it with --enable-lora-embedding-modules.",
    ),
    KnownError(
        "no-effect",
        "adapter",
        ("No LoRA weights were applied",),
        "None of the adapter's names matches a layer, so the base model answers.",
        f"{_FIX}: it renames them.",
    ),
    KnownError(
        "triton-build",
        "environment",
        ("CalledProcessError.__init__() missing 1 required positional argument", "triton … CalledProcessError"),
        "Triton failed to compile or link LoRA's kernels, most often for lack of libcuda. The adapter is not at fault.",
        f"Look further up for a line from gcc or ld. {_DOCTOR}.",
        symptom=True,
    ),
    KnownError(
        "dummy-adapter",
        "server",
        ("lora … AssertionError", "lora … IndexError", "lora … must match the size of tensor b"),
        "vLLM has failed on the dummy adapter with which it starts, before it read any real one. This release cannot "
        "run LoRA on this model, or not with these flags.",
        f"{_VERIFY} with --vllm and --vllm-args. Then use another release, or `servable-lora fix --merge`.",
        symptom=True,
        step=_AT_THE_START,
    ),
    KnownError(
        "no-tensors",
        "adapter",
        ("lora … StopIteration",),
        "The adapter's weights file holds no LoRA tensors, as after a ZeRO-3 save that gathered nothing.",
        f"{_FIX}: it rebuilds them from a checkpoint's shards.",
        symptom=True,
        step=_FROM_DISK,
    ),
    KnownError(
        "partial-adapter",
        "adapter",
        ("lora … AssertionError",),
        "An assertion failed. As vLLM loads an adapter, that means a lora_B without its lora_A, or LoRA on only some "
        "of a layer's experts.",
        f"{_VERIFY}.",
        symptom=True,
        step=_FROM_DISK,
    ),
    KnownError(
        "load-failed",
        "adapter",
        ("Loading lora … failed", "lora … EngineDeadError"),
        "Loading an adapter failed, which can take the engine down with it. This log does not show why.",
        f"{_VERIFY}, or give this command the log from the first traceback on.",
        symptom=True,
        step=_FROM_DISK,
    ),
]
