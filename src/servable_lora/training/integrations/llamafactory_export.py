"""LLaMA-Factory: `llamafactory-cli export` compares the model that it has written with the trained one."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from servable_lora.artifacts.manifest import MANIFEST_FILE, read_manifest
from servable_lora.artifacts.report import VERDICT_WORDS, AdapterReport
from servable_lora.errors import NotServableError
from servable_lora.text import shell_command
from servable_lora.training.integrations.entry import arguments_from, without_traceback
from servable_lora.training.integrations.llamafactory import Config, as_settings, take_entry
from servable_lora.training.log import format_findings, logger
from servable_lora.workflows.comparing import compare


def export_and_compare(export: Callable[[], Any], config: Config, *, from_command_line: bool) -> Any:
    """The export's files stay as they are, whatever is found."""
    with without_traceback(from_command_line=from_command_line):
        entry, config = take_entry(config)
        arguments = arguments_from(entry)
        result = export()

        settings = config if isinstance(config, dict) else as_settings(config)
        adapters = _adapters(settings)
        if entry is False or not adapters:
            return result
        if arguments is None and not Path(adapters[-1], MANIFEST_FILE).is_file():
            return result

        row = _compared(adapters, settings)
        if row and row.verdict == "unservable" and (arguments or {}).get("on_failure", "warn") != "warn":
            raise NotServableError(f"The export in {settings['export_dir']} is not the trained model.")
        return result


def _adapters(settings: Mapping[str, Any]) -> list[str]:
    names = [name.strip() for name in str(settings.get("adapter_name_or_path") or "").split(",")]
    subfolder = f"/{settings['adapter_folder']}" if settings.get("adapter_folder") else ""
    return [f"{name}{subfolder}" for name in names if name]


def _compared(adapters: list[str], settings: Mapping[str, Any]) -> AdapterReport | None:
    export = str(settings["export_dir"])
    try:
        if len(adapters) > 1 and not _includes_the_others(Path(adapters[-1]), len(adapters) - 1):
            logger.warning("%s was not checked, because it is made of several adapters.", export)
            return None
        (row,) = compare(adapters[-1], export).adapters
    except Exception as error:  # a failure of ours must not fail the export
        logger.error("Could not check %s (%s: %s). The export is not affected.", export, type(error).__name__, error)
        return None

    kept = f" {row.smoke.kept.in_words()}." if row.smoke and row.smoke.kept else ""
    level = logging.INFO if row.verdict == "servable" else logging.WARNING
    again = shell_command(["servable-lora", "compare", adapters[-1], "--with", export])
    message = "The export in %s is %s.%s%s\n  See every stage with: %s"
    logger.log(level, message, export, VERDICT_WORDS[row.verdict], kept, format_findings(row.findings), again)
    return row


def _includes_the_others(last: Path, others: int) -> bool:
    """With `create_new_adapter`, the callback has joined the earlier adapters to the last one."""
    manifest = read_manifest(last)
    return manifest is not None and manifest.training is not None and len(manifest.training.merged_adapters) == others
