"""What every rank knows about the training run."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from servable_lora.training.trained_prompt import Renderer
from servable_lora.training.upstream import LoraModel


class Framework(NamedTuple):
    """What a framework that creates the trainer, such as LLaMA-Factory, tells the callback."""

    loading: Mapping[str, Any] = {}
    """What the framework knows of the arguments with which the base model was loaded."""
    add_lora: str = (
        "Pass peft_config=LoraConfig(...) to the trainer, wrap the model with get_peft_model(), or remove the callback."
    )
    train_anyway: str = 'To train anyway, give the callback preflight="warn".'
    setting_names: Mapping[str, str] = {}
    """The framework's own names for fields of `LoraConfig`."""
    merged_adapters: tuple[str, ...] = ()
    """The adapters that the framework's config asks it to merge into the base model before training."""
    template: str | None = None
    """The chat template with which it renders the data, if that is not the tokenizer's."""
    template_variables: Mapping[str, Any] = {}
    data_has_tools: bool = False
    """Whether the data has tools. A framework sets this if it gives the trainer only token ids."""
    saves_at_end: bool = False
    """Whether it saves the final adapter by itself. Its integration then calls `log_final_adapter` last of all."""


@dataclass(frozen=True)
class RunSettings:
    """Where this rank runs, and what the loop has been told about saving."""

    output_dir: Path
    device: torch.device
    world_size: int
    rank: int
    writes: bool
    """Whether this rank is one that writes files."""
    mixed_precision: str | None = None
    """The type in which a forward pass computes, where that is not the weights' own."""
    save_on_each_node: bool = False
    timeout: float = 1800
    """For how many seconds a rank waits for the others."""
    keeps_all_checkpoints: bool = False
    """Whether the loop is known to delete none."""
    warmup_steps: int = -1
    has_best_metric: bool = False
    evaluates_and_saves: bool = False
    generates_with_engine: bool = False
    """Whether the loop samples from an engine, for which it may merge and unmerge the adapter."""
    generates_answers: bool = False
    """Whether the model is trained on answers that it has written itself."""


class Progress(Protocol):
    """How far training has come. The loop keeps it up to date, as `Trainer` does with its state."""

    global_step: int
    best_metric: float | None
    best_global_step: int | None


class Loop:
    """What a run asks of the loop that trains. These defaults are for one that neither logs nor deletes anything."""

    saves_final_adapter = False
    """Whether any save after training is that of the final adapter."""

    def log(self, metrics: dict[str, float]) -> None:
        """Add the verdict of a checkpoint to the loop's own metrics."""

    def begin_step(self) -> None:
        """Note that training has begun, and so every other part of the loop has been set up."""

    def summarize(self, summary: Mapping[str, str]) -> None:
        """Add the result of the run to the summary in the loop's experiment trackers."""

    def keeping_earlier_checkpoints(self) -> AbstractContextManager[object]:
        """Keep the loop from deleting a checkpoint, and from pushing one to the Hub."""
        return nullcontext()


@dataclass(frozen=True)
class RunInfo:
    """The facts about a run and its model.

    It leaves the trainer out: a wrapped model outlives `del trainer`, and must not keep the optimizer's memory.
    """

    settings: RunSettings
    progress: Progress
    model: LoraModel
    outer_model: torch.nn.Module
    """What is trained: the same model, or one that holds it."""
    renderer: Renderer | None
    sharding: str
    is_model_parallel: bool
    """Whether one rank alone cannot run the model.

    That is so under tensor, context or expert parallelism, and under transformers' own sharding.
    """
    loading: Mapping[str, Any]
    loop: Loop = field(default_factory=Loop)
    saves_only_adapters: bool = True
    """Whether the code that saves needs nothing but the adapters, as that of the stock `Trainer` does."""
    merged_adapters: tuple[str, ...] = ()
    has_value_head: bool = False
    """Whether this is LLaMA-Factory's reward model, whose head is outside the adapter."""
    saves_at_end: bool = False
    not_optimized: frozenset[str] = frozenset()
    """The parameters that get gradients, but are never updated."""
    is_compiled: bool = False
