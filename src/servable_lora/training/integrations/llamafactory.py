"""LLaMA-Factory: the `servable_lora` entry of its config. `servable_lora_hook` calls this."""

import contextlib
from collections.abc import Callable, Mapping
from itertools import chain, pairwise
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
        if (callback := callback_from(entry)) and not any(isinstance(other, ServableLoRA) for other in callbacks):
            settings = config if isinstance(config, dict) else _as_settings(config)
            callback._framework = Framework(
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
            if callback and callback._training:
                callback._training.history.log_final_adapter()


def callback_from(entry: object) -> ServableLoRA | None:
    return None if (arguments := arguments_from(entry)) is None else ServableLoRA(**arguments)


def take_entry(config: Config) -> tuple[object, Config]:
    """The entry, and the rest. Among flags it is `--servable_lora True`, or such as `--servable_lora.vllm 0.35`."""
    if isinstance(config, dict):
        own = {key: value for key, value in config.items() if str(key).lower().startswith("servable")}
        rest: Config = {key: value for key, value in config.items() if key not in own}
    else:
        flags = [words for words in _flags(config) if words[0].lower().startswith("--servable")]
        own, rest = (
            _nested(_as_settings(list(chain(*flags)))),
            list(chain(*(w for w in _flags(config) if w not in flags))),
        )
    if typo := next((key for key in own if key != ENTRY), None):
        raise UsageError(f"There is no entry {typo!r}. Did you mean {ENTRY!r}?")
    return own.get(ENTRY), rest


def _flags(words: list[str]) -> list[list[str]]:
    starts = [place for place, word in enumerate(words) if word.startswith("--") or not place]
    return [words[start:end] for start, end in pairwise([*starts, len(words)])]


def _as_settings(words: list[str]) -> dict[str, Any]:
    """A value stays text, unless it is a truth value."""
    settings = {}
    for flag, *values in _flags(words):
        name, _, value = flag.removeprefix("--").partition("=")
        text = " ".join([value, *values]).strip() or "true"
        settings[name.replace("-", "_")] = {"true": True, "false": False}.get(text.lower(), text)
    return settings


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in sorted(settings.items()):  # so that `--servable_lora True` comes before its options
        *parents, leaf = name.split(".")
        inner = found
        for parent in parents:
            inner[parent] = inner[parent] if isinstance(inner.get(parent), dict) else {}
            inner = inner[parent]
        with contextlib.suppress(ValueError):
            value = float(value) if leaf in ("timeout", "gpu_memory") else value
        inner[leaf] = value
    return found | ({ENTRY: False} if settings.get(ENTRY) is False else {})


def _merged_adapters(config: Mapping[str, Any]) -> tuple[str, ...]:
    """It merges all of them, or else trains the last one further (model/adapter.py, `_setup_lora_tuning`)."""
    names, inner = str(config.get("adapter_name_or_path") or ""), config.get("adapter_folder")
    paths = tuple(f"{name.strip()}/{inner}" if inner else name.strip() for name in names.split(",") if name.strip())
    return paths if config.get("create_new_adapter") else paths[:-1]


def _data_has_tools(config: Mapping[str, Any]) -> bool:
    """It reads tools only from a column that `dataset_info.json` names (data/parser.py, `get_dataset_list`)."""
    names, place = config.get("dataset") or [], config.get("dataset_dir") or "data"
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # LLaMA-Factory explains a wrong entry itself
        info = place if isinstance(place, dict) else read_optional(Path(place, "dataset_info.json"))
        chosen = names.split(",") if isinstance(names, str) else names
        return any(info[name.strip()].get("columns", {}).get("tools") for name in chosen)
    return False
