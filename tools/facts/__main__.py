"""Record what the installed vLLM does with LoRA on each architecture.

    python -m tools.facts FOLDER [--only-flags] [--missing] [ARCHITECTURE ...]      (or: make facts VLLM=0.35.0)

Class attributes do not say which layers get LoRA, so each model is built on the meta device and its LoRA manager is
asked. No GPU or weights are needed. With `--missing` or names, the rest of the record stays as it is.
"""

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
from vllm.entrypoints.cli import serve
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.models import registry
from vllm.model_executor.models.interfaces import supports_lora
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tools.facts import configs, flags, layouts, store

# vLLM does not register these, and falls back on its Transformers back end. That one builds does not show that it
# runs, so only those are listed that the tests run a forward pass on.
UNREGISTERED = [
    f"{name}ForCausalLM" for name in ("BitNet", "Helium", "Ministral", "NanoChat", "Persimmon", "SolarOpen")
]


def describe(architecture: str, folder: Path) -> dict[str, Any]:
    facts: dict[str, Any] = {"lora": None}
    try:
        models = registry.ModelRegistry.models
        served_class = (models.get(architecture) or models["TransformersForCausalLM"]).load_model_cls()
        facts["lora"] = supports_lora(served_class)
        if served_class.__name__.startswith("Transformers"):
            facts["transformers_backend"] = True
        if architecture in registry._SPECULATIVE_DECODING_MODELS or architecture.endswith("ForMTP"):
            facts["draft"] = True
        elif facts["lora"]:
            facts["layout"] = layouts.of(configs.candidates(architecture, served_class), folder)
    except Exception as error:  # what cannot be imported or built stays unknown
        print(f"{architecture}: {type(error).__name__}: {str(error)[:700]!r}", file=sys.stderr)
    return facts


def main(output: str, *chosen: str) -> None:
    file = Path(output, f"{vllm.__version__.partition('+')[0]}.json")
    flags.write(serve.make_arg_parser(FlexibleArgumentParser()), Path(output, "flags", file.name))
    facts = store.read(file)["architectures"]
    names = [name for name in chosen or [*registry.ModelRegistry.models, *UNREGISTERED] if not name.startswith("--")]
    if "--missing" in chosen:
        names += [name for name, known in facts.items() if known["lora"] and "layout" not in known]
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch
        facts |= {name: describe(name, Path(scratch, name)) for name in sorted(set(names))}
    store.write(file, facts, quantizations=sorted(QUANTIZATION_METHODS))
    counts = [sum(bool(known.get(key)) for known in facts.values()) for key in ("lora", "layout")]
    print(f"vLLM {vllm.__version__}: {len(facts)} architectures, {counts[0]} with LoRA, {counts[1]} built")


if __name__ == "__main__":
    main(*sys.argv[1:])
