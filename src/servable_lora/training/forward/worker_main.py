"""The child process that builds a model from its files. Its standard input is a socket to the trainer's process."""

import os
from multiprocessing.connection import Connection

import torch
import transformers

from servable_lora.artifacts.run_comparisons import ForwardComparison
from servable_lora.training.forward.forward_comparison import compare_with_files
from servable_lora.training.forward.job import Job, JobResult

_IDLE_SECONDS = 60
"""For how long it waits for another job. Starting again takes seconds, and waiting takes memory."""
_MOST_THREADS = 8


def main() -> None:
    transformers.logging.disable_progress_bar()
    cores = os.cpu_count() or 1
    torch.set_num_threads(min(max(cores // 2, 1), _MOST_THREADS))

    trainer = Connection(0)
    while trainer.poll(_IDLE_SECONDS):
        trainer.send(_result_of(trainer.recv()))


def _result_of(job: Job) -> JobResult:
    try:
        return compare_with_files(job)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0][:200]
        detail = f"no model could be built from the files ({type(error).__name__}: {first_line})"
        return JobResult(ForwardComparison("failed", detail, job.step))


if __name__ == "__main__":
    main()
