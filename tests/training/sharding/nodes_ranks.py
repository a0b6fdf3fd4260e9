"""The scenarios of `test_nodes.py`, which run under two torchrun agents."""

import os

from servable_lora import ServableLoRA
from tests.support import cpu_ranks, scenarios
from tests.training.sharding.modes_ranks import build, outcome


def nodes(base, output, mode, disk, writers):
    output /= "shared" if disk == "shared" else f"node-{os.environ['GROUP_RANK']}"
    callback = ServableLoRA(export_dir=output / "export")
    trainer = build(base, output, mode, [callback], save_on_each_node=writers == "each")
    trainer.train()
    trainer.save_model()
    trainer.model.save_pretrained(output / "by-hand")
    return outcome(trainer)


if __name__ == "__main__":
    cpu_ranks.allow_deepspeed()
    cpu_ranks.allow_fsdp()
    scenarios.main(globals())
