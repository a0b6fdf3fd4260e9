"""The callback."""

import gc
import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
from transformers import TrainerCallback

from servable_lora.engines.choice import TargetOptions
from servable_lora.errors import PreflightError, UsageError
from servable_lora.formats.chat_templates import as_chats
from servable_lora.smoke.settings import Smoke, as_smoke
from servable_lora.smoke.tester import SmokeTester
from servable_lora.storage import temporary
from servable_lora.storage.deadlines import within
from servable_lora.storage.object_storage import Bucket, is_url
from servable_lora.storage.paths import StrPath, as_names, expanded
from servable_lora.text import choices_hint
from servable_lora.training import ending, initial_adapter, live_model
from servable_lora.training.arguments import Deployment, OnFailure, Options, Preflight
from servable_lora.training.log import log_failure, logger
from servable_lora.training.patching import calling_trainer
from servable_lora.training.preflight import check_setup, without_lora
from servable_lora.training.run_info import Framework, RunInfo
from servable_lora.training.saving.wrappers import SaveWrappers
from servable_lora.training.sharding.gather import gather_for
from servable_lora.training.sharding.ranks import from_every_rank
from servable_lora.training.smoke_scheduler import time_to_spare
from servable_lora.training.training_run import TrainingRun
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
        preflight = "off" if preflight is False else preflight  # type: ignore[comparison-overlap]  # YAML's bare `off`
        for name, value, choices in [("preflight", preflight, Preflight), ("on_failure", on_failure, OnFailure)]:
            if value not in get_args(choices):
                raise UsageError(f"{name} cannot be {value!r}. {choices_hint(str(value), get_args(choices))}")
        if not isinstance(export_dir, str | os.PathLike | None) or (export_dir and Path(export_dir).is_file()):
            raise UsageError(f"export_dir is {export_dir!r}. It must be the path of a folder.")
        if wrong := next(
            (name for name, value in {"merge": merge, "probe": probe}.items() if type(value) is not bool), None
        ):
            raise UsageError(f"{wrong} must be true or false.")
        self._options = Options(
            target=TargetOptions.of(vllm, vllm_args, sglang, sglang_args),
            preflight=preflight,
            on_failure=on_failure,
            smoke=as_smoke(smoke),
            export_dir=_export_place(export_dir) if export_dir else None,
            chats=as_chats(chats),
            stack=as_names("stack", stack),
            merge=merge,
            probe=probe,
            deployment=deploy_to if isinstance(deploy_to, Deployment | None) else Deployment(deploy_to),
        )
        self._framework = Framework()
        self._training: TrainingRun | None = None
        self._lacks_lora = False

    def on_init_end(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        self._attach()

    def on_train_begin(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        self._attach()  # again: `add_callback` misses `on_init_end`, and `train()` can replace the model
        training, options, vocab_size, bucket_error = self._training, self._options, None, None
        result = without_lora(self._framework) if self._lacks_lora and options.preflight != "off" else None
        if args.save_on_each_node and (starts := from_every_rank(training and training.base_starts)[0]) and training:
            training.base_starts = starts
        if training and args.should_save:
            with log_failure("check the set-up"):
                vocab_size = training.record.base.vocab_size if training.record.base else None
                if options.preflight != "off":
                    result = check_setup(training.record, self._framework, merges=options.merge)
            with log_failure("check export_dir"):
                bucket_error = training.exports.check_bucket() if training.exports else None
        views = from_every_rank((training is not None, vocab_size, result, bucket_error))
        _, vocab_size, result, _ = views[0]
        if bucket_error := next((error for *_, error in views if error), None):
            if options.preflight == "raise":
                raise PreflightError(f"{bucket_error}\n{self._framework.train_anyway}")
            logger.warning("%s", bucket_error)
        if training and not all(attached for attached, *_ in views):  # or its gathers would wait for that rank
            training.enabled = False
            training = self._training = None
        if result and result.fatal and options.preflight == "raise":
            raise PreflightError(f"{result.message}\n{self._framework.train_anyway}")
        if result and args.should_save:
            logger.warning("%s", result.message)
        if training is None:
            return
        training.base_vocab_size = vocab_size
        training.history.logged.update(result.findings if result else ())
        with log_failure("keep the initial adapter"):
            initial_adapter.keep(training)
        if training.probes:
            training.probes.begin()
        if args.should_save:
            with log_failure("prepare for the first save"):
                temporary.remove_abandoned(Path(args.output_dir))
                training.prepare_writer()
                if training.deployer and args.process_index == 0:
                    training.deployer.begin()
                if training.exports and not bucket_error:
                    training.exports.prepare(is_resumed=bool(state.global_step))
                if training.smoke:
                    training.smoke.warn_if_unable(options.target)

    def on_step_begin(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        if self._training:
            with log_failure("release the gathered adapter"):
                self._training.release()

    def on_optimizer_step(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        if self._training:
            self._training.changed_at = time.time()

    def on_save(self, args: Arguments, state: State, control: Any, **kwargs: object) -> None:
        if self._training:
            self._training.history.act_on_checkpoint(control)

    def on_train_end(self, args: Arguments, state: State, control: object, **kwargs: object) -> None:
        """This is the last point that every rank is sure to pass."""
        if (training := self._training) is None:
            return
        training.has_ended = True
        best_step = state.best_global_step if args.load_best_model_at_end and state.best_model_checkpoint else None
        if args.should_save:
            with log_failure("note the best step"):
                training.record.best_step = best_step
        probe = training.probes.record() if training.probes else None
        with log_failure("gather the final adapter"):
            training.gather()
        if args.should_save:
            with log_failure("keep the trained model's log-probabilities"):
                ending.keep_probe(training, probe)
        if training.smoke:
            if training.smoke.settings.kind == "engine" and args.device.type == "cuda":
                with log_failure("release GPU memory"):
                    gc.collect()
                    torch.cuda.empty_cache()
            from_every_rank(None)  # so that the server finds every rank's memory released
            if args.should_save:
                with log_failure("run the smoke test"):
                    training.smoke.test_checkpoints()
            from_every_rank(None)  # so that the others wait here, and not in a group with a shorter timeout
        with log_failure("sum up the checkpoints"):
            training.history.finish(best_step)
        if training.options.merge:
            if args.process_index == 0 and not training.history.halted:
                with log_failure("write the merged model"):
                    ending.merge(training)
            from_every_rank(None)
        if training.deployer or isinstance(training.options.export_dir, Bucket):
            if args.should_save:
                with log_failure("wait for the uploads and the deployment"):
                    ending.finish_background(training)
            from_every_rank(None)

    def _attach(self) -> None:
        if earlier := self._training:
            earlier.release()
        self._training, others = None, []
        with log_failure("wrap the trainer's save methods, so no save will be verified"):
            trainer = calling_trainer()
            others = [each for each in trainer.callback_handler.callbacks if isinstance(each, ServableLoRA)]
            model = live_model.lora_model(trainer.model)
            self._lacks_lora = model is None
            if model is not None:
                info = RunInfo.of(trainer, model, self._framework)
                shards = gather_for(trainer, model, info.sharding)
                training = TrainingRun(info, self._options_for(trainer.args), shards, trainer.model_wrapped)
                training.sample_base(earlier)
                SaveWrappers(trainer, training)
                self._training = training
        if earlier and self._training is None:
            earlier.enabled = False
        if any(other._options != self._options for other in others):
            raise UsageError("The trainer has two ServableLoRA callbacks with different arguments. Keep one.")

    def _options_for(self, args: Arguments) -> Options:
        target, smoke = self._options.target, self._options.smoke
        if smoke and args.should_save:
            with log_failure("ask the smoke test's engine for its version"):
                target = within(time_to_spare(args), partial(SmokeTester(smoke).with_its_version, target))
        return self._options._replace(target=target)


def _export_place(export_dir: StrPath) -> Path | Bucket:
    return Bucket(str(export_dir)) if is_url(export_dir) else expanded(export_dir).absolute()
