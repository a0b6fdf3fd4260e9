import threading

import pytest

from servable_lora import verify
from servable_lora.workflows import reading
from tests.support.adapters import WEIGHTS


@pytest.fixture
def run(adapter, tmp_path):
    for step in range(1, 6):
        adapter.copy(tmp_path / f"run/checkpoint-{step}").configure(lora_alpha=step)
    (tmp_path / "run/checkpoint-3" / WEIGHTS).write_bytes(b"cut off")
    return tmp_path / "run"


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(reading, "_READ_AHEAD", 4)
    monkeypatch.setattr(reading, "_WRITE_WAIT_SECONDS", 0)


def test_reading_ahead_gives_the_same_reports_and_calls_progress_on_the_caller_s_thread(run, monkeypatch):
    one_by_one = verify(run)
    calls = []
    monkeypatch.setattr(reading, "_READ_AHEAD_BYTES", 0)
    ahead = verify(run, progress=lambda path, done, total: calls.append((path, done == total, threading.get_ident())))
    assert ahead == one_by_one
    assert [each.verdict for each in ahead.adapters] == ["servable", "servable", "unservable", "servable", "servable"]
    assert calls == [(str(run / f"checkpoint-{step}"), True, threading.get_ident()) for step in (1, 2, 4, 5)]


def test_a_checkpoint_that_changes_after_it_was_read_ahead_is_read_again(run, monkeypatch):
    def cut_off_the_second(path, *_):
        if path.endswith("checkpoint-2"):
            (run / "checkpoint-2" / WEIGHTS).write_bytes(b"cut off")

    monkeypatch.setattr(reading, "_READ_AHEAD_BYTES", 0)
    assert verify(run, progress=cut_off_the_second).adapters[1].verdict == "unservable"
