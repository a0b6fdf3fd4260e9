"""Things that go wrong in training."""

import math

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


class Diverges(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == self.step:
            turn_to_nan(model)
