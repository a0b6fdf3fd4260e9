"""Things that go wrong in training."""

import errno
import math
import os

import torch
import transformers
from torch.distributed.tensor import DTensor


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


class Diverges(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == self.step:
            turn_to_nan(model)
