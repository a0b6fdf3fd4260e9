"""`audit` on a real engine."""

import json
import subprocess
import sys
import threading

import pytest
import torch

from examples.cpu_vllm import free_port
from servable_lora import audit
from tests.support import tiny
from tests.support.adapters import Q_B, train_adapter
from tests.support.reports import rules

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("empty_engine")]


@pytest.fixture
def served(base, engine, tmp_path):
    adapter, _ = train_adapter(base, tmp_path / "pirate")
    engine.load(adapter.path, "pirate")
    return adapter


def asked(relay):
    return {body["model"] for route, body in relay.seen if route == "/v1/completions"}


def test_a_sound_server_passes_without_torch_and_without_a_load(adapter, engine, relay, served):
    engine.load(adapter.path, "plain")
    code = "import sys; sys.modules['torch'] = None; from servable_lora.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "audit", relay.url, "--json"], capture_output=True)
    rows = {row["server"]["name"]: (row["verdict"], row["evidence"]) for row in json.loads(done.stdout)["adapters"]}
    assert done.returncode == 0
    assert rows == {"pirate": ("servable", "parity"), "plain": ("servable", "effect")}
    assert not any("lora_adapter" in route for route, _ in relay.seen)


def test_files_that_changed_after_the_load_are_not_asked_about(relay, served):
    served.put({Q_B: torch.ones(64, 7)})
    assert rules(audit(relay.url)) == [["manifest-mismatch"]]
    assert asked(relay) == set()


def test_a_folder_that_was_saved_again_with_its_manifest(base, engine, served):
    train_adapter(base, served.path, strength=13)
    assert [f.rule for f in audit(engine.url).adapters[0].findings] == ["smoke-parity", "saved-since-start"]


@pytest.mark.sweep
def test_an_adapter_without_effect_with_a_manifest_and_without(adapter, base, engine, relay, served):
    """The server has read weights that it cannot place, and the files have been put right since."""
    for name, each in [("recorded", served), ("plain", adapter)]:
        sound = (each.path / "adapter_model.safetensors").read_bytes()
        engine.unload_all()
        engine.load(each.rename(".layers.", "._orig_mod.layers.").path, name)
        relay.seen.clear()
        assert audit(relay.url).verdict == "unservable"
        assert asked(relay) == set()
        (each.path / "adapter_model.safetensors").write_bytes(sound)
        assert rules(audit(relay.url)) == [["smoke-no-effect"]]


@pytest.mark.sweep
def test_lora_on_the_head_does_not_hide_parity(base, engine, served, tmp_path):
    """The CPU build applies it to requests for the base model, and `audit` loads no switched-off copy."""
    head, _ = train_adapter(base, tmp_path / "head", target_modules=["lm_head"])
    engine.load(head.path, "head")
    rows = {row.server.name: (row.verdict, row.evidence) for row in audit(engine.url).adapters}
    assert rows == {"pirate": ("servable", "parity"), "head": ("servable", "parity")}


@pytest.mark.sweep
@pytest.mark.parametrize(("scale", "rule"), [(0.16, "smoke-other-base"), (0.1, "unconfirmed-base")])
def test_a_server_on_other_base_weights(engine, relay, tmp_path, scale, rule):
    adapter, _ = train_adapter(tiny.save_base(tmp_path / "other", initializer_range=scale), tmp_path / "run")
    engine.load(adapter.path)
    assert "other-base-weights" in rules(audit(relay.url))[0]
    relay.edit = lambda route, text: text.replace(f'"root":"{engine.base}', '"root":"/only/on/the/server')
    assert rules(audit(relay.url))[0][0] == rule


def test_files_are_found_under_adapters_and_a_server_s_text_leads_nowhere_else(relay, served, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    for there, folder, found in [
        ("/mnt/v1/pirate", None, ["files-not-found"]),
        ("/mnt/x/../../../pirate", empty, ["files-not-found"]),
        ("/mnt/\\u0000", empty, ["files-not-found"]),
        ("/mnt/v1/pirate", tmp_path, []),
        ("/elsewhere/v1", tmp_path, []),
        ("/elsewhere/pirate/checkpoint-2", tmp_path, ["files-not-found"]),
        ("/elsewhere/other", served.path, ["files-not-found"]),
    ]:
        relay.edit = lambda route, text, there=there: text.replace(str(served.path), there)
        relay.seen.clear()
        assert rules(audit(relay.url, adapters=folder)) == [found]
        assert ("pirate" in asked(relay)) == (not found)


def test_a_dead_or_empty_server_is_not_ready(engine):
    dead = audit(f"http://127.0.0.1:{free_port()}")
    empty = audit(engine.url)
    assert dead.exit_code() == 3
    assert rules(dead) == [["server-failed"]]
    assert dead.adapters[0].target == "unknown"
    assert empty.exit_code() == 3
    assert rules(empty) == [["nothing-served"]]


def test_a_server_that_lists_its_adapters_and_then_hangs_is_not_waited_for_once_for_each(engine, relay, served):
    for number in range(5):
        engine.load(served.path, f"copy-{number}")
    done = threading.Event()
    relay.alter = lambda route, body: route == "/v1/completions" and (done.wait(60), (503, "late"))[1]
    report = audit(relay.url, timeout=2)
    done.set()
    assert report.verdict == "inconclusive"
    assert rules(report) == [["server-failed"]] * 6
    assert ["no more were tried" in row.findings[0].message for row in report.adapters] == [False] * 2 + [True] * 4
