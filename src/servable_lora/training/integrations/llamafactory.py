"""LLaMA-Factory: the `servable_lora` entry of its config. `servable_lora_hook` calls this."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from servable_lora.errors import NotServableError, PreflightError, UsageError
from servable_lora.smoke.settings import Smoke
from servable_lora.text import choices_hint
from servable_lora.training.arguments import Deployment
from servable_lora.training.callback import ServableLoRA
from servable_lora.training.run_info import Framework

ENTRY = "servable_lora"


def run_with_entry(
    run_exp: Callable[..., Any], config: dict[str, Any], callbacks: list[Any] | None, *, from_command_line: bool
) -> Any:
    config, callbacks = dict(config), list(callbacks or ())
    try:
        if typo := next((key for key in config if str(key).lower().startswith("servable") and key != ENTRY), None):
            raise UsageError(f"There is no entry {typo!r}. Did you mean {ENTRY!r}?")
        callback = callback_from(config.pop(ENTRY))
        if callback and not any(isinstance(other, ServableLoRA) for other in callbacks):
            callback._framework = Framework(
                loading={"cache_dir": config.get("cache_dir"), "revision": config.get("model_revision")},
                add_lora=f"Set finetuning_type: lora, or remove the {ENTRY} entry.",
                train_anyway=f"To train anyway, set {ENTRY}.preflight=warn.",
                setting_names={"modules_to_save": "additional_target or resize_vocab"},
                merged_adapters=_merged_adapters(config),
            )
            callbacks.append(callback)
        return run_exp(config, callbacks)
    except (UsageError, PreflightError, NotServableError) as error:
        if not from_command_line:
            raise
        print(f"{ENTRY}: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, UsageError) else 1) from None


def _merged_adapters(config: Mapping[str, Any]) -> tuple[str, ...]:
    """It merges all of them, or else trains the last one further (model/adapter.py, `_setup_lora_tuning`)."""
    names, inner = str(config.get("adapter_name_or_path") or ""), config.get("adapter_folder")
    paths = tuple(f"{name.strip()}/{inner}" if inner else name.strip() for name in names.split(",") if name.strip())
    return paths if config.get("create_new_adapter") else paths[:-1]


def callback_from(entry: object) -> ServableLoRA | None:
    if entry is None or isinstance(entry, bool):
        return ServableLoRA() if entry else None
    if not isinstance(entry, Mapping):
        raise UsageError(f"The entry is {entry!r}. It must be true, false, or a mapping of the callback's arguments.")
    options = _checked(entry, ServableLoRA)
    if isinstance(smoke := options.get("smoke"), Mapping):
        options["smoke"] = Smoke(**{"level": "engine", **_checked(smoke, Smoke)})
    if isinstance(deployment := options.get("deploy_to"), Mapping):
        options["deploy_to"] = Deployment(**{"to": (), **_checked(deployment, Deployment)})
    if isinstance(version := options.get("vllm"), float):
        if round(version, 1) == version:
            raise UsageError(f'YAML read vllm as the number {version}. Put it in quotes, as in "{version}0".')
        options["vllm"] = str(version)
    return ServableLoRA(**options)


def _checked(options: Mapping[str, Any], owner: type) -> dict[str, Any]:
    known = list(inspect.signature(owner).parameters)
    for name in options:
        if name not in known:
            raise UsageError(f"There is no option {name!r}. {choices_hint(str(name), known)}")
    return dict(options)
