"""The callback."""

import logging
from typing import Any, Literal, get_args

from transformers import TrainerCallback

from servable_lora.errors import PreflightError, UsageError
from servable_lora.report import VERDICT_WORDS, AdapterReport
from servable_lora.rules import Finding
from servable_lora.target.flags import parse_flags
from servable_lora.target.server import choose_target, parse_version
from servable_lora.training import preflight
from servable_lora.training.log import contained, logger, spelled_out
from servable_lora.training.patching import calling_trainer
from servable_lora.training.ranks import from_every_rank
from servable_lora.training.saves import Saves

Preflight = Literal["raise", "warn", "off"]

_LEVELS = {"servable": logging.INFO, "inconclusive": logging.WARNING, "unservable": logging.ERROR}


class ServableLoRA(TrainerCallback):  # type: ignore[misc]
    """Gathers, verifies and records every LoRA adapter that a trainer saves, so that vLLM serves it as trained.

    ```python
    trainer = SFTTrainer(..., peft_config=LoraConfig(), callbacks=[ServableLoRA()])
    trainer.train()
    trainer.save_model()  # verified, with servable_manifest.json beside it
    ```

    Args:
        vllm: The vLLM version that will serve the adapter. By default the installed one, else the newest known.
        vllm_args: The flags of a server that already exists, as one string.
        preflight: What to do, before the first step, about a set-up that can never be served.
    """

    def __init__(
        self, *, vllm: str | None = None, vllm_args: str | None = None, preflight: Preflight = "raise"
    ) -> None:
        if preflight not in get_args(Preflight):
            raise UsageError(f"preflight is {preflight!r}. It must be one of {get_args(Preflight)}.")
        self._preflight = preflight
        self._target = choose_target(
            None if vllm is None else parse_version(vllm), None if vllm_args is None else parse_flags(vllm_args)
        )
        self._saves: Saves | None = None
        self._told: set[Finding] = set()

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attach()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attach()  # again: `add_callback` misses `on_init_end`, and `train()` can replace the model
        saves, vocab_size, objection = self._saves, None, None
        if saves and args.should_save:
            with contained("check the set-up"):
                has_lora = saves.job.model is not None
                vocab_size = saves.run.base.vocab_size if has_lora and saves.run.base else None
                if self._preflight != "off":
                    objection = preflight.objection(saves.run) if has_lora else preflight.NO_LORA
        vocab_size, objection = from_every_rank((vocab_size, objection))[0]
        if saves:
            saves.base_vocab_size = vocab_size
        if objection and objection.fatal and self._preflight == "raise":
            raise PreflightError(f'{objection.message}\nTo train anyway, pass preflight="warn" to ServableLoRA.')
        if objection and args.should_save:
            logger.warning("%s", objection.message)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._saves:
            self._saves.release()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._saves:
            with contained("gather the final adapter"):
                self._saves.gather()  # the last point that every rank is sure to pass

    def _attach(self) -> None:
        if self._saves:
            self._saves.release()
        self._saves = None
        with contained("take hold of the trainer's saves, so none will be verified"):
            self._saves = Saves(calling_trainer(), self._target, self._announce)

    def _announce(self, reports: list[AdapterReport]) -> None:
        """One line a save. A finding is spelled out the first time, and named after that."""
        for report in reports:
            line = f"{report.path} is {VERDICT_WORDS[report.verdict]} on vLLM {report.target}"
            rules = ", ".join(dict.fromkeys(finding.rule for finding in report.findings))
            news = [finding for finding in report.findings if finding not in self._told]
            self._told.update(news)
            logger.log(_LEVELS[report.verdict], "%s (%s)%s", line, rules or "static check", spelled_out(news))
