"""Record what the installed vLLM does with LoRA on the requested architectures, or on all if none is requested.

Class attributes do not say which layers get LoRA, so each model is built on the meta device and its LoRA manager is
asked. No GPU or weights are needed.
"""

import gc
import json
import os
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

os.environ.update(VLLM_LOGGING_LEVEL="CRITICAL", HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")
sys.path.append(str(Path(__file__).parents[2] / "scripts"))

import meta_model

meta_model.prepare()

import argument_checks
import model_configs
import model_layouts
import parser_flags
import vllm
from packaging.requirements import Requirement
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.models import registry
from vllm.model_executor.models.interfaces import supports_lora

# vLLM does not register these, and falls back on its Transformers back end. A model that builds may still fail to run,
# so this lists only the models on which the tests run a forward pass.
UNREGISTERED = [
    f"{name}ForCausalLM" for name in ("BitNet", "Helium", "Ministral", "NanoChat", "Persimmon", "SolarOpen")
]


def describe(architecture: str, folder: Path, unknown: dict[str, str]) -> dict[str, Any]:
    """Return the facts about an architecture. If an error leaves some of them out, add that error to `unknown`."""
    facts: dict[str, Any] = {"lora": None}
    try:
        models = registry.ModelRegistry.models
        registered_model = models.get(architecture) or models["TransformersForCausalLM"]
        served_class = registered_model.load_model_cls()
        facts["lora"] = supports_lora(served_class)
        if served_class.__name__.startswith("Transformers"):
            facts["transformers_backend"] = True
        if architecture in registry._SPECULATIVE_DECODING_MODELS or architecture.endswith("ForMTP"):
            facts["draft"] = True
        elif facts["lora"]:
            facts.update(model_layouts.of(model_configs.candidates(architecture, served_class), folder))
    except Exception as error:  # what cannot be imported or built stays unknown
        message = " ".join(str(error).split())
        unknown[architecture] = f"{type(error).__name__}: {message[:300]}"
    return facts


def required_transformers() -> str:
    """Return the versions of transformers with which this vLLM can be installed."""
    for distribution in metadata.packages_distributions()["vllm"]:
        for text in metadata.requires(distribution) or ():
            requirement = Requirement(text)
            if requirement.name == "transformers":
                return str(requirement.specifier)
    return ""


def main(request_file: str, reply_file: str) -> None:
    registered = {*registry.ModelRegistry.models, *UNREGISTERED}
    requested = json.loads(Path(request_file).read_text())
    names = set(requested or registered)
    unregistered = sorted(names - registered)
    scratch = Path(reply_file).parent
    tempfile.tempdir = str(scratch)
    gc.freeze()  # the garbage collector would search the imported modules again for each model

    flags = parser_flags.flags_of(argument_checks.parser())
    quantizations = sorted(QUANTIZATION_METHODS)
    refusals = argument_checks.refused_with_lora(flags, scratch / "flags")
    architectures = {}
    unknown: dict[str, str] = {}
    if not unregistered:
        for name in sorted(names):
            architectures[name] = describe(name, scratch / name, unknown)

    reply = {
        "version": vllm.__version__,
        "flags": flags,
        "quantizations": quantizations,
        "transformers": required_transformers(),
        "refusals": refusals,
        "architectures": architectures,
        "unknown": unknown,
        "unregistered": unregistered,
    }
    Path(reply_file).write_text(json.dumps(reply))


if __name__ == "__main__":
    main(*sys.argv[1:])
