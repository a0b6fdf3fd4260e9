"""Axolotl: `plugins: [servable_lora.AxolotlPlugin]`, with the callback's arguments under `servable_lora`."""

import logging
from pathlib import Path
from typing import Any

import pydantic
from axolotl.integrations.base import BasePlugin
from axolotl.utils.chat_templates import get_chat_template_from_config

from servable_lora.artifacts.adapter import digests_in
from servable_lora.artifacts.discovery import look
from servable_lora.errors import UsageError
from servable_lora.training.callback import ServableLoRA
from servable_lora.training.integrations.entry import ENTRY, arguments_from, without_traceback
from servable_lora.training.log import log_failure, logger
from servable_lora.training.run_info import Framework
from servable_lora.training.saving.session import SaveSession
from servable_lora.training.upstream import Arguments, State


class Entry(pydantic.BaseModel):  # type: ignore[misc]
    servable_lora: Any = None


class AxolotlPlugin(BasePlugin):  # type: ignore[misc]
    _callback: "_Callback | None" = None

    def get_input_args(self) -> str:
        return f"{__name__}.Entry"

    def register(self, cfg: Any) -> None:
        """Report a wrong entry before the model and the data are loaded."""
        with without_traceback():
            if _callback_for(cfg) and cfg.get("relora"):
                raise UsageError(
                    "ReLoRA merges the adapter into the base model again and again, so its result is a whole model and "
                    "not an adapter. Remove the plugin from this config."
                )

    def add_callbacks_post_trainer(self, cfg: Any, trainer: Any) -> list[ServableLoRA]:
        callback = _callback_for(cfg)
        self._callback = callback
        if callback is None:
            return []

        logger.filters.insert(0, _log_as_axolotl)
        callback._run.framework = Framework(
            loading={"revision": cfg.revision_of_model},
            add_lora="Set adapter: lora, or remove the plugin.",
            train_anyway=f"To train anyway, set preflight: warn under {ENTRY}.",
            setting_names={"modules_to_save": "lora_modules_to_save"},
            template=_template_of_data(cfg, trainer),
            template_variables={} if cfg.rl else dict(cfg.chat_template_kwargs or {}),
        )
        return [callback]

    def post_train(self, cfg: Any, model: Any) -> None:
        """Verify the final adapter if that was missed. Axolotl calls this before its final save, and again after it."""
        if self._callback:
            self._callback.verify_if_missed(Path(cfg.output_dir), is_checkpoint=False)

    def post_train_unload(self, cfg: Any) -> None:
        self._callback = None


class _Callback(ServableLoRA):
    """Also verifies the files that Axolotl writes under FSDP2, where it bypasses `save_model` and `save_pretrained`."""

    def on_train_begin(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        with without_traceback():
            super().on_train_begin(args, state, control, **kwargs)

    def on_save(self, args: Arguments, state: State, control: Any, **kwargs: object) -> None:
        self.verify_if_missed(Path(args.output_dir, f"checkpoint-{state.global_step}"), is_checkpoint=True)
        super().on_save(args, state, control, **kwargs)

    def verify_if_missed(self, folder: Path, *, is_checkpoint: bool) -> None:
        """Verify the adapter in the folder, unless a manifest already records its files."""
        with log_failure(f"verify {folder}"):
            training = self._run.state
            if not training or not training.info.settings.writes:
                return
            files = digests_in(folder)
            if not files:
                return

            manifest = look(folder, (), None).manifest
            if manifest:
                recorded = manifest.beside or manifest.files
                if files.items() <= recorded.items():
                    return
            SaveSession(training, folder, is_checkpoint, started=training.changed_at).verify()


def _log_as_axolotl(record: logging.LogRecord) -> bool:
    """Make our log records look like Axolotl's own.

    Axolotl hides what other libraries log below a warning, which would hide the serve command.
    """
    record.name = f"axolotl.{logger.name}"
    return True


def _callback_for(cfg: Any) -> _Callback | None:
    entry = cfg.get(ENTRY)
    if entry is None:
        entry = True
    arguments = arguments_from(entry)
    if arguments is None:
        return None
    return _Callback(**arguments)


def _template_of_data(cfg: Any, trainer: Any) -> str | None:
    """Return the chat template that all datasets use, or None if there is no such template.

    A dataset can have its own template. A dataset whose type is not `chat_template` builds its prompts without one.
    """
    datasets = cfg.datasets or ()
    chat_datasets = [dataset for dataset in datasets if "chat_template" in str(dataset.get("type"))]
    with log_failure("read the chat templates of the datasets"):
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        templates = set()
        for dataset in chat_datasets:
            dataset_config = dataset if dataset.get("chat_template") else None
            templates.add(get_chat_template_from_config(cfg, dataset_config, tokenizer))
        if len(templates) == 1 and len(chat_datasets) == len(datasets):
            return str(templates.pop())
    return None
