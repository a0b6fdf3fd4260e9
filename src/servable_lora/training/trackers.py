"""The summary of the run in Weights & Biases and MLflow, if the trainer reports to them."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers.integrations import MLflowCallback, WandbCallback

from servable_lora.storage.deadlines import within
from servable_lora.training.log import log_failure

ANSWER_SECONDS = 20

Summary = Mapping[str, str]


class Trackers:
    """The trackers' runs. They are kept, because the trainer ends MLflow's before the final adapter is saved."""

    def __init__(self, callbacks: Sequence[object]) -> None:
        self._writers: dict[str, Callable[[Summary], None]] = {}
        if any(isinstance(callback, WandbCallback) for callback in callbacks):
            wandb_run = sys.modules["wandb"].run
            if wandb_run:
                self._writers["Weights & Biases"] = functools.partial(_update_summary, wandb_run)

        if any(isinstance(callback, MLflowCallback) for callback in callbacks):
            mlflow = sys.modules["mlflow"]
            mlflow_run = mlflow.active_run()
            if mlflow_run:
                client = mlflow.MlflowClient()
                self._writers["MLflow"] = functools.partial(_set_tags, client, mlflow_run.info.run_id)

    def write(self, summary: Summary) -> None:
        for name, write in self._writers.items():
            with log_failure(f"write the verdict to {name}"):
                within(ANSWER_SECONDS, functools.partial(write, summary))


def _update_summary(run: Any, summary: Summary) -> None:
    if run is sys.modules["wandb"].run:  # the user may have finished it
        run.summary.update(dict(summary))


def _set_tags(client: Any, run_id: str, summary: Summary) -> None:
    for key, value in summary.items():
        client.set_tag(run_id, key, value)
