"""The verdicts, held against the official vLLM's model and LoRA loader on the meta device.

`OFFICIAL_PYTHON` may name the interpreter of another release, such as the one that `make facts` leaves.
"""

import json
import os
import re

import pytest
from packaging.version import Version

from servable_lora.engines.vllm import records
from servable_lora.engines.vllm.behaviour import Vllm
from servable_lora.smoke.children import find_installation
from tests.differential import samples
from tests.support import systems, zoo

pytestmark = pytest.mark.slow

SCRIPT = systems.ROOT / "src/servable_lora/engines/vllm/scripts/meta_model.py"
SERVERS = {
    "default": ("", {}),
    "everything": (
        "--max-lora-rank 32 --enable-lora-embedding-modules --enable-tower-connector-lora "
        "--enable-mixed-moe-lora-format",
        {
            "max_lora_rank": 32,
            "enable_lora_embedding_modules": True,
            "enable_tower_connector_lora": True,
            "enable_mixed_moe_lora_format": True,
        },
    ),
    "attention": ("--lora-target-modules q_proj o_proj", {"lora_target_modules": ["q_proj", "o_proj"]}),
}


@pytest.fixture(scope="module")
def loaded(request, tmp_path_factory):
    """What vLLM made of each sample on each server, in one process."""
    folder = tmp_path_factory.mktemp("loader")
    jobs = {}
    made = {}
    python = os.environ.get("OFFICIAL_PYTHON") or str(systems.python_of("official"))
    known = records.flags(Vllm.releases.nearest(Version(find_installation(python).version)))
    servers = {
        name: options for name, (flags, options) in SERVERS.items() if {*re.findall(r"--\S+", flags)} <= {*known}
    }
    for name in zoo.SAMPLE.scenarios(request, zoo.NAMES):
        base = zoo.save(name, folder / name / "base")
        made[name] = list(samples.make(base, folder / name, samples.kinds_for(name, engine=False)))
        for server, options in servers.items():
            mixed = options.get("enable_mixed_moe_lora_format", False)
            adapters = [
                {"path": str(each.adapter.path), "fused_experts": mixed and each.name.startswith("fused")}
                for each in made[name]
            ]
            jobs[name, server] = {"model": str(base), "options": options, "adapters": adapters}
    (folder / "request").write_text(json.dumps(list(jobs.values())))
    process = systems.start([python, SCRIPT, folder / "request", folder / "reply"], folder / "log")
    systems.finish(process, folder / "log")
    reply = json.loads((folder / "reply").read_text())
    return reply["version"], made, dict(zip(jobs, reply["jobs"], strict=True))


def applies_all(sample, seen):
    if "error" in seen:
        return False
    idle = sample.name == "idle tower"
    lost = [key for key in seen["unused"] if not (idle and samples.TOWER.search(key))]
    return not lost and set(seen["scales"].values()) == sample.scales


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("architecture", zoo.SAMPLE.cases(zoo.NAMES))
def test_servable_means_that_vllm_uses_every_tensor_at_its_scale(loaded, architecture, server):
    version, made, replies = loaded
    if (reply := replies.get((architecture, server))) is None:
        pytest.skip(f"{version} does not have these flags")
    assert "error" not in reply, reply["error"]
    ours = {}
    theirs = {}
    for sample, seen in zip(made[architecture], reply["adapters"], strict=True):
        report = sample.adapter.report(vllm=version, vllm_args=f"--enable-lora {SERVERS[server][0]}")
        ours[sample.name] = report.verdict
        theirs[sample.name] = "servable" if applies_all(sample, seen) else "unservable"
        if all("without an error" in finding.message for finding in report.findings):
            assert "error" not in seen, sample.name
    assert ours == theirs
    assert theirs["compiled"] == "unservable"
