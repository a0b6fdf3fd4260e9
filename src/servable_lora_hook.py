"""Lets LLaMA-Factory accept the `servable_lora` entry in a training config.

LLaMA-Factory has no plugin mechanism and refuses unknown keys, so `servable_lora_hook.pth` imports this module as
Python starts. It imports nothing, and does nothing until LLaMA-Factory's tuner is imported. It then wraps that
module's `run_exp`, which passes a config without the entry through unchanged. SERVABLE_LORA_HOOK=0 switches it off.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

TUNER = "llamafactory.train.tuner"
ENTRY = "servable"  # only the start of its name, so that a mistyped one gets advice


class TunerFinder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != TUNER:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_wrap(module: "Any") -> None:
            execute(module)
            if module.__name__ == TUNER and hasattr(module, "run_exp") and hasattr(module, "read_args"):
                wrap_run_exp(module)

        loader.exec_module = execute_and_wrap
        return spec


def wrap_run_exp(tuner: "Any") -> None:
    original = tuner.run_exp

    def run_exp(args: "Any" = None, callbacks: "Any" = None) -> "Any":
        config = tuner.read_args(args)
        if not isinstance(config, dict) or not any(str(key).lower().startswith(ENTRY) for key in config):
            return original(args, callbacks)
        from servable_lora.training.integrations.llamafactory import run_with_entry

        return run_with_entry(original, config, callbacks, from_command_line=args is None)

    tuner.run_exp = run_exp


if os.environ.get("SERVABLE_LORA_HOOK") != "0":
    sys.meta_path.insert(0, TunerFinder())
