"""Many training runs in one launch of the ranks, because a launch costs more than a tiny run.

A scenario runs on every rank and returns what it saw. The tests then assert on that and on its files.
`name@a@b` runs the function `name` with those further arguments.
"""

import gc
import logging
import os
import sys
from pathlib import Path

import torch

from tests.support import systems


class Results:
    def __init__(self, folder, ranks):
        self.folder = folder
        self.ranks = ranks

    def seen(self, scenario, rank=0):
        return torch.load(self.folder / f"{scenario}.{rank}.pt")


def launch(module, environment, ranks, base, folder, scenarios, **variables):
    command = [*systems.torchrun(environment, ranks), "-m", module, base, folder, *scenarios]
    systems.finish(systems.start(command, folder / "log", **variables), folder / "log")
    return Results(folder, ranks)


def rank():
    return int(os.environ["RANK"])


class _Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(f"{record.levelname} {record.getMessage()}")


def main(functions):
    base, folder, *names = sys.argv[1:]
    handler = _Lines()
    logging.getLogger("servable_lora").addHandler(handler)
    for name in names:
        print(f"=== {name}", flush=True)
        gc.freeze()  # or each of the trainer's collections would go through all that has been imported
        handler.lines = []
        function, *arguments = name.split("@")
        seen = functions[function](Path(base), Path(folder, name), *arguments)
        torch.save({**seen, "log": handler.lines}, Path(folder, f"{name}.{rank()}.pt"))
        torch.distributed.barrier()
    torch.distributed.destroy_process_group()
