import os

import pytest
import torch

from tests.support.adapters import WEIGHTS, Folder


def test_a_sound_adapter_has_no_findings(adapter):
    assert adapter.outcome() == ("servable",)


def test_no_adapter(tmp_path, base):
    assert Folder(tmp_path).outcome() == ("unservable", "no-adapter")
    assert "whole model" in Folder(base).report().findings[0].message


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


def test_not_lora(adapter):
    assert adapter.configure(peft_type="IA3").outcome() == ("unservable", "not-lora")


def test_a_pickle_is_not_passed_unread(adapter):
    torch.save(adapter.tensors, adapter.path / "adapter_model.bin")
    assert adapter.outcome() == ("servable",)  # vLLM prefers the safetensors file too
    (adapter.path / WEIGHTS).unlink()
    assert adapter.outcome() == ("inconclusive", "pickled-weights")


def test_no_tensors_points_to_the_shards(adapter):
    (adapter.path / "global_step40").mkdir()
    assert adapter.store({}).outcome() == ("unservable", "no-tensors")
    assert "global_step40/" in adapter.report().findings[0].remedy
