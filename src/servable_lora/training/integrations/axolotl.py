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
        """A wrong entry is reported before the model and the data are loaded."""
        with without_traceback():
            if _callback_for(cfg) and cfg.get("relora"):
                raise UsageError(
                    "ReLoRA merges the adapter into the base model again and again, so its result is a whole model and "
                    "not an adapter. Remove the plugin from this config."
                )

    def add_callbacks_post_trainer(self, cfg: Any, trainer: Any) -> list[ServableLoRA]:
        self._callback = callback = _callback_for(cfg)
        if callback is None:
            return []
        logger.filters.insert(0, _as_axolotl_s_own)
        template, is_plain_text = _template_of_data(cfg, trainer), _is_plain_text(cfg)
        callback._framework = Framework(
            loading={"revision": cfg.revision_of_model},
            add_lora="Set adapter: lora, or remove the plugin.",
            train_anyway=f"To train anyway, set preflight: warn under {ENTRY}.",
            setting_names={"modules_to_save": "lora_modules_to_save"},
            template=template,
            prompts="chat" if template else "plain" if is_plain_text else "unknown",
            template_variables={} if cfg.rl else dict(cfg.chat_template_kwargs or {}),
        )
        return [callback]

    def post_train(self, cfg: Any, model: Any) -> None:
        """Axolotl calls this before its final save, and again after it."""
        if self._callback:
            self._callback.verify_if_missed(Path(cfg.output_dir), is_checkpoint=False)

    def post_train_unload(self, cfg: Any) -> None:
        self._callback = None


class _Callback(ServableLoRA):
    """Under FSDP2, Axolotl writes the adapter's files by itself, past `save_model` and `save_pretrained`."""

    def on_train_begin(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        with without_traceback():
            super().on_train_begin(args, state, control, **kwargs)

    def on_save(self, args: Arguments, state: State, control: Any, **kwargs: object) -> None:
        self.verify_if_missed(Path(args.output_dir, f"checkpoint-{state.global_step}"), is_checkpoint=True)
        super().on_save(args, state, control, **kwargs)

    def verify_if_missed(self, folder: Path, *, is_checkpoint: bool) -> None:
        with log_failure(f"verify {folder}"):
            if (training := self._training) and training.info.writes and (files := digests_in(folder)):
                manifest = look(folder, (), None).manifest
                if not (manifest and files.items() <= (manifest.beside or manifest.files).items()):
                    SaveSession(training, folder, is_checkpoint, started=training.changed_at).verify()


def _as_axolotl_s_own(record: logging.LogRecord) -> bool:
    """Axolotl hides what others log below a warning, and so the serve command."""
    record.name = f"axolotl.{logger.name}"
    return True


def _callback_for(cfg: Any) -> _Callback | None:
    entry = cfg.get(ENTRY)
    return None if (arguments := arguments_from(True if entry is None else entry)) is None else _Callback(**arguments)


def _template_of_data(cfg: Any, trainer: Any) -> str | None:
    """A dataset can have its own. One of another type than `chat_template` builds its prompts without any."""
    datasets = cfg.datasets or ()
    chats = [each for each in datasets if "chat_template" in str(each.get("type"))]
    with log_failure("read the chat templates of the datasets"):
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        templates = {
            get_chat_template_from_config(cfg, each if each.get("chat_template") else None, tokenizer) for each in chats
        }
        if len(templates) == 1 and len(chats) == len(datasets):
            return str(templates.pop())
    return None


def _is_plain_text(cfg: Any) -> bool:
    return all(each.get("type") in ("completion", "pretrain") for each in cfg.datasets or ())
