"""What a push to the Hub holds. Uploads cannot be had in a test, so each is a copy of the folder at that moment."""

import shutil
import types
from concurrent.futures import Future
from pathlib import Path

import pytest
import transformers
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects

from servable_lora import ServableLoRA
from servable_lora.training.saving import hub_push
from tests.support import faults, saved, tiny
from tests.support.adapters import Folder


@pytest.fixture
def uploads(tmp_path, monkeypatch):
    copies = []

    def upload_folder(*args, folder_path, ignore_patterns=(), **options):
        destination = tmp_path / f"upload-{len(copies)}"
        copies.append(shutil.copytree(folder_path, destination, ignore=shutil.ignore_patterns(*ignore_patterns)))
        future = Future()
        future.set_result(None)
        return future

    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr(HfApi, "create_repo", lambda *args, **options: types.SimpleNamespace(repo_id="acme/adapter"))
    return copies


def pushing(base, output, callbacks, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "Q: {{ messages[-1]['content'] }}"
    return tiny.trainer(tiny.lora_model(base), output / "out", callbacks, tokenizer, push_to_hub=True, **settings)


@pytest.mark.parametrize(
    ("strategy", "steps"), [("every_save", [2, 4, 4]), ("checkpoint", [2, 2, 4, 4, 4]), ("end", [4])]
)
def test_every_push_is_verified_and_has_its_manifest(base, tmp_path, uploads, caplog, strategy, steps):
    trainer = pushing(base, tmp_path, [ServableLoRA()], hub_strategy=strategy)
    trainer.train()
    trainer.save_model()
    assert [saved.manifest(upload)["training"]["step"] for upload in uploads] == steps
    assert {Folder(upload).outcome() for upload in uploads} == {("servable", "prompt-flag")}
    saved.assert_holds(uploads[-1], saved.as_saved(trainer.model.named_parameters()))
    assert caplog.text.count("is servable") == 3
    assert (uploads[-1] / "README.md").read_text().count("**servable**") == 1


def test_the_folder_of_a_running_upload_is_left_alone(base, tmp_path, uploads, monkeypatch):
    monkeypatch.setattr(transformers.trainer.PushInProgress, "is_done", lambda self: False)
    pushing(base, tmp_path, [ServableLoRA()]).train()
    assert len(uploads) == 1
    assert saved.manifest(tmp_path / "out")["training"]["step"] == 2


def test_after_a_stop_nothing_bad_is_pushed(base, tmp_path, uploads):
    trainer = pushing(base, tmp_path, [faults.Diverges(4), ServableLoRA(on_failure="stop")], max_steps=6)
    trainer.train()
    trainer.save_model()
    assert [saved.manifest(upload)["training"]["step"] for upload in uploads] == [2]
    assert trainer.args.push_to_hub


def test_without_the_private_method_pushes_go_on_with_one_warning(base, tmp_path, uploads, caplog, monkeypatch):
    monkeypatch.setattr(hub_push, "_PUSH", "_since_renamed")
    trainer = pushing(base, tmp_path, [ServableLoRA()])
    trainer.train()
    trainer.save_model()
    assert [(upload / "servable_manifest.json").exists() for upload in uploads] == [False, False, True]
    assert caplog.text.count("only the final push") == 1


@pytest.mark.parametrize("pushes_by_itself", [True, False])
def test_a_merged_model_stays_local(base, tmp_path, uploads, monkeypatch, pushes_by_itself):
    listed = []
    ignored = []
    copying = HfApi.upload_folder

    def upload_folder(api, *, folder_path, ignore_patterns, **options):
        files = (path.relative_to(folder_path).as_posix() for path in Path(folder_path).rglob("*") if path.is_file())
        ignored.append(ignore_patterns)
        listed.extend(filter_repo_objects(files, ignore_patterns=ignore_patterns))  # as the real one chooses
        return copying(api, folder_path=folder_path, ignore_patterns=ignore_patterns)

    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    (tmp_path / "out/merged").mkdir(parents=True)  # from an earlier run
    (tmp_path / "out/merged/model.safetensors").touch()
    trainer = pushing(base, tmp_path, [ServableLoRA(merge=True)])
    trainer.args.push_to_hub = pushes_by_itself
    trainer.train()
    trainer.save_model() if pushes_by_itself else trainer.push_to_hub()
    assert Folder(tmp_path / "out/merged-2").outcome() == ("servable",)
    assert "adapter_model.safetensors" in listed
    assert [name for name in listed if "merged" in name] == []
    later = ["merged-3/model.safetensors", ".servable-1/model.safetensors"]  # for a push that has waited
    assert not [name for each in ignored for name in filter_repo_objects(later, ignore_patterns=each)]
