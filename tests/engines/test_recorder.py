"""`servable-lora record`, on the official engines, by a copy of the package that does not know those releases yet."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from packaging.version import Version

from servable_lora.engines import registry
from servable_lora.engines.record_files import Record
from servable_lora.engines.vllm import records
from tests.support import forward, sglang, systems
from tests.support.adapters import save_adapter

NEWEST = max(records.SHIPPED)


@pytest.fixture
def older_package(tmp_path):
    package = shutil.copytree(systems.ROOT / "src", tmp_path / "src")
    (package / f"servable_lora/engines/vllm/facts/{NEWEST}.json").unlink()
    (package / f"servable_lora/engines/sglang/facts/{sglang.VERSION}.json").unlink()

    def run(*words):
        variables = os.environ | {"PYTHONPATH": str(package), "SERVABLE_LORA_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-m", "servable_lora", *map(str, words)]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return run


@pytest.mark.slow
@pytest.mark.sweep
def test_a_recorded_release_gives_a_conclusive_verdict(older_package, tmp_path):
    def outcome():
        (row,) = json.loads(older_package("verify", adapter.path, "--vllm", NEWEST, "--json").stdout)["adapters"]
        return row["verdict"], *(finding["rule"] for finding in row["findings"])

    for path in (tmp_path / "src/servable_lora/engines/vllm/facts").glob("*.json"):
        path.write_text(path.read_text().replace("HeliumForCausalLM", "FormerForCausalLM"))
    adapter = save_adapter(forward.save("helium", tmp_path / "base"), tmp_path / "adapter")
    assert outcome() == ("inconclusive", "unknown-architecture", "newer-version")
    done = older_package("record", "HeliumForCausalLM", "--vllm-python", systems.python_of("official"))
    assert done.returncode == 0, done.stderr
    assert "New architectures: HeliumForCausalLM" in done.stdout
    assert "--enable-prefill-hold" in done.stdout
    assert outcome() == ("servable", "own-record")
    own = Record.read(tmp_path / f"cache/records/vllm/{NEWEST}.json")
    shipped = Record.read(records.SHIPPED[NEWEST])
    shipped.architectures = {name: shipped.architectures[name] for name in own.architectures}
    assert list(own.changes(shipped)) == []


@pytest.mark.slow
@pytest.mark.sweep
def test_a_recorded_sglang_gives_a_conclusive_verdict(older_package, tmp_path):
    def outcome():
        done = older_package("verify", adapter.path, "--sglang", sglang.VERSION, "--json")
        (row,) = json.loads(done.stdout)["adapters"]
        return row["verdict"], *(finding["rule"] for finding in row["findings"])

    adapter = save_adapter(
        forward.save("ernie4_5_moe", tmp_path / "base"), tmp_path / "adapter", target_modules=["o_proj"]
    )
    assert outcome() == ("inconclusive", "unknown-architecture", "newer-version")
    names = ["Ernie4_5_MoeForCausalLM", "LlamaForCausalLM"]
    done = older_package("record", *names, "--sglang-python", systems.python_of("sglang"))
    assert done.returncode == 0, done.stderr
    assert f"New architectures: {names[0]}" in done.stdout
    assert outcome() == ("servable", "own-record")
    own = Record.read(tmp_path / f"cache/records/sglang/{sglang.VERSION}.json")
    shipped = Record.read(registry.find("sglang").recorder().shipped[Version(sglang.VERSION)])
    shipped.architectures = {name: shipped.architectures[name] for name in names}
    assert list(own.changes(shipped)) == []
    assert systems.processes_with(f"SERVABLE_LORA_CACHE={tmp_path / 'cache'}") == []


def test_a_damaged_record_is_named(older_package, adapter, tmp_path):
    (folder := tmp_path / "cache/records/vllm").mkdir(parents=True)
    (folder / "notes.json").touch()
    (folder / f"{NEWEST}.json").write_text("{")
    done = older_package("verify", adapter.path)
    assert done.returncode == 2
    assert f"{NEWEST}.json cannot be read" in done.stderr


def test_a_python_without_vllm(older_package):
    done = older_package("record")
    assert done.returncode == 3
    assert "--vllm-python" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_record_is_written_as_it_was_read(tmp_path):
    file = records.SHIPPED[NEWEST]
    Record.read(file).write(tmp_path / file.name)
    assert (tmp_path / file.name).read_text() == file.read_text()
