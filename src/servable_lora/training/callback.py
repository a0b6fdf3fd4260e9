"""The callback."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers import TrainerCallback

from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import UsageError
from servable_lora.smoke.settings import Smoke
from servable_lora.storage.paths import StrPath
from servable_lora.training import live_model, trainer_info
from servable_lora.training.arguments import Deployment, OnFailure, Options, Preflight
from servable_lora.training.log import log_failure
from servable_lora.training.patching import Call, argument, calling_trainer, invoke, wrap_method
from servable_lora.training.run import Run
from servable_lora.training.saving.wrappers import SaveWrappers
from servable_lora.training.upstream import Arguments, State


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
        export_dir: A folder, or `s3://` or `gs://`, for copies of the adapters that checkpoint rotation never deletes.
        chats: Conversations like those of your data, on which the server's prompts are also compared with training's.
        stack: The adapters that you merged into the base model before this run. Each save is then joined with them.
        merge: Also write a merged model when training ends, into `merged` in the output folder.
        probe: Record the model's log-probabilities on a fixed text when training ends, for a later smoke test.
        deploy_to: Running servers on which to deploy the final or the best adapter: their URLs, or a `Deployment`.
        sglang: The SGLang version that will serve the adapter: alone, or beside vLLM if `vllm` is given too.
        sglang_args: As `vllm_args`.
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
        chats: Sequence[Sequence[Mapping[str, Any]] | Mapping[str, Any]] | None = None,
        stack: Sequence[StrPath] | StrPath | None = None,
        merge: bool = False,
        probe: bool = True,
        deploy_to: Deployment | Sequence[str] | str | None = None,
        sglang: str | None = None,
        sglang_args: str | None = None,
    ) -> None:
        options = Options.of(
            engines=EngineChoices.of(vllm=vllm, vllm_args=vllm_args, sglang=sglang, sglang_args=sglang_args),
            preflight=preflight,
            on_failure=on_failure,
            smoke=smoke,
            export_dir=export_dir,
            chats=chats,
            stack=stack,
            merge=merge,
            probe=probe,
            deploy_to=deploy_to,
        )
        self._run = Run(options)

    def on_init_end(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        self._attach()

    def on_train_begin(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        self._attach()  # again: `add_callback` misses `on_init_end`, and `train()` can replace the model
        self._run.begin(trainer_info.settings_of(args, state))

    def on_step_begin(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        self._run.begin_step()

    def on_optimizer_step(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        self._run.note_update()

    def on_step_end(self, args: Arguments, state: State, control: Any, **kwargs: object) -> None:
        if self._run.end_step(is_last=control.should_training_stop):
            control.should_save = True

    def on_save(self, args: Arguments, state: State, control: Any, **kwargs: object) -> None:
        if self._run.after_checkpoint():
            control.should_training_stop = True

    def on_train_end(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        """End the run here, because this is the last point that every rank is sure to pass."""
        has_loaded_best = args.load_best_model_at_end and state.best_model_checkpoint
        self._run.end(state.best_global_step if has_loaded_best else None)

    def _compute_loss(self, original: Callable[..., Any], call: Call) -> Any:
        self._run.see_batch(call.args[1] if len(call.args) > 1 else argument(call, "inputs"))
        return invoke(original, call)

    def _attach(self) -> None:
        """Wrap the save methods of the trainer that is calling us."""
        run = self._run
        earlier = run.state
        run.release()
        run.state = None
        others = []
        is_wrapped = False
        with log_failure("wrap the trainer's save methods, so no save will be verified"):
            trainer = calling_trainer()
            callbacks = trainer.callback_handler.callbacks
            others = [callback for callback in callbacks if isinstance(callback, ServableLoRA)]
            model = live_model.lora_model(trainer.model)
            run.lacks_lora = model is None
            if model is not None:
                info = trainer_info.describe(trainer, model, run.framework)
                shards = trainer_info.gather_for(trainer, model, info.sharding)
                state = run.attach(info, shards, trainer.model_wrapped, earlier)
                SaveWrappers(trainer, state)
                wrap_method(trainer, "compute_loss", self._compute_loss)
                is_wrapped = True

        if not is_wrapped:
            run.state = None
            if earlier:
                earlier.enabled = False
        if any(other._run.options != run.options for other in others):
            raise UsageError("The trainer has two ServableLoRA callbacks with different arguments. Keep one.")
