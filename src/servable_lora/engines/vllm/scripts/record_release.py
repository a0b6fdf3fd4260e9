"""Record what the installed vLLM does with LoRA on the architectures in the request, or else on all.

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
sys.path.append(str(Path(__file__).parents[2] / "scripts"))

import meta_model

meta_model.prepare()

import model_configs
import model_layouts
import parser_flags
import vllm
from vllm.entrypoints.cli import serve
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.models import registry
from vllm.model_executor.models.interfaces import supports_lora
from vllm.utils.argparse_utils import FlexibleArgumentParser

# vLLM does not register these, and falls back on its Transformers back end. That one builds does not show that it
# runs, so only those are listed that the tests run a forward pass on.
UNREGISTERED = [
    f"{name}ForCausalLM" for name in ("BitNet", "Helium", "Ministral", "NanoChat", "Persimmon", "SolarOpen")
]


def describe(architecture: str, folder: Path, unknown: dict[str, str]) -> dict[str, Any]:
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
            facts["layout"] = model_layouts.of(model_configs.candidates(architecture, served_class), folder)
    except Exception as error:  # what cannot be imported or built stays unknown
        unknown[architecture] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return facts


def main(request_file: str, reply_file: str) -> None:
    registered = {*registry.ModelRegistry.models, *UNREGISTERED}
    names, unknown = set(json.loads(Path(request_file).read_text()) or registered), dict[str, str]()
    tempfile.tempdir = scratch = str(Path(reply_file).parent)
    unregistered = sorted(names - registered)
    reply = {
        "version": vllm.__version__,
        "flags": parser_flags.flags_of(serve.make_arg_parser(FlexibleArgumentParser())),
        "quantizations": sorted(QUANTIZATION_METHODS),
        "architectures": {
            name: describe(name, Path(scratch, name), unknown) for name in sorted(names) if not unregistered
        },
        "unknown": unknown,
        "unregistered": unregistered,
    }
    Path(reply_file).write_text(json.dumps(reply))


if __name__ == "__main__":
    main(*sys.argv[1:])
