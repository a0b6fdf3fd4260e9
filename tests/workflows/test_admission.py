"""What the resolver admits. `tests/test_production.py` runs it inside a real vLLM."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from servable_lora import UsageError
from servable_lora.engines.choice import EngineChoices
from servable_lora.engines.vllm.flags import server_flags
from servable_lora.errors import RefusalError
from servable_lora.workflows import admission
from tests.support import tiny
from tests.support.adapters import Q_B, Folder
from tests.support.faults import full_disk


@pytest.fixture
def admit(base, adapter, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVABLE_LORA_CACHE", str(tmp_path / "cache"))
    adapter.copy(tmp_path / "root/pirate")
    gate = admission.Admission(str(tmp_path / "root"))

    def ask(name, flags="--enable-lora", model=base):
        return gate.admit(name, str(model), EngineChoices.of(vllm="0.35", vllm_args=flags).first_engine()).result()

    return ask


def test_the_server_gets_a_copy_of_the_last_step(admit, adapter, tmp_path):
    for step in (2, 10):
        adapter.configure(lora_alpha=step).copy(tmp_path / f"root/team/run/checkpoint-{step}")
    found = admit("team/run")
    again = admit("team/run")
    shutil.rmtree(tmp_path / "root/team")
    served = Folder(Path(found.path))
    assert found.name == "team/run"
    assert again.path == found.path
    assert served.config["lora_alpha"] == 10
    assert torch.equal(served.tensors[Q_B], adapter.tensors[Q_B])


@pytest.mark.parametrize(
    "name", ["../adapter", "pirate/..", "/etc", ".", "", "pirate\n", "a\\b", "s3://b/x", "x" * 65, "~"]
)
def test_a_name_that_is_no_plain_path_is_not_looked_up(admit, name):
    assert admit(name) is None


def test_what_is_refused(admit, adapter, tmp_path):
    (tmp_path / "root/outside").symlink_to(adapter.path)
    for name in ("low-rank", "sibling"):
        adapter.copy(tmp_path / "root" / name)
    adapter.copy(tmp_path / "root/unchecked").configure(use_something_new=True)
    for words, name, options in [
        ("leads out of", "outside", {}),
        ("unknown-feature", "unchecked", {}),
        ("missing-flag", "low-rank", {"flags": "--enable-lora --max-lora-rank 1"}),
        ("It was trained on", "sibling", {"model": tiny.save_base(tmp_path / "instruct")}),
    ]:
        with pytest.raises(RefusalError, match=words):
            admit(name, **options)
    assert not (tmp_path / "cache").exists()


def test_a_refusal_is_remembered_for_a_while(admit, adapter, tmp_path, monkeypatch):
    for name, seconds in [("soon", 0), ("later", 30)]:
        monkeypatch.setattr(admission, "REMEMBERED_SECONDS", seconds)
        with pytest.raises(UsageError, match="does not exist"):
            admit(name)
        adapter.copy(tmp_path / "root" / name)
    assert admit("soon").name == "soon"
    assert admit("later") is None


def test_a_full_disk_leaves_no_part_of_a_copy(admit, adapter, monkeypatch):
    monkeypatch.setattr(admission, "REMEMBERED_SECONDS", 0)
    with full_disk(), pytest.raises(OSError, match="too large"):
        admit("pirate")
    copy = Path(admit("pirate").path)
    assert [*copy.parent.iterdir()] == [copy]
    torch.testing.assert_close(Folder(copy).tensors, adapter.tensors, rtol=0, atol=0)


def test_the_flags_come_from_vllm_s_own_command_line():
    assert server_flags(["/bin/vllm", "serve", "model", "--enable_lora", "-tp", "2"]) == ["--enable-lora", "-tp", "2"]
    assert server_flags(["/x/vllm/entrypoints/openai/api_server.py", "--model", "m", "--port=1"]) == ["--port", "1"]
    assert server_flags(["ray_worker.py", "--node", "x"]) is None


def test_it_is_off_unless_configured():
    code = "import sys, servable_lora.resolver as r; r.register(); print([m for m in sys.modules if '_lora.' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['servable_lora.resolver']\n"
