"""Runs as Python starts in `llamafactory-cli` and its ranks: lets them use CPUs, and keeps the trained weights."""

import gc
import os

gc.set_threshold(100_000)  # its imports make many objects, and no garbage

if "RANK" in os.environ or ("FORCE_TORCHRUN" not in os.environ and "LIVE_WEIGHTS" in os.environ):
    import torch
    import transformers

    from tests.support import cpu_ranks, modes

    if "RANK" in os.environ:
        cpu_ranks.allow_deepspeed()
        torch.accelerator.synchronize = lambda: None
    train = transformers.Trainer.train

    def train_and_keep(self, *args, **kwargs):
        result = train(self, *args, **kwargs)
        weights = modes.independent_gather(self.model)
        if self.args.should_save:
            torch.save(weights, os.environ["LIVE_WEIGHTS"])
        return result

    transformers.Trainer.train = train_and_keep
