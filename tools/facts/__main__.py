"""Record what the installed vLLM does with LoRA on each architecture.

    python -m tools.facts FOLDER [--only-flags | ARCHITECTURE ...]      (or: make facts VLLM=0.35.0)

Class attributes do not say which layers get LoRA, so each model is built on the meta device and its LoRA manager is
asked. No GPU or weights are needed.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ.update(VLLM_LOGGING_LEVEL="CRITICAL", HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")
sys.path.insert(0, str(Path(__file__).parents[2] / "src/servable_lora/engines/vllm/scripts"))

import meta_model

meta_model.prepare()

import vllm
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.models import registry
from vllm.model_executor.models.interfaces import supports_lora

from tools.facts import configs, flags, layouts

# Drafters run no LoRA, and pooling models match names in further ways, which are not recorded.
GENERATIVE = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")


def describe(architecture: str, folder: Path) -> dict[str, Any]:
    facts: dict[str, Any] = {"lora": None}
    try:
        served_class = registry.ModelRegistry.models[architecture].load_model_cls()
        facts["lora"] = supports_lora(served_class)
        if served_class.__name__.startswith("Transformers"):
            facts["transformers_backend"] = True
        if facts["lora"] and any(architecture in getattr(registry, group) for group in GENERATIVE):
            facts["layout"] = layouts.of(configs.candidates(architecture, served_class), folder)
    except Exception as error:  # what cannot be imported or built stays unknown
        print(f"{architecture}: {type(error).__name__}: {str(error)[:400]!r}", file=sys.stderr)
    return facts


def main(output: str, *architectures: str) -> None:
    file = f"{vllm.__version__.partition('+')[0]}.json"
    flags.write(Path(output, "flags", file))
    if architectures == ("--only-flags",):
        return
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch
        names = sorted(architectures or registry.ModelRegistry.models)
        facts = {name: describe(name, Path(scratch, name)) for name in names}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(known)}" for name, known in facts.items())
    text = f'{{"quantizations": {json.dumps(sorted(QUANTIZATION_METHODS))},\n"architectures": {{\n{lines}\n}}}}\n'
    Path(output, file).write_text(text)
    counts = [sum(bool(known.get(key)) for known in facts.values()) for key in ("lora", "layout")]
    print(f"vLLM {vllm.__version__}: {len(facts)} architectures, {counts[0]} with LoRA, {counts[1]} built")


main(*sys.argv[1:])
