"""Saving from a training loop that is not transformers' `Trainer`, with the callback's own code."""

import functools
import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from servable_lora.artifacts.report import Report
from servable_lora.errors import UsageError
from servable_lora.smoke.settings import Smoke
from servable_lora.storage.object_storage import is_url
from servable_lora.storage.paths import StrPath, expanded
from servable_lora.training import live_model
from servable_lora.training.callback import ServableLoRA
from servable_lora.training.loop_info import LoopArguments, LoopState, sharding_of
from servable_lora.training.patching import without_wrapping
from servable_lora.training.run_info import RunInfo
from servable_lora.training.saving.session import SaveSession
from servable_lora.training.sharding.ranks import RankError, from_every_rank, together
from servable_lora.training.trained_prompt import Renderer
from servable_lora.training.training_run import TrainingRun


def save(
    model: torch.nn.Module,
    out: StrPath,
    *,
    tokenizer: Any = None,
    step: int = 0,
    vllm: str | None = None,
    vllm_args: str | None = None,
    sglang: str | None = None,
    sglang_args: str | None = None,
    smoke: Smoke | str | None = None,
    export_dir: StrPath | None = None,
    chats: Sequence[Sequence[Mapping[str, Any]] | Mapping[str, Any]] | None = None,
    stack: Sequence[StrPath] | StrPath | None = None,
    probe: bool = True,
) -> Report:
    """Gather a model's LoRA adapter, write it with its manifest, and verify it. Every rank must call it.

    ```python
    engine.step()
    report = save(engine, "runs/pirate", tokenizer=tokenizer)
    ```

    Args:
        model: What the loop calls: a PEFT model, or its wrapper from DDP, DeepSpeed, FSDP or Accelerate.
        out: The folder, which rank 0 writes.
        tokenizer: It is saved too, and its prompts are compared with the server's.
        step: For the manifest, and for the name of the export.
        vllm: This and the other arguments are those of `ServableLoRA`.

    Returns:
        The same report on every rank. An adapter that is not servable is written all the same, and raises nothing.

    Raises:
        UsageError: An argument is wrong, or the model has no LoRA adapter.
        OSError: The adapter could not be gathered or written. Every rank raises it.
    """
    if not isinstance(out, str | os.PathLike) or not os.fspath(out) or is_url(out):
        raise UsageError(f"out is {out!r}. It must be the path of a folder. A bucket can be the export_dir.")
    if not isinstance(model, torch.nn.Module) or live_model.lora_model(model) is None:
        raise UsageError("The model has no LoRA adapter. Pass the one from get_peft_model(), or a wrapper around it.")
    if type(step) is not int or step < 0:
        raise UsageError(f"step is {step!r}. It must be a whole number.")
    if (renderer := Renderer.of_tokenizer(tokenizer)) is None and tokenizer is not None:
        raise UsageError("tokenizer must be a tokenizer or a processor of transformers.")
    loop = Loop(
        vllm=vllm,
        vllm_args=vllm_args,
        sglang=sglang,
        sglang_args=sglang_args,
        smoke=smoke,
        export_dir=export_dir,
        chats=chats,
        stack=stack,
        probe=probe,
        preflight="off",
    )
    folder = expanded(out)
    loop.begin(model, str(folder), renderer, step or 1)  # at step 0, the weights would count as initial
    loop.state.global_step = step
    try:
        loop.end()
        return loop.save(folder, tokenizer=tokenizer)
    finally:
        loop.release()


class Loop(ServableLoRA):
    """The callback, for a loop that calls `begin`, `save` and `end` on every rank."""

    def begin(self, model: torch.nn.Module, output_dir: str, renderer: Renderer | None, step: int) -> None:
        self.args, self.state = LoopArguments.of(model, output_dir), LoopState(step)
        self._model, self._renderer = model, renderer
        self.on_train_begin(self.args, self.state, None)

    @property
    def is_attached(self) -> bool:
        return self._training is not None

    def _attach(self) -> None:
        self._lacks_lora = (inner := live_model.lora_model(self._model)) is None
        if inner is None:
            return
        sharding, shards, is_split = sharding_of(self._model, inner, self.args)
        info = RunInfo(
            args=self.args,
            state=self.state,
            model=inner,
            outer_model=inner if shards or hasattr(self._model, "module") else self._model,  # type: ignore[arg-type]
            saves_only_adapters=True,
            renderer=self._renderer,
            sharding=sharding,
            is_model_parallel=is_split,
            loading=self._framework.loading,
            merged_adapters=(),
            has_value_head=False,
            has_trainer=False,
        )
        self._training = TrainingRun(info, self._options_for(self.args), shards, self._model)
        self._training.sample_base(None)

    def save(
        self, folder: Path, *, tokenizer: Any = None, is_checkpoint: bool = False, is_final: bool = False
    ) -> Report:
        training = self._training
        assert training is not None
        session, rows = SaveSession(training, folder, is_checkpoint), None
        stock = without_wrapping(training.info.model, "save_pretrained")
        try:
            session.save(functools.partial(self._write, session, stock, tokenizer))
        except RankError as error:
            raise OSError(f"The adapter could not be saved to {folder}: {error}") from None
        session.verify()
        if is_final and session.saved:
            training.history.add_final(session.saved[0])
        if self.args.should_save:
            rows = tuple(row for each in session.saved for row in each.rows)
        return Report(from_every_rank(rows)[0] or ())

    def _write(self, session: SaveSession, stock: Any, tokenizer: Any) -> None:
        training = session.training
        training.gather()
        with together(self.args.device):
            if self.args.should_save:
                session.write_adapters(stock, inspect.signature(stock).bind(str(session.folder)))
                if not session.written:
                    raise OSError("no weights were written")
                if tokenizer is not None:
                    tokenizer.save_pretrained(str(session.folder))

    def must_stop(self) -> bool:
        """After a checkpoint. It raises instead where `on_failure` says so."""
        self.on_save(self.args, self.state, control := SimpleNamespace(should_training_stop=False))
        return bool(control.should_training_stop)

    def end(self) -> None:
        self.on_train_end(self.args, self.state, None)

    def release(self) -> None:
        self.on_step_begin(self.args, self.state, None)
