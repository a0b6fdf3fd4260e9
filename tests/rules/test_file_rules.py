import contextlib
import itertools
import os

import pytest
import torch
from safetensors.torch import save_file

from servable_lora import UsageError, fix, verify
from tests.support import faults, tiny
from tests.support.adapters import Q_B, WEIGHTS, Folder


def test_a_sound_adapter_has_no_findings(adapter):
    assert adapter.outcome() == ("servable",)


def test_no_adapter(tmp_path, base):
    assert Folder(tmp_path).outcome() == ("unservable", "no-adapter")
    assert "full or merged model" in Folder(base).report().findings[0].message


@pytest.mark.parametrize("name", [WEIGHTS, "adapter_config.json"])
def test_missing_file(adapter, name):
    (adapter.path / name).unlink()
    assert adapter.outcome() == ("unservable", "missing-file")
    assert name in adapter.report().findings[0].message


@pytest.mark.parametrize("name", [WEIGHTS, "adapter_config.json"])
@pytest.mark.parametrize("damage", ["truncated", "pointer", "broken link", "folder", "pipe"])
def test_unreadable_file(adapter, name, damage):
    path = adapter.path / name
    content = path.read_bytes()
    path.unlink()
    {
        "truncated": lambda: path.write_bytes(content[:-9]),
        "pointer": lambda: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        "broken link": lambda: path.symlink_to("gone"),
        "folder": path.mkdir,
        "pipe": lambda: os.mkfifo(path),
    }[damage]()
    assert adapter.outcome() == ("unservable", "unreadable-file")


def test_a_read_that_fails_once_never_condemns_the_result_of_a_repair(adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repaired")

    def repair(number):
        with contextlib.suppress(UsageError):
            fix(adapter.path, out=folder / str(number))
        return folder / str(number)

    results = list(faults.with_each_read_failing(repair, folder.parent))
    assert len(results) > 5
    assert {verify(out).verdict for out in results if out.exists()} == {"servable"}


def test_weights_that_only_their_owner_may_read_get_a_note(adapter):
    (adapter.path / WEIGHTS).chmod(0o600)
    (note,) = adapter.report().findings
    assert note.rule == "private-file"
    assert note.severity == "note"
    assert verify(adapter.path).exit_code(strict=True) == 0
    (adapter.path / WEIGHTS).chmod(0o640)
    assert adapter.report().findings == ()


@pytest.mark.parametrize(
    "patterns",
    [
        {r"(.|\w)" * 26 + r"\d\d": 7},
        {"(.?)" * 60 + r"\1\d\d": 7},
        {"(a\\\\){99}": 7},
        {"(?x:((a{99}) {99}) {99})": 7},
    ],
    ids=["alternatives", "optional", "escaped backslash", "verbose"],
)
@pytest.mark.slow
def test_patterns_that_would_take_long_are_not_checked(adapter, monkeypatch, patterns):
    monkeypatch.setattr("servable_lora.artifacts.patterns.MAX_SECONDS", 0.3)
    assert adapter.configure(rank_pattern=patterns).outcome() == ("inconclusive", "unchecked-file")
    assert fix(adapter.path, out=adapter.path.with_name("out")).verdict == "unservable"


@pytest.mark.parametrize(("count", "outcome"), [(2, ("servable",)), (50, ("inconclusive", "unchecked-file"))])
def test_the_time_limit_is_for_all_patterns_together(adapter, monkeypatch, count, outcome):
    """On this clock, each compilation and each match takes 10 ms, however fast the machine is."""
    readings = itertools.count(step=0.01)
    monkeypatch.setattr("servable_lora.artifacts.patterns.time.thread_time", lambda: next(readings))
    patterns = {f".*!{number}": 7 for number in range(count)}
    assert adapter.configure(rank_pattern=patterns).outcome() == outcome


def test_very_long_names_and_very_many_values_are_not_checked(adapter):
    assert adapter.copy(adapter.path / "a").rename("q_proj", "q." * 600).outcome() == ("inconclusive", "unchecked-file")
    (adapter.path / "a/adapter_config.json").write_text('{"a": [' + "{}," * 10**6 + "{}]}")
    assert "more than 2,000,000 values" in Folder(adapter.path / "a").report().findings[0].message


def test_not_lora(adapter):
    assert adapter.configure(peft_type="IA3").outcome() == ("unservable", "not-lora")


def test_a_pickle_is_judged_by_the_same_rules(adapter):
    torch.save({Q_B: torch.empty(0)}, adapter.path / "adapter_model.bin")
    assert adapter.outcome() == ("servable",)  # vLLM prefers the safetensors file too
    broken = adapter.copy(adapter.path.with_name("broken")).put({Q_B: torch.empty(0)})
    assert adapter.pickle().outcome() == ("servable",)
    assert broken.pickle().outcome() == ("unservable", "empty-tensor")


def test_a_file_that_is_not_read_is_not_passed(adapter):
    torch.save(adapter.tensors, adapter.path / "adapter_model.bin", _use_new_zipfile_serialization=False)
    (adapter.path / WEIGHTS).unlink()
    assert adapter.outcome() == ("inconclusive", "unchecked-file")


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model-00001-of-00001.safetensors"])
def test_lora_tensors_under_another_name(adapter, name):
    (adapter.path / WEIGHTS).rename(adapter.path / name)
    assert adapter.outcome() == ("unservable", "misnamed-weights")


def test_a_whole_model_with_its_lora_layers_unmerged(base, tmp_path):
    save_file(tiny.lora_model(base).state_dict(), tmp_path / "model.safetensors")
    assert Folder(tmp_path).outcome() == ("unservable", "misnamed-weights")
    assert "unmerged" in Folder(tmp_path).report().findings[0].message


def test_a_config_is_judged_without_its_weights(adapter):
    (adapter.path / WEIGHTS).unlink()
    assert adapter.configure(use_dora=True).outcome() == ("unservable", "missing-file", "unsupported-feature")


def test_a_snapshot_of_links(adapter, tmp_path):
    snapshot = tmp_path / "models--acme--pirate/snapshots" / ("ab" * 20)
    snapshot.mkdir(parents=True)
    for path in adapter.path.iterdir():
        (snapshot / path.name).symlink_to(path)
    assert Folder(snapshot / WEIGHTS).report().serve.argv[-1] == f"pirate={snapshot}"


def test_no_tensors_points_to_the_shards(adapter):
    (adapter.path / "global_step40").mkdir()
    assert adapter.store({}).outcome() == ("unservable", "no-tensors")
    assert "global_step40/" in adapter.report().findings[0].remedy


def test_a_model_that_llamafactory_exported(tmp_path):
    model = tiny.save_base(tmp_path / "model")
    (model / "Modelfile").write_text("# ollama modelfile auto-generated by llamafactory\n")
    assert Folder(model).outcome() == ("servable", "whole-model")
    assert Folder(model).report().serve.argv == ("vllm", "serve", str(model))


def test_an_adapter_inside_its_unmerged_base(adapter, tmp_path):
    model = tiny.save_base(tmp_path / "model")
    adapter.copy(model / "lora_adapter").configure(base_model_name_or_path=None)
    assert Folder(model).outcome() == ("servable", "unmerged-model")
    assert Folder(model).report().serve.argv[2] == str(model)
