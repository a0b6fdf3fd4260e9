"""The callback."""

import os
from pathlib import Path
from typing import Any, Literal, get_args

from transformers import TrainerCallback

from servable_lora.errors import PreflightError, UsageError
from servable_lora.model.files import expanded
from servable_lora.smoke.options import Smoke, as_smoke
from servable_lora.smoke.tester import Tester
from servable_lora.target.server import Wish
from servable_lora.text import nearest
from servable_lora.training import preflight
from servable_lora.training.job import Job
from servable_lora.training.log import contained, logger
from servable_lora.training.outcomes import OnFailure, Outcomes
from servable_lora.training.patching import calling_trainer
from servable_lora.training.ranks import from_every_rank
from servable_lora.training.saves import Saves

Preflight = Literal["raise", "warn", "off"]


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
        on_failure: What to do about a checkpoint that is not servable.
        smoke: Also try the adapters in a real vLLM: `"loader"`, `"engine"`, a running server's URL, or a `Smoke`.
        export_dir: A folder for serve-ready copies that checkpoint rotation never deletes.
    """

    def __init__(
        self,
        *,
        vllm: str | None = None,
        vllm_args: str | None = None,
        preflight: Preflight = "raise",
        on_failure: OnFailure = "warn",
        smoke: Smoke | str | None = None,
        export_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        preflight = "off" if preflight is False else preflight  # type: ignore[comparison-overlap]  # YAML's bare `off`
        for name, value, choices in [("preflight", preflight, Preflight), ("on_failure", on_failure, OnFailure)]:
            if value not in get_args(choices):
                raise UsageError(f"{name} cannot be {value!r}. {nearest(str(value), get_args(choices))}")
        if not isinstance(export_dir, str | os.PathLike | None) or (export_dir and Path(export_dir).is_file()):
            raise UsageError(f"export_dir is {export_dir!r}. It must be the path of a folder.")
        self._preflight, self._on_failure = preflight, on_failure
        self._export_dir = expanded(export_dir).absolute() if export_dir else None
        self._wish, self._smoke = Wish.of(vllm, vllm_args), as_smoke(smoke)
        self._loading: dict[str, Any] = {}
        self._saves: Saves | None = None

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
        views = from_every_rank((saves is not None, vocab_size, objection))
        _, vocab_size, objection = views[0]
        if saves and not all(attached for attached, *_ in views):  # or its gathers would wait for that rank
            saves.stand_down()
            saves = self._saves = None
        if saves:
            saves.base_vocab_size = vocab_size
        if objection and objection.fatal and self._preflight == "raise":
            raise PreflightError(f'{objection.message}\nTo train anyway, give the callback preflight="warn".')
        if objection and saves and args.should_save:
            logger.warning("%s", objection.message)
            saves.outcomes.told.update(objection.findings)
        if saves:
            saves.keep_initial_adapters()
            if saves.trials:
                saves.trials.begin()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._saves:
            self._saves.release()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._saves:
            self._saves.outcomes.act(calling_trainer(), control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (saves := self._saves) is None:
            return
        if args.load_best_model_at_end and state.best_model_checkpoint and args.should_save and saves.job.model:
            with contained("note the best step"):
                saves.run.best_step = state.best_global_step
        # The last point that every rank is sure to pass.
        if saves.trials:
            saves.trials.record()
        with contained("gather the final adapter"):
            saves.gather()
        if saves.trials:
            saves.trials.end(lambda: saves.run)
        saves.outcomes.finish()

    def _attach(self) -> None:
        if earlier := self._saves:
            earlier.release()
        self._saves, others = None, []
        with contained("take hold of the trainer's saves, so none will be verified"):
            trainer = calling_trainer()
            others = [each for each in trainer.callback_handler.callbacks if isinstance(each, ServableLoRA)]
            job = Job.of(trainer, self._loading)
            wish = self._wish
            if self._smoke and job.writes:
                with contained("ask the smoke test's vLLM for its version"):
                    wish = Tester(self._smoke).aim(wish)
            outcomes = Outcomes(job, self._on_failure, self._export_dir)
            self._saves = Saves(trainer, job, wish.target(), outcomes, self._smoke)
        if earlier and self._saves is None:
            earlier.stand_down()
        if any(other._options != self._options for other in others):
            raise UsageError("The trainer has two ServableLoRA callbacks with different arguments. Keep one.")

    @property
    def _options(self) -> tuple[object, ...]:
        return self._wish, self._preflight, self._on_failure, self._smoke, self._export_dir
