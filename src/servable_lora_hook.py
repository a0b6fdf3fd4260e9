"""Lets LLaMA-Factory accept the `servable_lora` entry in a config, or as a flag.

LLaMA-Factory has no plugin mechanism and refuses unknown keys, so `servable_lora_hook.pth` imports this module as
Python starts. It imports nothing, and does nothing until one of four modules of LLaMA-Factory is imported. It then
wraps a function or two there, which pass a config without the entry through unchanged.
SERVABLE_LORA_HOOK=0 switches it off.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

ENTRY = "servable"  # only the start of its name, so that a mistyped one gets advice


def has_entry(config: "Any") -> bool:
    start = ENTRY if isinstance(config, dict) else f"--{ENTRY}"
    return any(str(key).lower().startswith(start) for key in config)


def names_a_manifest(config: "Any") -> bool:
    """Whether one of its values is a folder that the callback has written, or a list that ends in one."""
    values = config.values() if isinstance(config, dict) else config
    for value in values:
        folder = str(value).rpartition("=")[2].rpartition(",")[2].strip()
        if folder and os.path.isfile(f"{folder}/servable_manifest.json"):  # noqa: PTH113
            return True
    return False


def wrap_run_exp(tuner: "Any") -> None:
    """Handle the entry in the `train` command."""
    original = tuner.run_exp
    read_args = tuner.read_args

    def run_exp(args: "Any" = None, callbacks: "Any" = None) -> "Any":
        config = read_args(args)
        if not has_entry(config):
            return original(args, callbacks)

        from servable_lora.training.integrations.llamafactory import run_with_entry

        return run_with_entry(original, config, callbacks, from_command_line=args is None)

    tuner.run_exp = run_exp


def wrap_export_model(tuner: "Any") -> None:
    """Compare the result of the `export` command, if it has the entry or its adapter was trained with the callback."""
    original = tuner.export_model
    read_args = tuner.read_args

    def export_model(args: "Any" = None) -> "Any":
        config = read_args(args)
        if not (has_entry(config) or names_a_manifest(config)):
            return original(args)

        from servable_lora.training.integrations.llamafactory_export import export_and_compare

        return export_and_compare(lambda: original(args), config, from_command_line=args is None)

    tuner.export_model = export_model


def wrap_tuner(tuner: "Any") -> None:
    wrap_run_exp(tuner)
    wrap_export_model(tuner)


def wrap_get_infer_args(parser: "Any") -> None:
    """Drop the entry before the `export`, `chat` and `api` commands parse their config."""
    original = parser.get_infer_args
    read_args = parser.read_args

    def get_infer_args(args: "Any" = None) -> "Any":
        config = read_args(args)
        if not has_entry(config):
            return original(args)

        from servable_lora.training.integrations.llamafactory import take_entry

        _, without_entry = take_entry(config)
        return original(without_entry)

    parser.get_infer_args = get_infer_args


def wrap_get_args(parser: "Any") -> None:
    """Handle the entry in every command under USE_V1=1, where one function both reads and parses the config."""
    original = parser.get_args
    loader = parser.OmegaConf

    def get_args(args: "Any" = None) -> "Any":
        config = args
        if args is None:
            config = sys.argv[1:]
            if config and config[0].endswith((".yaml", ".yml")):
                from_file = loader.load(config[0])
                overrides = loader.from_cli(config[1:])
                config = loader.to_container(loader.merge(from_file, overrides))
        if not has_entry(config):
            return original(args)

        from servable_lora.training.integrations.llamafactory_v1 import parse_with_entry

        return parse_with_entry(original, config)

    parser.get_args = get_args


def wrap_fit(module: "Any") -> None:
    """Apply the entry to training under USE_V1=1."""
    original = module.BaseTrainer.fit

    def fit(trainer: "Any") -> "Any":
        if getattr(trainer.args, "servable_lora", None) is None:
            return original(trainer)

        from servable_lora.training.integrations.llamafactory_v1 import fit_with_entry

        return fit_with_entry(original, trainer)

    module.BaseTrainer.fit = fit


WRAPPERS = {
    "llamafactory.train.tuner": wrap_tuner,
    "llamafactory.hparams.parser": wrap_get_infer_args,
    "llamafactory.v1.config.arg_parser": wrap_get_args,
    "llamafactory.v1.core.base_trainer": wrap_fit,
}


class TunerFinder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in WRAPPERS:
            return None
        spec = self._find_with_other_finders(name, path, target)
        if spec is None:
            return None

        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_wrap(module: "Any") -> None:
            execute(module)
            try:
                if module.__name__ == name:
                    WRAPPERS[name](module)
            except AttributeError:  # another version, which then refuses the entry by itself
                pass

        loader.exec_module = execute_and_wrap
        return spec

    def _find_with_other_finders(self, name: str, path: "Any", target: "Any") -> "ModuleSpec | None":
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec:
                return spec
        return None


if os.environ.get("SERVABLE_LORA_HOOK") != "0":
    sys.meta_path.insert(0, TunerFinder())
