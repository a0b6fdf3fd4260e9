"""LLaMA-Factory: the `servable_lora` entry of its config. `servable_lora_hook` calls this."""

import contextlib
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from servable_lora.errors import UsageError
from servable_lora.formats.small_files import read_optional
from servable_lora.training.callback import ServableLoRA
from servable_lora.training.integrations.entry import ENTRY, arguments_from, without_traceback
from servable_lora.training.run_info import Framework

Config = dict[str, Any] | list[str]


def run_with_entry(
    run_exp: Callable[..., Any], config: Config, callbacks: list[Any] | None, *, from_command_line: bool
) -> Any:
    callbacks = list(callbacks or ())
    with without_traceback(from_command_line=from_command_line):
        entry, config = take_entry(config)
        callback = callback_from(entry)
        if callback and not any(isinstance(other, ServableLoRA) for other in callbacks):
            settings = config if isinstance(config, dict) else as_settings(config)
            callback._run.framework = Framework(
                loading={"cache_dir": settings.get("cache_dir"), "revision": settings.get("model_revision")},
                add_lora=f"Set finetuning_type: lora, or remove the {ENTRY} entry.",
                train_anyway=f"To train anyway, set {ENTRY}.preflight=warn.",
                setting_names={"modules_to_save": "additional_target or resize_vocab"},
                merged_adapters=_merged_adapters(settings),
                data_has_tools=_data_has_tools(settings),
                saves_at_end=True,
            )
            callbacks.append(callback)

        try:
            return run_exp(config, callbacks)
        finally:
            if callback and callback._run.state:
                callback._run.state.history.log_final_adapter()


def callback_from(entry: object) -> ServableLoRA | None:
    arguments = arguments_from(entry)
    if arguments is None:
        return None
    return ServableLoRA(**arguments)


def take_entry(config: Config) -> tuple[object, Config]:
    """Return the entry and the rest of the config.

    As flags, the entry is `--servable_lora True`, or options such as `--servable_lora.vllm 0.35`.
    """
    rest: Config
    if isinstance(config, dict):
        own = {key: value for key, value in config.items() if str(key).lower().startswith("servable")}
        rest = {key: value for key, value in config.items() if key not in own}
    else:
        own_words = []
        rest = []
        for words in _flags(config):
            if words[0].lower().startswith("--servable"):
                own_words.extend(words)
            else:
                rest.extend(words)
        own = _nested(as_settings(own_words))

    for key in own:
        if key != ENTRY:
            raise UsageError(f"There is no entry {key!r}. Did you mean {ENTRY!r}?")
    return own.get(ENTRY), rest


def _flags(words: list[str]) -> list[list[str]]:
    """Split a command line into one list for each flag, which holds the flag and its values."""
    starts = [index for index, word in enumerate(words) if word.startswith("--") or index == 0]
    return [words[start:end] for start, end in pairwise([*starts, len(words)])]


def as_settings(words: list[str]) -> dict[str, Any]:
    """Return the flags' values by name. A value stays a string, unless it is `true` or `false`."""
    booleans = {"true": True, "false": False}
    settings = {}
    for flag, *values in _flags(words):
        name, _, value = flag.removeprefix("--").partition("=")
        text = " ".join([value, *values]).strip() or "true"
        settings[name.replace("-", "_")] = booleans.get(text.lower(), text)
    return settings


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn settings with dotted names into nested dictionaries."""
    nested: dict[str, Any] = {}
    for name, value in sorted(settings.items()):  # so that `--servable_lora True` comes before its options
        *parents, leaf = name.split(".")
        inner = nested
        for parent in parents:
            if not isinstance(inner.get(parent), dict):
                inner[parent] = {}
            inner = inner[parent]

        if leaf in ("timeout", "gpu_memory") and isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = float(value)
        inner[leaf] = value

    if settings.get(ENTRY) is False:
        nested[ENTRY] = False
    return nested


def _merged_adapters(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the adapters that LLaMA-Factory merges into the base model before training.

    With `create_new_adapter` it merges all of them. Otherwise it trains the last one further (model/adapter.py,
    `_setup_lora_tuning`).
    """
    names = str(config.get("adapter_name_or_path") or "").split(",")
    paths = [name.strip() for name in names if name.strip()]
    subfolder = config.get("adapter_folder")
    if subfolder:
        paths = [f"{path}/{subfolder}" for path in paths]

    if config.get("create_new_adapter"):
        return tuple(paths)
    return tuple(paths[:-1])


def _data_has_tools(config: Mapping[str, Any]) -> bool:
    """Whether a dataset has tools.

    LLaMA-Factory reads them only from a column that `dataset_info.json` names (data/parser.py, `get_dataset_list`).
    """
    names = config.get("dataset") or []
    dataset_dir = config.get("dataset_dir") or "data"
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # LLaMA-Factory explains a wrong entry itself
        info = dataset_dir if isinstance(dataset_dir, dict) else read_optional(Path(dataset_dir, "dataset_info.json"))
        if isinstance(names, str):
            names = names.split(",")
        return any(info[name.strip()].get("columns", {}).get("tools") for name in names)
    return False
