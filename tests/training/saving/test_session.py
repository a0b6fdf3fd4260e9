"""Faults during a save, in one process. Those that involve ranks are in `test_modes.py` and `test_zero3.py`."""

import errno
import filecmp
import http.server
import itertools
import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import peft.peft_model
import pytest
import transformers
from peft.utils import save_and_load

from servable_lora import ServableLoRA, verify
from tests.support import faults, saved, systems, tiny
from tests.support.sampling import in_the_sweep


def live(trainer):
    return saved.as_saved(trainer.model.named_parameters())


def killed_at(moment, action, folder):
    """Run `action` in a child that is killed before its nth change under `folder`. False if it finishes first."""
    changes = itertools.count()

    def audit(event, arguments):
        changing = event in ("os.rename", "os.remove", "os.mkdir", "os.symlink") or (
            event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        if changing and str(folder) in str(arguments) and next(changes) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            sys.addaudithook(audit)
            action()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("old_manifest", [True, *in_the_sweep(False)])
def test_a_kill_at_any_moment_leaves_the_old_adapter_or_the_new_or_no_pass(base, tmp_path, old_manifest):
    root = tmp_path / "run"
    trainer = tiny.trainer(
        tiny.lora_model(base), root / "out", [ServableLoRA(export_dir=root / "export")], save_strategy="no"
    )
    trainer.train()
    trainer.save_model()
    if not old_manifest:
        (root / "out/servable_manifest.json").unlink()
    before = shutil.copytree(root, tmp_path / "before", symlinks=True)
    # The next save differs in both files, so that a mixture of the two saves would be a wrong model.
    weights = {14: live(trainer)}
    for parameter in trainer.model.parameters():
        parameter.data.mul_(2 if parameter.requires_grad else 1)
    trainer.model.peft_config["default"].lora_alpha = 3
    weights[3] = live(trainer)

    passed = []
    for moment in itertools.count():
        killed = killed_at(moment, trainer.save_model, root)
        for folder in (root / "out", *(root / "export").glob("[!.]*")):
            if verify(folder).verdict == "servable":
                alpha = peft.LoraConfig.from_pretrained(folder).lora_alpha
                saved.assert_holds(folder, weights[alpha])
                passed.append(alpha)
        assert verify(root / "export/latest").verdict == "servable"
        if not killed:
            break
        if moment % 6 == 0:  # the next run removes what the killed one has left
            options = {"max_steps": 1, "save_strategy": "no"}
            tiny.trainer(
                tiny.lora_model(base), root / "out", [ServableLoRA(export_dir=root / "export")], **options
            ).train()
            assert not list(root.glob("*/.*"))
        shutil.rmtree(root)
        shutil.copytree(before, root, symlinks=True)
    assert moment > 15
    assert set(passed) == {14, 3}


def test_a_full_disk_fails_as_it_would_without_us_and_spares_the_earlier_adapter(base, tmp_path, monkeypatch):
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA()], save_strategy="no")
    trainer.train()
    trainer.save_model()

    def half_written(tensors, path, **options):
        Path(path).write_bytes(b"\0" * 100)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(peft.peft_model, "safe_save_file", half_written)
    with pytest.raises(OSError, match="No space"):
        trainer.save_model()
    saved.assert_servable(tmp_path, live(trainer))
    assert not list(tmp_path.glob(".*"))


def test_a_read_that_fails_once_never_condemns_a_sound_save(base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "Q: {{ messages[-1]['content'] }}"
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path / "out", [ServableLoRA()], tokenizer)
    trainer.train()

    def save(number):
        trainer.save_model(folder := str(tmp_path / f"save-{number}"))
        return Path(folder)

    folders = list(faults.with_each_read_failing(save, tmp_path.parent))
    assert len(folders) > 5
    for folder in folders:
        saved.assert_holds(folder, live(trainer))
        if (folder / "servable_manifest.json").exists():
            assert saved.manifest(folder)["verdict"] == "servable"
            assert verify(folder).verdict == "servable"

    verdicts = set(faults.with_each_read_failing(lambda _: verify(tmp_path / "out/checkpoint-4").verdict, tmp_path))
    assert verdicts - {"servable"} == {"inconclusive"}


def test_a_mount_of_object_storage_gets_checkpoints_manifests_and_exports(base, tmp_path, monkeypatch):
    faults.as_object_storage(monkeypatch, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "Q: {{ messages[-1]['content'] }}"
    callback = ServableLoRA(export_dir=tmp_path / "export")
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path / "out", [callback], tokenizer)
    trainer.train()
    for name in ("out/checkpoint-4", "export/step-4"):
        saved.assert_servable(tmp_path / name, live(trainer))
        assert "servable/chat_template.jinja" in saved.manifest(tmp_path / name)["files"]
    assert not list(tmp_path.rglob(".*"))


def test_a_trainer_that_cannot_be_reached_trains_and_saves_as_usual(base, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("inspect.currentframe", lambda: None)
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA(on_failure="raise")])
    trainer.train()
    saved.assert_holds(tmp_path / "checkpoint-4", live(trainer))
    assert "no save will be verified" in caplog.text


def test_the_callback_asks_nothing_of_the_hub(base, tmp_path, monkeypatch):
    requests = []

    class Down(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_error(503)

        do_GET = do_HEAD

    commit = "ab" * 20
    repository = tmp_path / "cache/models--acme--tiny"
    shutil.copytree(base, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    model = tiny.lora_model("acme/tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    trainer = tiny.trainer(model, tmp_path / "out", [ServableLoRA()], tokenizer)

    with http.server.HTTPServer(("127.0.0.1", 0), Down) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        try:
            trainer.train()
            saved.assert_servable(tmp_path / "out/checkpoint-4", live(trainer))
            assert requests == []
            type(model).save_pretrained(model, tmp_path / "stock")  # shows that a request would have been seen
            assert requests
        finally:
            server.shutdown()
    assert saved.manifest(tmp_path / "out/checkpoint-4")["serve"]["argv"][2:5] == ["acme/tiny", "--revision", commit]


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ddp", "zero3"])
def test_a_full_disk_on_rank_0_ends_the_job_and_leaves_no_rank_waiting(base, tmp_path, mode):
    command = [
        *systems.torchrun("train", 2),
        "-m",
        "tests.training.sharding.modes_ranks",
        base,
        tmp_path,
        f"full_disk@{mode}",
    ]
    systems.finish(systems.start(command, tmp_path / "log"), tmp_path / "log", succeeds=False, seconds=300)
    assert "No space left on device" in (tmp_path / "log").read_text()
    reports = verify(tmp_path / f"full_disk@{mode}").adapters
    assert [(report.step, report.verdict) for report in reports] == [(2, "servable"), (4, "unservable")]


@pytest.mark.parametrize("adapters", [1, 2])
def test_peft_s_filter_runs_only_if_there_is_another_adapter_and_the_file_is_the_same(
    base, tmp_path, monkeypatch, adapters
):
    model = tiny.lora_model(base)
    if adapters == 2:
        model.add_adapter("other", tiny.lora_config())
    trainer = tiny.trainer(model, tmp_path, [ServableLoRA(probe=False)], max_steps=1, save_strategy="no")
    trainer.train()
    type(model).save_pretrained(model, tmp_path / "stock")

    watched = mock.Mock(wraps=save_and_load._filter_state_dict_for_adapter_name)
    monkeypatch.setattr(save_and_load, "_filter_state_dict_for_adapter_name", watched)
    trainer.save_model(tmp_path / "ours")
    assert watched.called == (adapters == 2)
    assert filecmp.cmp(*(tmp_path / name / "adapter_model.safetensors" for name in ("stock", "ours")), shallow=False)
