import itertools
import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

from servable_lora import UsageError, fix, verify
from servable_lora.workflows import reading
from tests.support.adapters import WEIGHTS


def rows(path):
    return [(report.path.removeprefix(str(path)), report.step, report.verdict) for report in verify(path).adapters]


def test_a_run_gives_its_checkpoints_in_step_order_and_then_the_final_adapter(adapter, tmp_path):
    run = adapter.copy(tmp_path / "run").path
    for name in ("checkpoint-1000", "checkpoint-90", "checkpoint-200/named", ".hidden", "old/lora/sft/checkpoint-7"):
        adapter.copy(run / name)
    for name in ("checkpoint-500", "logs/step-3", "eval/checkpoint-90"):
        (run / name).mkdir(parents=True)
    assert rows(run) == [
        ("/old/lora/sft/checkpoint-7", 7, "servable"),
        ("/checkpoint-90", 90, "servable"),
        ("/checkpoint-200/named", 200, "servable"),
        ("/checkpoint-500", 500, "unservable"),
        ("/checkpoint-1000", 1000, "servable"),
        ("", None, "servable"),
    ]


def test_the_weights_file_stands_for_its_folder(adapter):
    assert verify(adapter.path / WEIGHTS) == verify(adapter.path)


@pytest.mark.parametrize("name", ["nowhere", "README.md"])
def test_a_path_that_is_no_folder_is_a_wrong_call(adapter, name):
    with pytest.raises(UsageError, match=name):
        verify(adapter.path / name)


def test_verify_writes_nothing(adapter):
    def state():
        return {path: path.stat().st_mtime_ns for path in [adapter.path, *adapter.path.rglob("*")]}

    before = state()
    verify(adapter.path)
    assert state() == before


def test_links_add_no_rows_and_a_dangling_checkpoint_is_no_pass(adapter, tmp_path):
    run = adapter.copy(tmp_path / "run/checkpoint-1").path.parent
    links = {"latest": "checkpoint-1", "self": ".", "up": "..", "loop": "loop", "checkpoint-2": "gone"}
    for name, target in (links | {"checkpoint-3": "checkpoint-3", "checkpoint-4": adapter.path}).items():
        (run / name).symlink_to(target)
    verdicts = ["servable", "inconclusive", "inconclusive", "servable"]
    assert rows(run) == [(f"/checkpoint-{step}", step, verdict) for step, verdict in enumerate(verdicts, start=1)]


@pytest.mark.parametrize("inner", ["..", "/", "loop", "missing", "adapter_config.json"])
def test_a_manifest_that_points_astray_is_no_pass(adapter, tmp_path, inner):
    fix(adapter.path, out=(out := tmp_path / "out"))
    (out / "loop").symlink_to("loop")
    manifest = out / "servable_manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"adapter_path": inner}))
    assert verify(out).verdict != "servable"


def test_nothing_is_passed_over_in_silence(adapter, tmp_path):
    run = adapter.copy(tmp_path / "run").path
    adapter.copy(tmp_path / "disk/qwen/lora/sft/checkpoint-2")
    adapter.copy(run / "pissa_init/checkpoint-1")
    (run / "saves").symlink_to(tmp_path / "disk")
    (tmp_path / "disk/back").symlink_to(run / "saves")
    (run / ("deep/" * 17)).mkdir(parents=True)
    assert [row[1:] for row in rows(run)] == [(None, "inconclusive"), *((step, "servable") for step in (1, 2, None))]


def test_a_folder_that_may_not_be_opened_spoils_only_its_own_row(adapter, tmp_path, monkeypatch):
    shut, _ = (adapter.copy(tmp_path / f"run/checkpoint-{step}").path for step in (1, 2))
    listing = Path.iterdir

    def guarded(path):  # no mode keeps root out
        if path == shut:
            raise PermissionError(13, "Permission denied")
        return listing(path)

    monkeypatch.setattr(Path, "iterdir", guarded)
    assert rows(shut.parent) == [("/checkpoint-1", 1, "inconclusive"), ("/checkpoint-2", 2, "servable")]


def test_a_file_that_goes_between_the_listing_and_the_read_is_no_pass(adapter, monkeypatch):
    listing = Path.iterdir
    (adapter.path / WEIGHTS).unlink()
    monkeypatch.setattr(Path, "iterdir", lambda path: [*listing(path), *[path / WEIGHTS] * (path == adapter.path)])
    assert adapter.outcome() == ("unservable", "unreadable-file")


def test_a_folder_that_never_settles_is_inconclusive(adapter):
    times = itertools.count(1)
    report = adapter.report(progress=lambda *_: os.utime(adapter.path / WEIGHTS, (0, next(times))))
    assert report.verdict == "inconclusive"
    assert report.findings[0].rule == "unread-folder"


@pytest.mark.slow
def test_writing_and_rotating_raise_no_alarm(adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_WRITE_WAIT_SECONDS", 2)  # a busy machine may hold the writer up
    run = adapter.copy(tmp_path / "run/checkpoint-0").path.parent
    done = threading.Event()

    def train():
        for step in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
            (run / f"checkpoint-{step}").mkdir()
            for name in (WEIGHTS, "adapter_config.json"):
                time.sleep(0.005)
                shutil.copy(adapter.path / name, run / f"checkpoint-{step}")
            if step > 3:
                shutil.rmtree(run / f"checkpoint-{step - 3}")

    (trainer := threading.Thread(target=train)).start()
    try:
        assert {verify(run).verdict for _ in range(5)} == {"servable"}
    finally:
        done.set()
        trainer.join()


def test_an_export_folder_ends_with_its_latest_and_is_served_by_its_real_path(adapter, tmp_path):
    _, newest = (adapter.copy(tmp_path / f"export/step-{step}").path for step in (5, 2))
    (tmp_path / "export/latest").symlink_to(newest.name)
    for path in ("export", "export/latest"):
        assert verify(tmp_path / path).adapters[-1].serve.argv[-1] == f"step-2={newest}"
