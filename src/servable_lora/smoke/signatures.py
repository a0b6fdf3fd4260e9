"""The errors that vLLM is known to give with LoRA, and what lies behind each."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from servable_lora.model.evidence import Evidence, SmokeResult


class Signature(NamedTuple):
    name: str
    fault: Literal["adapter", "environment", "command"]
    texts: tuple[str, ...]
    """Any of these shows it. `A … B` means that the log holds both, anywhere."""
    cause: str
    remedy: str
    symptom: bool = False
    """It follows from other causes, and is named only where none of them shows."""


_VERIFY = "Run `servable-lora verify ADAPTER`"
_FIX = "Run `servable-lora fix ADAPTER --out fixed`"
_DOCTOR = "`servable-lora doctor` checks this"

SIGNATURES = [
    Signature(
        "libcuda",
        "environment",
        ("cannot find -lcuda", "cannot find -l:libcuda", "libcuda.so cannot found", "libcuda.so.1: cannot open"),
        "Triton cannot link against the NVIDIA driver's library. It compiles LoRA's kernels on first use, which is "
        "why vLLM runs until LoRA is enabled. The adapter is not at fault.",
        "Set TRITON_LIBCUDA_PATH to the folder of libcuda.so.1, and make a link named libcuda.so there if it has none. "
        f"{_DOCTOR}.",
    ),
    Signature(
        "compiler",
        "environment",
        ("Failed to find C compiler",),
        "Triton needs a C compiler for LoRA's kernels, and finds none.",
        f"Install gcc, or name a compiler in CC. {_DOCTOR}.",
    ),
    Signature(
        "python-headers",
        "environment",
        ("Python.h: No such file", "'Python.h' file not found"),
        "Triton needs Python's headers for LoRA's kernels, and they are not installed.",
        f"Install the python3-dev package for this Python's version. {_DOCTOR}.",
    ),
    Signature(
        "no-kernels",
        "environment",
        ("no kernel image is available", "LoRA kernels require compute capability"),
        "This build of vLLM or torch has no kernels for this GPU. The adapter is not at fault.",
        f"Use a build for the GPU, or a newer GPU; {_DOCTOR}. FastChat's vllm_worker never passes an adapter to "
        "vLLM: give it a merged model (`servable-lora fix --merge`), or use `servable-lora serve`.",
    ),
    Signature(
        "bfloat16",
        "environment",
        ("Bfloat16 is only supported on GPUs with compute capability",),
        "This GPU is too old for bfloat16.",
        "Start vLLM with --dtype float16, and give `servable-lora verify` that flag in --vllm-args.",
    ),
    Signature(
        "driver",
        "environment",
        ("NVIDIA driver on your system is too old", "driver version is insufficient", "an unsupported toolchain"),
        "The NVIDIA driver is older than this build's CUDA needs.",
        f"Update the driver, or install a build for an earlier CUDA. {_DOCTOR}.",
    ),
    Signature(
        "no-gpu",
        "environment",
        ("Failed to infer device type", "No CUDA GPUs are available", "Found no NVIDIA driver"),
        "This build of vLLM needs a GPU, and finds none.",
        "Run it where there is one, or use --smoke loader, which needs none.",
    ),
    Signature(
        "memory",
        "environment",
        ("CUDA out of memory", "is less than desired GPU memory utilization", "No available memory for the cache"),
        "The GPU has too little free memory.",
        "Free some, spread the model over more GPUs, or change the share of memory that vLLM takes.",
    ),
    Signature(
        "empty-tensor",
        "adapter",
        ("lora … too many indices for tensor of dimension 1", "lora … IndexError: tuple index out of range"),
        "The adapter has empty or flat tensors: it was saved under ZeRO-3 or FSDP without being gathered. A small "
        "rank can work where a larger fails.",
        f"{_FIX}: it rebuilds them from a checkpoint's shards. Train with ServableLoRA() to prevent it.",
    ),
    Signature(
        "adapter-as-model",
        "command",
        ("KeyError: 'base_model.model.", "no module or parameter named 'base_model'"),
        "An adapter's tensors were loaded as the model's own weights.",
        "Give vLLM the base as the model, and the adapter through --lora-modules or a LoRARequest, with a "
        "--max-lora-rank that fits. `servable-lora serve ADAPTER --print` shows the command.",
    ),
    Signature(
        "missing-prefix",
        "adapter",
        ('assert parts[0] == "base_model"',),
        "A tensor's name lacks `base_model.model.`: the keys have no prefix, or a whole lm_head.weight was saved.",
        f"{_FIX}: it renames the keys, and drops a copy that equals the base's.",
    ),
    Signature(
        "adapter-name-in-keys",
        "adapter",
        (".default.weight is unsupported LoRA weight",),
        "The adapter's name was left in its keys: a raw state dict was saved in place of save_pretrained().",
        f"{_FIX}: it renames them.",
    ),
    Signature(
        "extra-tensor",
        "adapter",
        ("is unsupported LoRA weight", "is unsupported format"),
        "The adapter holds a tensor that is not a LoRA factor, such as a whole embedding, head or set of token rows.",
        f"{_FIX}: it drops what equals the base's. What was trained needs --merge.",
    ),
    Signature(
        "rank",
        "command",
        ("is greater than max_lora_rank", "above the MoE expert LoRA slot rank"),
        "The adapter's rank is above the server's limit, which is 16 by default.",
        "Start vLLM with a higher --max-lora-rank. `servable-lora serve` works it out.",
    ),
    Signature(
        "unexpected-module",
        "adapter",
        ("expected target modules in",),
        "The adapter has LoRA on a layer that this vLLM takes none on, often lm_head or embed_tokens, or it is for "
        "another architecture.",
        f"{_VERIFY}: it names the layers. Then try a later vLLM, or `servable-lora fix --merge`.",
    ),
    Signature(
        "changed-base",
        "adapter",
        ("does not support init_lora_weights",),
        "The adapter was initialised by a method, such as PiSSA, that changed the base's weights.",
        f"{_FIX}: it converts it to plain LoRA. Editing the config alone would serve a wrong model.",
    ),
    Signature(
        "saved-module",
        "adapter",
        ("only supports modules_to_save",),
        "The adapter holds whole modules (modules_to_save).",
        f"{_FIX}: it drops those that equal the base's. Trained ones need --merge.",
    ),
    Signature(
        "unsupported-feature",
        "adapter",
        (
            *("does not yet support DoRA", "does not support LoRA bias", "Adapter bias", "not support Activated LoRA"),
            *("not support layer_replication", "not support block-diagonal", "not support QALoRA"),
        ),
        "The adapter uses a variant of LoRA, such as DoRA or trained biases, that vLLM lacks.",
        f"{_FIX} with --merge, and serve the merged model.",
    ),
    Signature(
        "new-vocabulary",
        "adapter",
        ("The embedding LoRA size", "is greater than lora_extra_vocab_size"),
        "The adapter was trained with another vocabulary than the base has.",
        f"{_FIX} with --merge, and serve the merged model.",
    ),
    Signature(
        "expert-layout",
        "command",
        ("contains fused 3D MoE weights",),
        "The adapter's experts are fused, and the server expects a pair for each expert.",
        f"`servable-lora serve` sets the flag and the request's field for it. Or convert it: r{_FIX[1:]}.",
    ),
    Signature(
        "wrong-base",
        "adapter",
        ("The size of tensor a … must match the size of tensor b",),
        "A tensor is wider than its layer: the adapter is for another base.",
        f"{_VERIFY}, with the served model as --base.",
    ),
    Signature(
        "damaged-file",
        "adapter",
        ("Error while deserializing header",),
        "A safetensors file is cut short, or is a Git LFS pointer.",
        "Copy or download it again.",
    ),
    Signature(
        "missing-file",
        "command",
        ("No adapter found for", "doesn't contain tensors", "No such file or directory … adapter_config.json"),
        "The server finds no adapter_config.json, or no weights, at that path. Rotation may have deleted the folder.",
        "Give an absolute path that exists on the server's machine. The callback's export_dir keeps lasting copies.",
    ),
    Signature(
        "unpaired-tensor",
        "adapter",
        ("unsupported operand type(s) for *=: 'NoneType' and 'float'",),
        "A module has its lora_A and no lora_B.",
        "Save the adapter again with save_pretrained(), without filtering the state dict.",
    ),
    Signature(
        "no-lora-support",
        "command",
        ("does not support LoRA yet", "LoRA is not supported for"),
        "vLLM has no LoRA support for this architecture.",
        f"{_FIX} with --merge, and serve the merged model.",
    ),
    Signature(
        "ignored-embeddings",
        "command",
        ("Ignoring weights for disabled embedding modules",),
        "The server ignores the adapter's LoRA on the embeddings or lm_head.",
        "Start it with --enable-lora-embedding-modules.",
    ),
    Signature(
        "no-effect",
        "adapter",
        ("No LoRA weights were applied",),
        "None of the adapter's names matches a layer, so the base model answers.",
        f"{_FIX}: it renames them.",
    ),
    Signature(
        "triton-build",
        "environment",
        ("CalledProcessError.__init__() missing 1 required positional argument", "triton … CalledProcessError"),
        "Triton failed to compile or link LoRA's kernels, most often for lack of libcuda. The adapter is not at fault.",
        f"Look further up for a line from gcc or ld. {_DOCTOR}.",
        symptom=True,
    ),
    Signature(
        "no-tensors",
        "adapter",
        ("lora … StopIteration",),
        "The adapter's weights file holds no LoRA tensors, as after a ZeRO-3 save that gathered nothing.",
        f"{_FIX}: it rebuilds them from a checkpoint's shards.",
        symptom=True,
    ),
    Signature(
        "partial-adapter",
        "adapter",
        ("lora … AssertionError",),
        "An assertion failed. As vLLM loads an adapter, that means a lora_B without its lora_A, or LoRA on only some "
        "of a layer's experts.",
        f"{_VERIFY}.",
        symptom=True,
    ),
    Signature(
        "load-failed",
        "adapter",
        ("Loading lora … failed", "lora … EngineDeadError"),
        "Loading an adapter failed, which can take the engine down with it. This log does not show why.",
        f"{_VERIFY}, or give this command the log from the first traceback on.",
        symptom=True,
    ),
]

_NOISE = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]|\\[nrt]|[\s\\]+")
_BARE_ERROR = 200  # a text this short is an adapter's error alone, without the lines that would mention LoRA


def _squeeze(text: bytes) -> bytes:
    """Signatures are ASCII, so without zero bytes and white space, every encoding and line wrapping reads alike."""
    return _NOISE.sub(b"", text.replace(b"\0", b"")).lower()


def diagnose(log: bytes | Iterable[bytes]) -> list[Signature]:
    """The causes that a log shows, the likeliest root first."""
    wanted = {part: _squeeze(part.encode()) for each in SIGNATURES for text in each.texts for part in text.split(" … ")}
    found, window, size = set(), b"", 0
    for piece in [log] if isinstance(log, bytes) else log:
        window, size = window[-2000:] + piece, size + len(piece)
        squeezed = _squeeze(window)
        found |= {part for part, bare in wanted.items() if bare in squeezed}
    found |= {"lora"} if size < _BARE_ERROR else set()
    shown = [each for each in SIGNATURES if any(found.issuperset(text.split(" … ")) for text in each.texts)]
    if "adapter-name-in-keys" in (each.name for each in shown):
        shown = [each for each in shown if each.name != "extra-tensor"]
    return [each for each in shown if not each.symptom] or shown[:1]


def refusal(error: str, folder: Path, evidence: Evidence) -> SmokeResult:
    """The result for an adapter that vLLM failed on with this error, unless the environment is to blame."""
    causes = diagnose(error.encode(errors="replace"))
    error = re.sub(r"\{.{80,}?\}", "{...}", error.replace(str(folder.absolute()), folder.name))[:300].rstrip(". ")
    if causes and causes[0].fault == "environment":
        return SmokeResult("not-run", causes[0].cause, causes[0].remedy)
    remedy = f"{causes[0].cause} {causes[0].remedy}" if causes else "vLLM's log has the traceback."
    return SmokeResult("rejected", f"vLLM rejected the adapter: {error}.", remedy, evidence)
