"""The parts of transformers' and PEFT's objects that the callback uses.

Tests on the real libraries check that these protocols match them.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import torch

StateDict = dict[str, torch.Tensor]


class Arguments(Protocol):
    """The parts of `transformers.TrainingArguments` that the callback uses."""

    output_dir: str
    device: torch.device
    world_size: int
    process_index: int
    should_save: bool
    save_on_each_node: bool
    eval_strategy: str
    save_strategy: str
    save_total_limit: int | None
    metric_for_best_model: str | None
    load_best_model_at_end: bool
    ddp_timeout: int
    torch_compile: bool
    bf16: bool
    fp16: bool
    push_to_hub: bool
    hub_strategy: str
    hub_always_push: bool

    def get_warmup_steps(self, steps: int) -> int: ...


class State(Protocol):
    """The parts of `transformers.TrainerState` that the callback uses."""

    global_step: int
    max_steps: int
    best_metric: float | None
    best_global_step: int | None
    best_model_checkpoint: str | None


class LoraModel(Protocol):
    """A `PeftModel`, or a transformers model to which `add_adapter` has added LoRA."""

    config: Any
    peft_config: dict[str, Any]
    active_adapters: Any

    def modules(self) -> Iterator[Any]: ...
    def named_modules(self) -> Iterator[tuple[str, Any]]: ...
    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]: ...
    def state_dict(self, *, keep_vars: bool) -> StateDict: ...
    def get_input_embeddings(self) -> torch.nn.Module: ...
    def get_output_embeddings(self) -> torch.nn.Module | None: ...
    def save_pretrained(self, save_directory: str, **options: object) -> None: ...


class Trainer(Protocol):
    """The parts of `transformers.Trainer` that the callback uses."""

    args: Arguments
    state: State
    model: torch.nn.Module
    model_wrapped: torch.nn.Module
    optimizer: Any
    accelerator: Any
    deepspeed: Any
    processing_class: Any
    data_collator: Any
    callback_handler: Any
    push_in_progress: Any
    is_in_train: bool
    is_deepspeed_enabled: bool
    is_fsdp_enabled: bool

    def get_tp_size(self) -> int: ...
    def is_world_process_zero(self) -> bool: ...
