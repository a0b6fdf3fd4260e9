"""`prune`, and copies that share their weights, on a real vLLM."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from examples.cpu_vllm import free_port
from servable_lora import deploy, rollback, verify
from servable_lora.cli import app
from servable_lora.workflows import pruning
from tests.support import vllm
from tests.support.adapters import train_adapter

pytestmark = pytest.mark.slow

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return [train_adapter(base, folder / f"run-{number}", 6 + 4 * number) for number in range(3)]


@pytest.fixture(autouse=True)
def an_hour_later(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVABLE_LORA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pruning, "NEW_SECONDS", -1)


def prune(*words, status=0):
    result = CliRunner().invoke(app, ["prune", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def deployed(engine, adapter, place, name="pirate"):
    report = deploy(adapter.path, to=engine.url, name=name, copy_to=place)
    assert report.verdict == "servable"
    return Path(report.adapters[0].server.path)


def test_copies_share_their_weights_and_those_that_are_needed_stay(empty_engine, runs, tmp_path):
    place = tmp_path / "copies"
    copies = [deployed(empty_engine, runs[number][0], place) for number in (2, 0, 1, 0)]
    assert copies[1] != copies[3]
    assert (copies[1] / WEIGHTS).samefile(copies[3] / WEIGHTS)
    assert not (copies[1] / WEIGHTS).samefile(runs[0][0].path / WEIGHTS)
    mine = runs[0][0].copy(place / "mine-0123456789ab").path

    assert "There is nothing to remove." in prune("--server", empty_engine.url, "--yes")
    assert f"remove  {copies[0]}" in prune("--server", empty_engine.url, "--keep", 1)
    assert all(copy.is_dir() for copy in copies)

    size = (copies[0] / WEIGHTS).stat().st_size
    result = json.loads(prune("--server", empty_engine.url, "--keep", 1, "--yes", "--json"))
    assert set(place.iterdir()) == {mine, *copies[1:]}  # the versioned name still reads the second
    assert size < result["freed_bytes"] < 2 * size + sum(file.stat().st_size for file in copies[3].iterdir())
    assert vllm.is_close(empty_engine.generate("pirate")[0], vllm.generated(runs[0][1]))
    assert rollback("pirate", to=empty_engine.url).verdict == "servable"
    assert vllm.is_close(empty_engine.generate("pirate")[0], vllm.generated(runs[1][1]))


def test_what_may_be_needed_elsewhere_goes_only_with_all(empty_engine, relay, runs, tmp_path, monkeypatch):
    place = tmp_path / "_deployed"
    on_another_server = deployed(relay, runs[0][0], place)
    empty_engine.unload_all()
    CliRunner().invoke(app, ["serve", str(runs[1][0].copy(tmp_path / "run").path), "--for-deploy", "--print"])
    (in_a_command,) = set(place.iterdir()) - {on_another_server}

    shown = prune(place, "--server", empty_engine.url, "--yes")
    assert f"{on_another_server}: it was deployed to {relay.url.removesuffix('/v1')}" in shown
    assert f"{in_a_command}: a command from `serve` names it" in shown
    assert "--server" in prune(place, "--yes", status=2)
    assert "Nothing was removed" in prune(
        place, "--server", f"http://127.0.0.1:{free_port()}", "--all", "--yes", status=3
    )
    with monkeypatch.context() as patch:
        patch.setattr(pruning, "NEW_SECONDS", 3600)
        assert "less than an hour old" in prune(place, "--all", "--yes")
    assert len(list(place.iterdir())) == 2

    prune(place, "--all", "--yes")
    assert list(place.iterdir()) == []


def test_what_a_server_loads_while_the_list_is_shown_stays(empty_engine, runs, tmp_path):
    copy = deployed(empty_engine, runs[0][0], tmp_path / "copies")
    empty_engine.unload_all()

    def confirm(plan):
        assert plan.unneeded == [copy]
        empty_engine.load(copy, "pirate")
        return True

    pruning.prune([copy.parent], [empty_engine.url], keep=1, everything_else=False, timeout=10, confirm=confirm)
    assert (copy / WEIGHTS).is_file()


def test_a_download_stays_while_a_server_lists_it(empty_engine, runs, storage, bucket, tmp_path):
    folders = []
    for number in range(2):
        storage.put_folder(runs[number][0].path, f"{bucket}/{number}")
        folders.append(Path(verify(f"{bucket}/{number}").adapters[-1].serve.argv[-1].partition("=")[2]))
    empty_engine.load(folders[0], "pirate")

    prune("--server", empty_engine.url, "--yes")
    assert verify(folders[0]).verdict == "servable"
    assert not folders[1].exists()
    assert all(file.stat().st_nlink > 1 for file in (tmp_path / "cache/objects").iterdir())

    prune("--all", "--yes")
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()] == []
    assert verify(f"{bucket}/1").verdict == "servable"


def test_a_copy_of_a_private_source_does_not_share_open_weights(runs, tmp_path):
    adapter = runs[0][0].copy(tmp_path / "run")
    copies = []
    for name, mode in [("open", 0o755), ("private", 0o700)]:
        adapter.path.chmod(mode)
        CliRunner().invoke(app, ["serve", f"{name}={adapter.path}", "--for-deploy", "--print"])
        copies += tmp_path.glob(f"_deployed/{name}-*/{WEIGHTS}")
    assert copies[0].stat().st_mode & 0o004
    assert not copies[1].stat().st_mode & 0o077


def test_the_user_s_own_files_in_the_cache_folder_stay(tmp_path):
    own = [tmp_path / "cache/buckets/team/train.jsonl", tmp_path / "cache/objects/chair.obj"]
    for path in own:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    prune("--all", "--yes")
    assert all(path.is_file() for path in own)


def test_what_another_server_reads_or_would_return_to_stays(empty_engine, relay, runs, tmp_path):
    place = tmp_path / "copies"
    deployed(empty_engine, runs[0][0], place)
    empty_engine.unload_all()
    empty_engine.load(runs[1][0].path, "pirate")
    deployed(relay, runs[0][0], place)  # which uses the first copy for its versioned name, and makes a way back
    before = set(place.iterdir())
    assert len(before) == 3

    empty_engine.unload_all()
    prune(place, "--server", empty_engine.url, "--yes")
    assert set(place.iterdir()) == before


def test_a_copy_that_is_served_through_a_link_stays(empty_engine, runs, tmp_path):
    copy = deployed(empty_engine, runs[0][0], tmp_path / "copies")
    empty_engine.unload_all()
    (tmp_path / "live").symlink_to(copy)
    empty_engine.load(tmp_path / "live", "pirate")
    prune(copy.parent, "--server", empty_engine.url, "--all", "--yes")
    assert (copy / WEIGHTS).is_file()


@pytest.mark.sweep
def test_a_name_that_ends_in_a_time_keeps_its_history(empty_engine, runs, tmp_path):
    copies = [deployed(empty_engine, adapter, tmp_path / "copies", "sft-202612311200") for adapter, _ in runs]
    prune("--server", empty_engine.url, "--yes")
    assert all(copy.is_dir() for copy in copies)


def test_a_copy_is_not_used_again_after_its_source_was_opened(runs, tmp_path):
    adapter = runs[0][0].copy(tmp_path / "run")
    for mode in (0o700, 0o755, 0o755):
        adapter.path.chmod(mode)
        printed = CliRunner().invoke(app, ["serve", f"pirate={adapter.path}", "--for-deploy", "--print"]).stdout
        assert Path(printed.split()[-1].partition("=")[2]).stat().st_mode & 0o777 == mode
    assert len(list(tmp_path.glob("_deployed/*"))) == 2
