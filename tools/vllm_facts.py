"""Record what the installed vLLM does with LoRA on each architecture.

    python tools/vllm_facts.py OUTPUT.json [ARCHITECTURE ...]      (or: make facts VLLM=0.35.0)

Class attributes do not say which layers get LoRA, so each model is built twice on the meta device, by transformers
and by vLLM, and every layer that PEFT could adapt is looked up in vLLM's LoRA manager. No GPU or weights are needed.
"""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    VLLM_LOGGING_LEVEL="CRITICAL",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    TRANSFORMERS_VERBOSITY="error",
)

import torch
import transformers
import vllm
import vllm.v1.worker.cpu.shm  # replaces the CUDA calls that model constructors make
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.interfaces import supports_lora
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms import current_platform

Rename = tuple[str, str, int]  # the pattern, replacement and count of one `re.sub`


def build(config: Any, folder: Path) -> Any:
    """vLLM's LoRA manager around a model without weights."""
    config.save_pretrained(folder)
    options = {"enable_lora": True, "enforce_eager": True, "skip_tokenizer_init": True}
    if hasattr(EngineArgs, "enable_lora_embedding_modules"):
        options["enable_lora_embedding_modules"] = True
    settings = EngineArgs(str(folder), dtype="bfloat16", max_model_len=64, **options).create_engine_config()
    with set_current_vllm_config(settings):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{folder.parent}/group", 0, backend="gloo")
        destroy_model_parallel()  # the groups depend on the model: only one with experts gets an expert group
        ensure_model_parallel_initialized(1, 1)
        with torch.device("meta"):
            model = initialize_model(settings)
            worker = LRUCacheWorkerLoRAManager(settings, torch.device("meta"), model.embedding_modules)
            worker.create_lora_manager(model, settings)
    return worker._adapter_manager


def as_renames(mapper: Any) -> list[Rename]:
    """A `WeightsMapper` as regular expressions, in the order in which its rules fire."""
    if mapper is None:
        return []
    return [
        *((p, r.target_patterns[0], 1) for r in mapper.orig_to_new_renaming for p in r.source_patterns),
        *((pattern.pattern, new, 0) for pattern, new in mapper.orig_to_new_regex.items()),
        *((re.escape(old), new, 1) for old, new in mapper.orig_to_new_substr.items()),
        *((f"^{re.escape(old)}", new, 1) for old, new in mapper.orig_to_new_prefix.items()),
        *((f"{re.escape(old)}$", new, 1) for old, new in mapper.orig_to_new_suffix.items()),
    ]


def layout(model_class: Any, folder: Path) -> dict[str, Any]:
    config = model_class.config_class(architectures=[model_class.__name__], tie_word_embeddings=False)
    with torch.device("meta"):
        trained = model_class(config)
    manager = build(config, folder)
    if manager.is_pooling_model:
        raise ValueError("a pooling model matches names in further ways, which are not recorded")
    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    mapper = mapper and mapper.get_rename_mapper()
    renames = [rule for rule in as_renames(mapper) if not re.search(r"LayerNorm|weight_[gv]", rule[0])]
    packing = manager.packed_modules_mapping
    accepted = {part for name in manager.supported_lora_modules for part in packing.get(name, [name])}
    wrapped = {part for name in manager.modules for part in manager.packed_modules.get(name, [name])}
    embeddings = (trained.get_input_embeddings(), trained.get_output_embeddings())

    # Llama 4 reorders the rows of these weights as it loads them, so reaching the layer does not show a right update.
    reorders = any(hasattr(module, "permute_qk_weight_for_rotary") for module in manager.model.modules())

    fates = defaultdict(set)
    for name, module in trained.named_modules():
        if not isinstance(module, torch.nn.Linear | torch.nn.Embedding) or ".experts" in name:
            continue
        if reorders and name.endswith(("q_proj", "k_proj")):
            continue
        key = f"{name}.lora_A.weight"
        served, _ = parse_fine_tuned_lora_name(key, mapper)
        for pattern, new, count in renames:
            key = re.sub(pattern, new, key, count=count)
        if key != f"{served}.lora_A.weight":
            raise ValueError(f"the recorded renames turn {name} into {key}, and vLLM into {served}")
        if served.rpartition(".")[2] not in accepted or served in getattr(manager, "unsupported_lora_modules", ()):
            fate = "rejected"
        elif served in wrapped:
            fate = "embedding" if module in embeddings else "applied"
        elif manager._get_punica_wrapper(served) is None and manager.model.supports_tower_connector_lora:
            fate = "tower"
        else:
            fate = "ignored"
        fates[re.sub(r"(?<=\.)\d+(?=\.)", "*", served)].add(fate)

    # A name that fares differently from one layer to the next is left out, and so stays unknown.
    modules = defaultdict(list)
    for name, seen in sorted(fates.items()):
        if len(seen) == 1:
            modules[seen.pop()].append(name)
    if "applied" not in modules:
        raise ValueError("no layer matches, so adapters for it are named after another class")
    facts = {"renames": renames, "modules": modules}
    if manager.supports_mm and hasattr(manager, "_get_text_lora_name"):
        facts["text_prefix"] = manager.mm_mapping.language_model[0].rstrip(".") + "."
    return facts


def describe(architecture: str, folder: Path) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    try:
        served_class = ModelRegistry.models[architecture].load_model_cls()
        ModelRegistry.register_model(architecture, served_class)  # or vLLM starts a process to inspect it
        facts["lora"] = supports_lora(served_class)
        if facts["lora"]:
            facts["layout"] = layout(getattr(transformers, architecture), folder)
    except Exception as error:  # what cannot be imported or built stays unknown
        print(f"{architecture}: {type(error).__name__}: {str(error)[:160]!r}", file=sys.stderr)
    return facts


def main(output: str, *architectures: str) -> None:
    type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
    for kernel in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_quick", "gelu_new", "gelu_fast"):
        if not hasattr(torch.ops._C, kernel):  # activations look these up as they are built, and nothing runs
            setattr(torch.ops._C, kernel, None)
    # Experts need GPU kernels. Leave them unwrapped, so that the other layers of their models can be looked up.
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    for wrapper in (FusedMoEWithLoRA, FusedMoE3DWithLoRA):
        wrapper.can_replace_layer = classmethod(lambda cls, *args, **kwargs: False)
    with tempfile.TemporaryDirectory() as scratch:
        names = sorted(architectures or ModelRegistry.models)
        facts = {name: describe(name, Path(scratch, name)) for name in names}
    lines = [f"{json.dumps(name)}: {json.dumps(known)}" for name, known in facts.items() if known]
    Path(output).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"vLLM {vllm.__version__}: {sum('layout' in known for known in facts.values())} of {len(facts)} built")


if __name__ == "__main__":
    main(*sys.argv[1:])
