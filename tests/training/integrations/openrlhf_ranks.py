"""Two steps under ZeRO-3, and then OpenRLHF's own `save_model`. Its trainers need a GPU."""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers

from tests.support import cpu_ranks, modes
from tests.training.sharding import loop_ranks

if __name__ == "__main__":
    base, folder = map(Path, sys.argv[1:])
    cpu_ranks.allow_deepspeed()
    torch.distributed.init_process_group("gloo")
    engine, _ = loop_ranks.train(base, "zero3", lambda *_: None)
    live = modes.independent_gather(engine.module)
    if torch.distributed.get_rank() == 0:
        torch.save(live, folder / "live")

    kernels = ["", ".bert_padding", ".utils", ".utils.distributed", ".ops", ".ops.triton", ".ops.triton.cross_entropy"]
    with mock.patch.dict(sys.modules, {f"flash_attn{name}": mock.MagicMock() for name in kernels}):
        from openrlhf.utils.deepspeed import DeepspeedStrategy
    strategy = DeepspeedStrategy.__new__(DeepspeedStrategy)
    strategy.stage = 3
    strategy.ds_tensor_parallel_size = 1
    strategy.args = SimpleNamespace(ds=SimpleNamespace(zero_stage=3, tensor_parallel_size=1))
    with mock.patch("torch.cuda.synchronize"):
        strategy.save_model(engine, transformers.AutoTokenizer.from_pretrained(base), str(folder / "out"))
