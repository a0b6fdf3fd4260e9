"""No copy is more open than its source."""

import os
import stat

import pytest

from servable_lora import ServableLoRA, deploy, fix, verify
from servable_lora.storage.permissions import no_more_open_than
from tests.support.adapters import WEIGHTS, train_adapter


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def bits_of_others(folder):
    """The permissions that the group and everyone else have on anything in the folder."""
    bits = 0
    for path in [folder, *folder.rglob("*")]:
        bits |= stat.S_IMODE(path.stat().st_mode) & 0o077
    return bits


@pytest.fixture
def run(adapter, tmp_path):
    folder = adapter.copy(tmp_path / "run/checkpoint-2").path
    folder.chmod(0o755)
    return folder


@pytest.mark.parametrize(("mode", "left"), [(0o644, 0o055), (0o640, 0o050), (0o600, 0)])
def test_a_file_s_readers(tmp_path, mode, left):
    (tmp_path / "source").touch(mode)
    with no_more_open_than([tmp_path / "source"], tmp_path / "copy"):
        assert bits_of_others(tmp_path / "copy") == left
        (tmp_path / "copy/file").touch()
    assert bits_of_others(tmp_path / "copy") == left


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_another_group_gets_nothing(tmp_path):
    (tmp_path / "source").touch(0o640)
    os.chown(tmp_path / "source", -1, 12345)
    with no_more_open_than([tmp_path / "source"], tmp_path / "copy"):
        (tmp_path / "copy/file").touch()
    assert bits_of_others(tmp_path / "copy") == 0


@pytest.mark.parametrize("private", [WEIGHTS, ".", ".."])
@pytest.mark.parametrize("merge", [False, True])
def test_fix(run, tmp_path, private, merge):
    (run / private).chmod(0o700)
    assert fix(run, out=tmp_path / "out", merge=merge).verdict == "servable"
    assert bits_of_others(tmp_path / "out") == 0


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "left"), [(0o600, 0), pytest.param(0o644, 0o055, marks=pytest.mark.sweep)])
def test_deploy(run, empty_engine, tmp_path, mode, left):
    (run / WEIGHTS).chmod(mode)
    (row,) = deploy(run, to=empty_engine.url).adapters
    assert row.verdict == "servable"
    assert bits_of_others(tmp_path / "_deployed" / row.server.versioned_name) == left


@pytest.mark.slow
def test_an_export_of_a_private_run(base, tmp_path):
    (tmp_path / "run").mkdir(0o700)
    train_adapter(base, tmp_path / "run", callback=ServableLoRA(export_dir=tmp_path / "exports"))
    assert bits_of_others(tmp_path / "exports/step-1") == 0


@pytest.mark.slow
def test_a_download_from_a_bucket(adapter, storage, bucket, tmp_path):
    storage.put_folder(adapter.path, bucket)
    assert verify(bucket).verdict == "servable"
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700
