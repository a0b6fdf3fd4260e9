"""Things that go wrong in training."""

import contextlib
import errno
import itertools
import math
import os
import resource
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch.distributed.tensor import DTensor

from servable_lora.smoke import reference


def turn_to_nan(model):
    """Each rank overwrites what it holds of the trained parameters."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
                local.fill_(math.nan)
                getattr(parameter, "ds_tensor", local).fill_(math.nan)


def as_object_storage(monkeypatch, folder):
    """Under `folder`, nothing can be renamed, linked, synced or given a mode, as on a FUSE mount of a bucket."""

    def refusing(operation):
        def refuse(*args, **kwargs):
            if str(folder) in str(args) or isinstance(args[0], int):
                raise OSError(errno.ENOSYS, "Function not implemented")
            return operation(*args, **kwargs)

        return refuse

    for name in ("rename", "replace", "link", "symlink", "chmod", "fsync"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


def with_each_read_failing(action, folder):
    """Yield `action(n)` for every n, while the nth read or listing under `folder` fails as on a network mount."""

    def failing(operation, calls, number):
        def call(path, *args, **kwargs):
            is_read = "w" not in str(args[:1] or kwargs.get("mode"))
            if is_read and path.is_relative_to(folder) and next(calls) == number:
                raise OSError(errno.EIO, "Input/output error")
            return operation(path, *args, **kwargs)

        return call

    for number in itertools.count():
        calls = itertools.count()
        methods = {name: failing(getattr(Path, name), calls, number) for name in ("open", "iterdir")}
        with mock.patch.multiple(Path, **methods):
            result = action(number)
        if next(calls) <= number:
            return
        yield result


class Diverges(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == self.step:
            turn_to_nan(model)


@contextlib.contextmanager
def full_disk():
    """No file grows past 10 kB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def without_peft(monkeypatch):
    """No reference can be computed. Letting a child process find that out would take seconds."""
    monkeypatch.setattr(reference, "_why_peft_cannot_run", lambda check, folder: "this Python lacks PEFT")
