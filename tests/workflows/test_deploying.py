"""`deploy` on one real engine. A relay in front of it stands in for other versions, mounts and faults."""

import json
import shlex
import shutil
import subprocess
import threading

import pytest
import torch
from click.testing import CliRunner

from examples.cpu_vllm import free_port
from servable_lora import UsageError, audit, deploy, verify
from servable_lora.cli import app
from servable_lora.smoke import reference
from servable_lora.workflows import switching
from tests.support import tiny, vllm
from tests.support.adapters import Q_B, save_adapter, train_adapter
from tests.support.faults import full_disk
from tests.support.reports import rules

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("empty_engine")]


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    return [train_adapter(base, tmp_path_factory.mktemp("run"), strength) for strength in (8, 16)]


@pytest.fixture
def old(runs, tmp_path):
    return runs[0][0].copy(tmp_path / "old/pirate"), vllm.generated(runs[0][1])


@pytest.fixture
def new(runs, tmp_path):
    return runs[1][0].copy(tmp_path / "pirate/checkpoint-12"), vllm.generated(runs[1][1])


def answers(engine, wanted, name="pirate"):
    return vllm.is_close(engine.generate(name)[0], wanted)


def loads(relay):
    return [body for route, body in relay.seen if "lora_adapter" in route and body]


def command(*words):
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    return result.exit_code, result.output


def test_the_printed_commands_go_back_and_a_repeat_changes_nothing(engine, relay, old, new, tmp_path):
    status, first = command("deploy", old[0].path, "--to", engine.url)
    assert status == 0
    assert "pirate is now this adapter on 1 server." in first
    assert answers(engine, old[1]) is True
    _, second = command("deploy", tmp_path / "pirate", "--to", engine.url)
    assert answers(engine, new[1])
    listed = engine.adapters()
    files = sorted(tmp_path.rglob("*"))
    (row,) = deploy(new[0].path, to=relay.url).adapters
    assert row.verdict == "servable"
    assert row.evidence == "parity"
    assert row.server.changed is False
    assert row.server.rollback is None
    assert loads(relay) == []
    assert engine.adapters() == listed
    assert sorted(tmp_path.rglob("*")) == files

    served_before = next(path for path in listed.values() if "/old/" in path)
    shutil.rmtree(old[0].path)
    assert command(*shlex.split(second.splitlines()[-1])[1:])[0] == 0
    assert answers(engine, old[1])
    assert engine.adapters()["pirate"] == f"{served_before}.2"  # the first one's cache may hold mixed weights
    subprocess.run([*shlex.split(first.splitlines()[-1]), "--noproxy", "*"], check=True, capture_output=True)
    assert "pirate" not in engine.adapters()


def test_the_server_reads_a_copy_that_outlives_the_run_and_its_links(engine, old, new, tmp_path):
    (tmp_path / "pirate/latest").symlink_to("checkpoint-12")
    (row,) = deploy(tmp_path / "pirate/latest", to=engine.url).adapters
    assert row.server.path == str(tmp_path / "_deployed" / row.server.versioned_name)
    assert [each.path for each in verify(tmp_path).adapters] == [str(old[0].path), str(new[0].path)]
    shutil.rmtree(tmp_path / "pirate")
    engine.generate(engine.load(old[0].path))  # which evicts it
    assert answers(engine, new[1])


@pytest.mark.sweep
def test_an_adapter_without_a_manifest_is_compared_with_peft_and_can_then_be_audited(adapter, engine):
    assert adapter.configure(use_something_new=True).outcome()[0] == "inconclusive"
    status, said = command("deploy", f"team/x={adapter.path}", "--to", engine.url)
    assert status == 0
    assert "parity check" in said
    assert "team/x" in engine.adapters()
    assert {(each.verdict, each.evidence) for each in audit(engine.url).adapters} == {("servable", "parity")}


def test_without_parity_an_unchecked_adapter_gets_no_name(adapter, engine, monkeypatch):
    monkeypatch.setattr(reference, "_free_memory", lambda: 0)
    report = deploy(adapter.configure(use_something_new=True).path, to=engine.url)
    assert report.exit_code() == 3
    assert engine.adapters() == {}


def test_what_fails_the_static_check_for_this_server_is_never_sent(base, adapter, relay, old, tmp_path):
    narrow = save_adapter(tiny.save_base(tmp_path / "narrow", intermediate_size=32), tmp_path / "for-narrow")
    unknown = adapter.copy(tmp_path / "unknown").configure(base_model_name_or_path="/nowhere/model")
    assert rules(deploy(adapter.put({Q_B: torch.full((64, 7), torch.nan)}).path, to=relay.url)) == [["non-finite"]]
    assert "shape-mismatch" in rules(deploy(narrow.path, to=relay.url))[0]
    assert "unknown-base" in rules(deploy(unknown.path, to=relay.url))[0]
    assert rules(deploy(old[0].path, to=relay.url, vllm_args="--max-lora-rank 8")) == [["missing-flag"]]
    assert loads(relay) == []
    assert not list(tmp_path.rglob("_deployed"))


@pytest.mark.sweep
def test_an_adapter_for_other_weights_of_the_same_shapes(engine, relay, tmp_path):
    adapter, _ = train_adapter(tiny.save_base(tmp_path / "other", initializer_range=0.16), tmp_path / "run")
    assert "other-base-weights" in rules(deploy(adapter.path, to=relay.url))[0]
    relay.edit = lambda route, text: text.replace('"root":"/', '"root":"/only/on/the/server/')
    assert rules(deploy(adapter.path, to=relay.url)) == [["smoke-other-base"]]
    assert engine.adapters() == {}


@pytest.mark.parametrize(
    ("version", "cache", "switches"), [("0.30.0", "True", False), ("0.30.0", "False", True), ("0.14.1", "False", False)]
)
@pytest.mark.sweep
def test_a_version_that_cannot_switch_safely_keeps_the_versioned_name(
    engine, relay, old, new, version, cache, switches
):
    engine.load(old[0].path, "pirate")
    relay.edit = lambda route, text: text.replace("0.32.0", version).replace('caching="True', f'caching="{cache}')
    report = deploy(new[0].path, to=relay.url)
    assert (report.exit_code(), rules(report)) == ((0, [[]]) if switches else (3, [["unsafe-switch"]]))
    assert answers(engine, (new if switches else old)[1])
    assert answers(engine, new[1], report.adapters[0].server.versioned_name)


def test_replicas_that_show_in_the_flags_the_metrics_or_the_addresses(relay, old, monkeypatch):
    for flags in ("--data-parallel-size 2", "--api-server-count 2"):
        assert rules(deploy(old[0].path, to=relay.url, vllm_args=f"--enable-lora {flags}")) == [["several-replicas"]]
    relay.edit = lambda route, text: text + 'vllm:num_requests_running{engine="1"} 0.0\n' * (route == "/metrics")
    assert "2 data-parallel ranks" in deploy(old[0].path, to=relay.url).adapters[0].findings[0].message
    assert loads(relay) == []


def test_a_loaded_adapter_whose_folder_is_gone_stops_the_deployment(engine, old, new):
    engine.load(old[0].path, "rotated")
    shutil.rmtree(old[0].path)
    assert rules(deploy(new[0].path, to=engine.url)) == [["missing-folder"]]
    assert answers(engine, old[1], "rotated")


@pytest.mark.sweep
def test_a_deleted_copy_is_put_back_and_kept(engine, old, tmp_path):
    (row,) = deploy(old[0].path, to=engine.url).adapters
    shutil.rmtree(row.server.path)
    assert deploy(old[0].path, to=engine.url).verdict == verify(row.server.path).verdict == "servable"


def test_a_folder_that_was_saved_again_has_nothing_to_go_back_to(engine, relay, old, new):
    engine.load(old[0].path, "pirate")
    shutil.copytree(new[0].path, old[0].path, dirs_exist_ok=True)
    relay.alter = lambda route, body: body.get("model", "").startswith("pirate-") and (503, "busy")
    assert "It has changed" in command("deploy", old[0].path, "--to", relay.url)[1]
    report = deploy(old[0].path, to=engine.url)
    assert rules(report) == [["overwritten-folder"]]
    assert report.adapters[0].server.rollback is None


@pytest.mark.sweep
def test_going_back_gives_the_weights_that_were_live_although_their_folder_is_saved_again(engine, old, new):
    engine.load(old[0].path, "pirate")
    (row,) = deploy(new[0].path, to=engine.url).adapters
    shutil.copytree(new[0].path, old[0].path, dirs_exist_ok=True)
    assert command(*row.server.rollback[1:])[0] == 0
    assert answers(engine, old[1])


@pytest.mark.sweep
def test_no_command_goes_back_to_a_folder_that_was_saved_again_before(base, engine, old, new):
    engine.generate(engine.load(old[0].path, "pirate"))
    train_adapter(base, old[0].path, 24)
    report = deploy(new[0].path, to=engine.url)
    assert rules(report) == [["no-way-back"]]
    assert report.adapters[0].server.rollback is None


@pytest.mark.sweep
def test_a_name_that_ends_in_a_time_is_not_taken_for_a_version(engine, old, new, tmp_path):
    engine.load(old[0].copy(tmp_path / "pirate-202612280900").path, "pirate-202612280900")
    deploy(new[0].copy(tmp_path / "pirate-202612290900").path, to=engine.url)
    deploy(new[0].path, to=engine.url)
    assert engine.adapters().keys() >= {"pirate", "pirate-202612280900", "pirate-202612290900"}


def test_an_old_version_does_not_reuse_a_name_that_was_unloaded(engine, relay, old, new):
    engine.generate(engine.load(old[0].path, "unloaded"))
    engine.unload_all()
    relay.edit = lambda route, text: text.replace("0.32.0", "0.30.0")
    assert rules(deploy(new[0].path, to=relay.url, name="unloaded")) == [["unsafe-switch"]]


def mounted(relay, here, there):
    """The server seems to have the folder `here` at `there`, and no other."""

    def alter(route, body):
        if path := body.get("lora_path"):
            body["lora_path"] = path.replace(there, str(here), 1) if path.startswith(there) else f"/unseen{path}"

    relay.alter = alter
    relay.edit = lambda route, text: text.replace(f'"{here}', f'"{there}')


@pytest.mark.sweep
def test_a_server_that_has_mounted_the_run_somewhere_else(engine, relay, old, new, tmp_path):
    mounted(relay, tmp_path / "pirate", "/mnt/run")
    assert "--server-path" in deploy(new[0].path, to=relay.url).adapters[0].findings[0].remedy
    (first,) = deploy(new[0].path, to=relay.url, server_path="/mnt/run/checkpoint-12").adapters
    assert first.verdict == "servable"
    assert first.server.path == f"/mnt/run/_deployed/{first.server.versioned_name}"
    options = {"name": "pirate", "copy_to": tmp_path / "pirate/_deployed", "server_path": "/mnt/run/_deployed"}
    (second,) = deploy(old[0].path, to=relay.url, **options).adapters
    assert answers(engine, old[1])
    assert command(*second.server.rollback[1:])[0] == 0
    assert answers(engine, new[1]) is True


def test_a_folder_that_has_gone_is_noticed_through_a_mount(engine, relay, old, new, tmp_path):
    engine.load(gone := old[0].copy(tmp_path / "pirate/checkpoint-2").path)
    shutil.rmtree(gone)
    mounted(relay, tmp_path / "pirate", "/elsewhere/run")
    assert rules(deploy(tmp_path / "pirate", to=relay.url, server_path="/elsewhere/run")) == [["missing-folder"]]


@pytest.mark.sweep
def test_a_server_that_has_a_copy_of_its_own(engine, relay, old, new, tmp_path):
    mounted(relay, new[0].copy(tmp_path / "remote").path, "/models/pirate")
    assert rules(deploy(old[0].path, to=relay.url, server_path="/models/pirate")) == [["smoke-parity", "server-copy"]]
    assert rules(deploy(new[0].path, to=relay.url, server_path="/models/pirate")) == [["server-copy"]]
    assert answers(engine, new[1])
    assert not deploy(new[0].path, to=relay.url, server_path="/models/pirate").adapters[0].server.changed


def test_a_name_that_does_not_answer_with_the_new_adapter_is_switched_back(engine, relay, old, new):
    engine.load(old[0].path, "pirate")
    stale = engine.load(old[0].path)
    before = engine.state()
    relay.alter = lambda route, body: body.get("model") == "pirate" and body.update(model=stale)
    assert rules(deploy(new[0].path, to=relay.url)) == [["not-switched"]]
    assert engine.state() == before


@pytest.mark.sweep
def test_a_server_that_fails_halfway_is_named(engine, relay, old, new, monkeypatch):
    monkeypatch.setattr(switching, "UNSEEN_REQUEST_SECONDS", 0)
    engine.load(old[0].path, "pirate")

    def after_the_first_load_of_the_name(route, body):
        is_switching = any(earlier and earlier.get("lora_name") == "pirate" for _, earlier in relay.seen[:-1])
        return (route == "/metrics" or is_switching) and (503, "gone")

    relay.alter = after_the_first_load_of_the_name
    status, said = command("deploy", new[0].path, "--to", relay.url)
    assert status == 1
    assert "not-restored" in said
    assert "It has changed" in said
    relay.alter = lambda route, body: route == "/metrics" and (403, "hidden")
    assert rules(deploy(new[0].path, to=relay.url)) == [["earlier-requests"]]
    assert answers(engine, new[1])


@pytest.mark.sweep
@pytest.mark.parametrize("route", ["/v1/completions", "/v1/load_lora_adapter"])
def test_a_server_that_hangs_is_left_as_it_was(engine, relay, old, new, route):
    engine.load(old[0].path, "pirate")
    before = engine.adapters()
    done = threading.Event()
    relay.alter = lambda asked, body: asked == route and (done.wait(60), (503, "late"))[1]
    report = deploy(new[0].path, to=relay.url, timeout=5)
    done.set()
    assert report.verdict == "inconclusive"
    assert engine.adapters() == before
    assert answers(engine, old[1]) is True


def test_a_full_disk_leaves_no_part_of_a_copy(engine, new, tmp_path):
    with full_disk(), pytest.raises(UsageError, match="--copy-to"):
        deploy(new[0].path, to=engine.url)
    assert engine.adapters() == {}
    assert [*tmp_path.glob("_deployed/*")] == []


def test_one_dead_server_keeps_the_others_from_being_touched(relay, old):
    status, said = command(
        "deploy", old[0].path, "--to", relay.url, "--to", f"http://127.0.0.1:{free_port()}", "--json"
    )
    assert [row["findings"][0]["rule"] for row in json.loads(said)["adapters"]] == ["not-deployed", "server-failed"]
    assert status == 3
    assert loads(relay) == []


@pytest.mark.sweep
def test_a_stop_token_that_the_server_lacks_is_found_without_its_flags(engine, old):
    manifest = json.loads((path := old[0].path / "servable_manifest.json").read_text())
    for token, found in [("<pad>", ["smoke-other-stop"]), ("</s>", [])]:
        manifest["prompt"] |= {"flags": ["--generation-config"], "stop_token": token}
        path.write_text(json.dumps(manifest))
        assert [
            f.rule for f in deploy(old[0].path, to=engine.url).adapters[0].findings if f.severity == "error"
        ] == found


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"to": []}, "at least one"),
        ({"to": "localhost:8000"}, "http://"),
        ({"name": "a,b"}, "cannot be an adapter's name"),
        ({"name": "-x"}, "cannot be an adapter's name"),
        ({"server_path": "relative"}, "absolute"),
        ({"copy_to": "s3://bucket/x"}, "only from folders"),
        ({"copy_to": "/proc/nowhere"}, "could not be copied"),
        ({"timeout": 0}, "positive"),
    ],
)
def test_a_wrong_call(engine, old, arguments, words):
    with pytest.raises(UsageError, match=words):
        deploy(old[0].path, **{"to": engine.url} | arguments)
    assert engine.adapters() == {}
