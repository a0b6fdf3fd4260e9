"""Two nodes, as two torchrun agents on loopback. A node's own folder stands in for its own disk."""

import pytest

from examples.cpu_vllm import free_port
from tests.support import saved, scenarios, systems

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

LAYOUTS = ["shared@first", "shared@each", "separate@each"]
SCENARIOS = [f"nodes@{mode}@{layout}" for mode in ("ddp", "zero3", "fsdp2-full") for layout in LAYOUTS]


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    port = free_port()
    script = ["-m", "tests.training.sharding.nodes_ranks", base, folder, *SCENARIOS]
    agents = {
        folder / f"log-{node}": [*systems.torchrun("train", 1, port), "--nnodes", 2, "--node-rank", node, *script]
        for node in (0, 1)
    }
    # Different hash seeds give the nodes different set orders, as they would have by chance.
    started = {log: systems.start(command, log, PYTHONHASHSEED=log.name[-1]) for log, command in agents.items()}
    try:
        for log, process in started.items():
            systems.finish(process, log)
    finally:
        for process in started.values():
            systems.stop(process)
    return scenarios.Results(folder, 2)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_writing_node_has_the_whole_adapter(runs, scenario):
    want = saved.as_saved(runs.seen(scenario)["weights"])
    disks = ["shared"] if "shared" in scenario else ["node-0", "node-1"]
    for disk in disks:
        for name in ("checkpoint-4", "by-hand", "export/latest", "."):
            saved.assert_servable(runs.folder / scenario / disk / name, want)
    assert bool(runs.seen(scenario, rank=1)["log"]) == scenario.endswith("each")
    assert all(line.startswith("INFO") for rank in (0, 1) for line in runs.seen(scenario, rank)["log"])
