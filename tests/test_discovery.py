import pytest

from servable_lora import UsageError, verify
from tests.support.adapters import WEIGHTS


def rows(path):
    return [(report.path.removeprefix(str(path)), report.step, report.verdict) for report in verify(path).adapters]


def test_a_run_gives_its_checkpoints_in_step_order_and_then_the_final_adapter(adapter, tmp_path):
    run = adapter.copy(tmp_path / "run").path
    for name in ("checkpoint-1000", "checkpoint-90", "checkpoint-200/named", ".hidden"):
        adapter.copy(run / name)
    for name in ("checkpoint-500", "logs"):
        (run / name).mkdir()
    assert rows(run) == [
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
