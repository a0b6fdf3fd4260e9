"""`audit --prometheus`, read back by Prometheus' own client."""

import sys
import time

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from examples.cpu_vllm import free_port
from servable_lora import deploy
from servable_lora.cli import app
from tests.support.adapters import train_adapter


def audit(url, file):
    return CliRunner().invoke(app, ["audit", url, "--quiet", "--prometheus", str(file)], catch_exceptions=False)


def samples(file, name):
    families = {family.name: family for family in text_string_to_metric_families(file.read_text())}
    return families[f"servable_lora_{name}"].samples


def verdicts(file):
    return {sample.labels["model"]: sample.labels["verdict"] for sample in samples(file, "verdict") if sample.value}


@pytest.mark.slow
def test_each_name_gets_its_verdict(base, empty_engine, tmp_path):
    file = tmp_path / "lora.prom"
    adapter, _ = train_adapter(base, tmp_path / "run", 8)
    served = deploy(adapter.path, to=empty_engine.url, name="pirate").adapters[0].server
    empty_engine.load(adapter.path, 'say "hi"')
    adapter.configure(lora_alpha=1)

    assert audit(empty_engine.url, file).exit_code == 1
    assert verdicts(file) == {"pirate": "servable", served.versioned_name: "servable", 'say "hi"': "unservable"}
    kept = {sample.labels["model"]: sample.value for sample in samples(file, "kept_ratio")}
    assert kept["pirate"] == pytest.approx(1, abs=0.05)
    assert served.hash in {sample.labels["hash"] for sample in samples(file, "adapter_info")}
    assert "manifest-mismatch" in {sample.labels["rule"] for sample in samples(file, "findings")}


def test_a_dead_server_replaces_the_last_result(tmp_path):
    file = tmp_path / "lora.prom"
    file.write_text("an earlier result")
    started = time.time()
    assert audit(f"http://127.0.0.1:{free_port()}", file).exit_code == 3
    assert verdicts(file) == {"": "inconclusive"}
    assert samples(file, "audit_timestamp_seconds")[0].value >= started


@pytest.mark.parametrize("file", ["absent/lora.prom", ".", "/dev/null"])
def test_a_file_that_cannot_be_written_is_a_wrong_call(tmp_path, file):
    result = audit(f"http://127.0.0.1:{free_port()}", tmp_path / file)
    assert result.exit_code == 2
    assert "cannot be written" in result.stderr


def test_without_the_library_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert "`prometheus` extra" in audit(f"http://127.0.0.1:{free_port()}", tmp_path / "lora.prom").stderr
