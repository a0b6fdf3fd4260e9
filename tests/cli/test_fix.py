import errno
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from servable_lora import UsageError, fix
from servable_lora.cli import app
from servable_lora.repair import arrays
from servable_lora.storage import temporary
from tests.support import faults, saved
from tests.support.adapters import Q_B, WEIGHTS, Folder
from tests.support.repairs import fixed, refusal


def run(*words):
    result = CliRunner().invoke(app, ["fix", *map(str, words)], catch_exceptions=False, env={"COLUMNS": "200"})
    return result.exit_code, result.stdout, result.stderr


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def test_the_repairs_are_listed_and_the_input_is_left_alone(adapter, tmp_path):
    before = contents(adapter.rename("model.layers", "_orig_mod.model.layers").path)
    code, out, _ = run(adapter.path, "--out", tmp_path / "deep/out")
    assert code == 0
    assert "clean-names" in out
    assert out.endswith(f"out={tmp_path / 'deep/out'}\n")
    assert contents(adapter.path) == before
    assert [repair["name"] for repair in saved.manifest(tmp_path / "deep/out")["repairs"]] == ["clean-names"]
    assert Folder(tmp_path / "deep/out").outcome() == ("servable",)


def test_a_rank_that_disagrees_asks_for_the_config(adapter, tmp_path):
    (tmp_path / "true.json").write_text(json.dumps(adapter.config))
    code, out, error = run(adapter.configure(r=14).path, "--out", tmp_path / "out", "--json")
    assert code == 1
    assert "--config" in out
    assert error == "Nothing was written.\n"
    assert fixed(adapter.path, tmp_path / "out", config=tmp_path / "true.json")[0].config["r"] == 7


def test_no_folder_that_holds_anything_is_written_to(adapter, base, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "empty").mkdir()
    outs = [base, adapter.path, adapter.path / "fixed", tmp_path / "file", tmp_path / "file/below", tmp_path / "empty"]
    assert [run(adapter.path, "--out", out)[0] for out in outs] == [2, 2, 2, 2, 2, 0]


@pytest.mark.parametrize("spelling", [".", "../out", "../link"])
def test_an_empty_folder_is_filled_and_not_replaced(adapter, tmp_path, monkeypatch, spelling):
    (out := tmp_path / "out").mkdir(0o750)
    (out / "lost+found").mkdir()
    (tmp_path / "link").symlink_to(out)
    monkeypatch.chdir(out)
    before = out.stat()
    assert run(adapter.path, "--out", spelling)[0] == 0
    assert out.stat().st_ino == before.st_ino
    assert out.stat().st_mode == before.st_mode
    assert Folder(out).outcome() == ("servable",)
    assert list(out.glob(".*")) == []


@pytest.mark.parametrize("merge", [[], ["--merge"]])
def test_a_mount_of_object_storage(adapter, tmp_path, monkeypatch, merge):
    faults.as_object_storage(monkeypatch, tmp_path / "bucket")
    assert run(adapter.path, "--out", tmp_path / "bucket/out", *merge)[0] == 0
    assert Folder(tmp_path / "bucket/out").outcome() == ("servable",)
    assert list(tmp_path.rglob(".*")) == []


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.slow
def test_what_a_killed_run_has_left_is_removed_by_the_next(adapter, tmp_path, exists):
    (out := tmp_path / "out").mkdir()
    if not exists:
        out.rmdir()
    code = (
        "import os, sys; from servable_lora import fix; from servable_lora.repair import arrays;"
        "arrays.write = lambda *_: os.kill(os.getpid(), 9); fix(sys.argv[1], out=sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", code, adapter.path, out])
    assert list(tmp_path.rglob(".*"))
    (running := tmp_path / temporary.temporary_name()).mkdir()
    assert run(adapter.path, "--out", out)[0] == 0
    assert list(tmp_path.rglob(".*")) == [running]


def test_the_mark_of_a_killed_writer_is_named_and_later_removed(adapter, tmp_path):
    (claim := tmp_path / "out" / temporary.CLAIM).mkdir(parents=True)
    with pytest.raises(UsageError, match=f"remove {claim.name}"):
        fix(adapter.path, out=claim.parent)
    os.utime(claim, (0, 0))
    assert fix(adapter.path, out=claim.parent).verdict == "servable"


@pytest.mark.parametrize("name", [WEIGHTS, "adapter_model.bin", "tokenizer.json", "x.index.json", "latest"])
@pytest.mark.slow
def test_a_named_pipe_is_never_opened(adapter, tmp_path, name):
    (adapter.path / WEIGHTS).unlink()
    os.mkfifo(adapter.path / name)
    command = [sys.executable, "-m", "servable_lora", "fix", adapter.path, "--out", tmp_path / "out"]
    assert subprocess.run(command, timeout=30, capture_output=True).returncode == 1


def test_an_adapter_that_is_saved_again_during_the_repair(adapter, tmp_path, monkeypatch):
    write = arrays.write
    monkeypatch.setattr(arrays, "write", lambda *args: (adapter.put({Q_B: adapter.tensors[Q_B] * 2}), write(*args))[1])
    assert "changed during the repair" in refusal(adapter.path, tmp_path / "out")


@pytest.mark.parametrize("files", ["all", "none"])
def test_a_manifest_alone_is_no_merged_model(adapter, tmp_path, files):
    fix(adapter.path, out=tmp_path / "merged", merge=True)
    manifest = saved.manifest(tmp_path / "merged")
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/servable_manifest.json").write_text(
        json.dumps(manifest | ({"files": {}} if files == "none" else {}))
    )
    assert Folder(tmp_path / "bare").outcome()[0] == "unservable"


def test_files_that_differ_from_their_manifest_do_not_get_a_new_one(adapter, tmp_path):
    result, _ = fixed(adapter.path, tmp_path / "first")
    result.put({Q_B: 2 * result.tensors[Q_B]}).rename(".mlp.", "._orig_mod.mlp.")
    assert "differ from the manifest" in refusal(result.path, tmp_path / "second")


def test_a_full_disk_leaves_nothing(adapter, tmp_path, monkeypatch):
    def full(path, tensors):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(arrays, "write", full)
    code, _, error = run(adapter.path, "--out", tmp_path / "out")
    assert code == 2
    assert "No space left" in error
    assert list(tmp_path.iterdir()) == [adapter.path]


def test_of_two_runs_at_one_destination_one_wins_whole(adapter, tmp_path, monkeypatch):
    other = adapter.copy(tmp_path / "other").configure(lora_alpha=3)
    both = threading.Barrier(2)
    write = arrays.write
    monkeypatch.setattr(arrays, "write", lambda *args: (both.wait(60), write(*args))[1])
    with ThreadPoolExecutor(2) as pool:
        errors = [pool.submit(fix, each.path, out=tmp_path / "out") for each in (adapter, other)]
    assert sorted(type(each.exception()) is UsageError for each in errors) == [False, True]
    assert Folder(tmp_path / "out").outcome() == ("servable",)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_merged_model_verifies_until_a_file_changes(adapter, tmp_path):
    out = tmp_path / "merged"
    assert run(adapter.path, "--merge", "--out", out)[0] == 0
    assert Folder(out).report().serve.argv == ("vllm", "serve", str(out))
    assert Folder(out).outcome(smoke="loader") == ("inconclusive", "smoke-not-run")
    (out / "config.json").write_text("{}")
    assert Folder(out).outcome() == ("unservable", "manifest-mismatch")


def test_a_refusal_comes_first_and_does_not_advise_the_same_command(adapter, tmp_path):
    (report,) = fix(adapter.configure(init_lora_weights="pissa_niter_4").path, out=tmp_path / "out").adapters
    assert [finding.rule for finding in report.findings] == ["repair-refused", "needs-conversion"]
    assert not any("`servable-lora fix`" in finding.remedy for finding in report.findings)


def test_a_merged_model_s_command_has_no_lora_flags_and_other_flags_are_still_judged(even_adapter, tmp_path):
    flags = "--enable-lora --max-lora-rank 64 --lora-modules a=/a -tp 2"
    (report,) = fix(even_adapter.path, out=tmp_path / "out", merge=True, vllm_args=flags).adapters
    assert report.serve.argv[3:] == ("-tp", "2")
    assert Folder(tmp_path / "out").outcome(vllm_args="--runner pooling") == ("inconclusive", "unchecked-flag")


def test_a_save_that_was_cut_off_before_its_config(adapter, tmp_path):
    config = (adapter.path / "adapter_config.json").rename(tmp_path / "config.json")
    (adapter.path / ".servable-0123").mkdir()
    assert adapter.outcome() == ("inconclusive", "unread-folder")
    assert fixed(adapter.path, tmp_path / "out", config=config)[1] == ["given-config"]


def test_the_home_of_an_unknown_user(adapter, tmp_path):
    assert run(adapter.path, "--out", tmp_path / "out", "--config", "~no-such-user/x")[0] == 2
