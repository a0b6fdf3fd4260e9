"""The commit of a base from the Hub, which recent transformers no longer records."""

import shutil

import pytest
from huggingface_hub import constants
from peft import get_peft_model

from servable_lora import ServableLoRA, verify
from tests.support import saved, tiny

OLD = "a" * 40
NEW = "b" * 40


@pytest.fixture
def snapshots(base, tmp_path, monkeypatch):
    """A cached repository whose `main` is NEW, with only OLD downloaded."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    folder = tmp_path / "hub/models--acme--tiny/snapshots"
    shutil.copytree(base, folder / OLD)
    (folder.parent / "refs").mkdir()
    (folder.parent / "refs/main").write_text(NEW)
    return folder


def trained(tmp_path, loading=None, **lora):
    model = get_peft_model(tiny.load("acme/tiny", revision=OLD, cache_dir=tmp_path / "hub"), tiny.lora_config(**lora))
    trainer = tiny.trainer(model, tmp_path / "out", max_steps=2)
    trainer.args.model_init_kwargs = loading  # where TRL keeps them
    trainer.add_callback(ServableLoRA())
    trainer.train()
    return saved.manifest(tmp_path / "out/checkpoint-2")


def test_the_only_commit_with_weights_is_the_one_and_a_server_on_another_is_no_pass(snapshots, tmp_path):
    assert trained(tmp_path)["serve"]["argv"][2:5] == ["acme/tiny", "--revision", OLD]
    named = (OLD, NEW, "main")
    verdicts = [verify(tmp_path / "out", vllm_args=f"--enable-lora --revision {each}").verdict for each in named]
    assert verdicts == ["servable", "inconclusive", "inconclusive"]


def test_commits_that_share_their_weights_are_no_obstacle(snapshots, tmp_path):
    (snapshots / NEW).mkdir()
    for path in (snapshots / OLD).iterdir():
        (snapshots / NEW / path.name).symlink_to(path)
    assert trained(tmp_path)["verdict"] == "servable"


def test_among_other_weights_none_is_guessed(snapshots, tmp_path):
    tiny.save_base(snapshots / NEW, initializer_range=0.2)
    manifest = trained(tmp_path)
    assert manifest["verdict"] == "inconclusive"
    assert "`revision`" in manifest["findings"][0]["message"]
    assert verify(tmp_path / "out").verdict == "inconclusive"
    assert trained(tmp_path, revision=OLD)["base"]["revision"] == OLD
    assert trained(tmp_path, {"revision": OLD})["base"]["revision"] == OLD


def test_a_cache_of_the_run_s_own(snapshots, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    assert "HF_HUB_CACHE" in trained(tmp_path)["findings"][0]["message"]
    assert trained(tmp_path, {"cache_dir": str(tmp_path / "hub")})["serve"]["argv"][2] == str(snapshots / OLD)
