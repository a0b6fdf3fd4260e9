"""`serve --for-deploy`, `status`, `rollback` and the pace of the checks, on both real engines."""

import datetime
import json
import shlex
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from servable_lora import audit, deploy, rollback, status
from servable_lora.cli import app, terminal
from servable_lora.engines import pacer
from tests.support import servers, sglang, vllm
from tests.support.adapters import train_adapter
from tests.support.reports import rules

pytestmark = pytest.mark.slow

COMPUTING = ("/v1/completions", "/v1/chat/completions", "/generate")


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    """Three runs of one step, each with its model."""
    folder = tmp_path_factory.mktemp("runs")
    return [train_adapter(base, folder / f"run-{number}", 6 + 4 * number) for number in range(3)]


def serve_line(adapter, *options):
    result = CliRunner().invoke(app, ["serve", f"pirate={adapter.path}", "--for-deploy", "--print", *options])
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def on_sglang(runs, sglang_servers):
    """It was started by the printed command."""
    line = serve_line(runs[0][0], "--sglang", sglang.VERSION)
    words = shlex.split(line.replace("${SGLANG_ADMIN_API_KEY:?}", sglang.ADMIN_KEY))
    with sglang_servers(words) as running:
        yield running


@pytest.fixture(params=["vllm", "sglang"])
def server(request, runs, monkeypatch):
    """It serves the first run as `pirate`, from the copy that `serve --for-deploy` has made."""
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", sglang.ADMIN_KEY)
    if request.param == "vllm":
        running = request.getfixturevalue("empty_engine")
        running.generated = vllm.generated
    else:
        running = request.getfixturevalue("on_sglang")
        running.generated = sglang.generated
        running.unload_all()
    running.load(shlex.split(serve_line(runs[0][0]))[-1].partition("=")[2], "pirate")
    return running


def serves(server, run):
    return vllm.is_close(server.generate("pirate")[0], server.generated(run[1]))


def pirate(url):
    return next(served for served in status(url).adapters if served.name.endswith("pirate"))


def computed(relay):
    return [body for route, body in relay.seen if route in COMPUTING]


def test_status_follows_deployments_and_each_rollback_goes_one_back(server, runs):
    first = pirate(server.url)
    assert first.run == str(runs[0][0].path)
    assert first.since is None

    started = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
    hashes = [first.hash]
    for adapter, _ in runs[1:]:
        hashes.append(deploy(adapter.path, to=server.url, name="pirate").adapters[0].server.hash)
    with servers.relaying(server) as relay:
        last = pirate(relay.url)
    assert computed(relay) == []
    assert len(set(hashes)) == 3
    assert last.hash == hashes[2]
    assert last.previous_hash == hashes[1]
    assert last.run == str(runs[2][0].path)
    assert last.step == 1
    assert last.since >= started
    assert f"{hashes[2]}     1" in CliRunner().invoke(app, ["status", server.url]).stdout

    with servers.relaying(server) as relay:
        (row,) = rollback("pirate", to=relay.url).adapters
    assert row.verdict == "servable"
    assert row.evidence == "parity"
    assert serves(server, runs[1])
    first_load = next(
        number for number, (_, body) in enumerate(relay.seen) if "lora_name" in body and body.get("lora_path")
    )
    assert not any(route in COMPUTING for route, _ in relay.seen[:first_load])
    assert pirate(server.url).run == str(runs[1][0].path)

    assert CliRunner().invoke(app, ["rollback", "pirate", "--to", server.url]).exit_code == 0
    assert serves(server, runs[0])
    assert rules(rollback("pirate", to=server.url)) == [["nothing-to-go-back-to"]]
    assert serves(server, runs[0])


def test_a_server_does_not_go_back_to_what_only_another_one_had(empty_engine, runs):
    for adapter, _ in runs[1:]:
        deploy(adapter.path, to=empty_engine.url, name="pirate")
    empty_engine.unload_all()
    empty_engine.load(shlex.split(serve_line(runs[2][0]))[-1].partition("=")[2], "pirate")
    assert rules(rollback("pirate", to=empty_engine.url)) == [["nothing-to-go-back-to"]]


@pytest.mark.sweep
def test_two_servers_that_were_deployed_to_apart(empty_engine, base, runs, tmp_path):
    with vllm.engine(["vllm", "serve", str(base), "--enable-lora"], tmp_path) as second:
        both = [empty_engine.url, second.url]
        deploy(runs[0][0].path, to=empty_engine.url, name="pirate")
        deploy(runs[1][0].path, to=both, name="pirate")
        assert rules(rollback("pirate", to=second.url)) == [["nothing-to-go-back-to"]]

        for url in both:
            deploy(runs[2][0].path, to=url, name="pirate")
        deploy(runs[0][0].path, to=both, name="pirate")
        for run in (runs[2], runs[1]):
            assert rollback("pirate", to=both).verdict == "servable"
            for each in (empty_engine, second):
                assert vllm.is_close(each.generate("pirate")[0], vllm.generated(run[1]))


@pytest.mark.sweep
def test_a_rollback_stays_although_the_test_after_it_fails(server, runs):
    deploy(runs[1][0].path, to=server.url, name="pirate")
    with servers.relaying(server) as relay:
        relay.alter = lambda route, body: len(computed(relay)) > 1 and route in COMPUTING and (503, "busy")
        result = CliRunner().invoke(app, ["rollback", "pirate", "--to", relay.url])
    assert result.exit_code == 3
    assert "is the earlier adapter again" in result.stdout
    assert serves(server, runs[0])


@pytest.mark.sweep
def test_an_audit_tells_two_versions_of_one_step_apart(server, runs):
    server.load(runs[1][0].path, "other")
    hashes = [row.server.hash for row in audit(server.url).adapters]
    assert len(set(hashes)) == 2
    assert all(each in CliRunner().invoke(app, ["audit", server.url]).stdout for each in hashes)


def test_a_server_that_lets_us_load_nothing_is_asked_to_compute_nothing(server, runs):
    with servers.relaying(server) as relay:
        refusal = (403, "Forbidden") if isinstance(server, sglang.Engine) else (404, "Not Found")
        relay.alter = lambda route, body: "lora_adapter" in route and refusal
        report = deploy(runs[1][0].path, to=relay.url, name="pirate")
    assert rules(report) == [["server-failed"]]
    assert computed(relay) == []


def test_required_evidence_keeps_the_name_from_being_switched(server, runs, tmp_path):
    bare = runs[1][0].copy(tmp_path / "bare")
    (bare.path / "servable_manifest.json").unlink()
    assert rules(deploy(bare.path, to=server.url, name="pirate", require="file-hashes")) == [["missing-evidence"]]
    assert serves(server, runs[0])


@pytest.mark.sweep
def test_under_traffic_the_checks_are_spaced_out_and_shown_in_a_log(server, runs, monkeypatch):
    monkeypatch.setattr(terminal, "STEP_SECONDS", 0.1)
    monkeypatch.setattr(pacer, "_LOOK_SECONDS", 0)  # the tiny model's test may end before the second look
    with servers.traffic(server, ("pirate", 4)):
        result = CliRunner().invoke(app, ["deploy", f"pirate={runs[1][0].path}", "--to", server.url, "--json"])
    assert json.loads(result.stdout)["verdict"] == "servable"
    assert "spaced out for its other clients" in result.stderr
    assert serves(server, runs[1])


def test_a_deployment_that_has_switched_exits_0_although_nothing_can_be_written(empty_engine, runs):
    command = [sys.executable, "-m", "servable_lora", "deploy", f"pirate={runs[0][0].path}", "--to", empty_engine.url]
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert subprocess.run(command, stdout=full, stderr=full).returncode == 0
    assert "pirate" in empty_engine.adapters()


@pytest.mark.sweep
@pytest.mark.parametrize("fault", ["cut off", "huge"])
def test_metrics_that_cannot_be_read_stop_nothing(empty_engine, runs, fault):
    def answer(handler, done):
        if handler.path != "/metrics":
            return servers.pass_on(handler, empty_engine)
        handler.send_response(200)
        handler.send_header("Content-Length", str(20 << 20))
        handler.end_headers()
        return handler.wfile.write(b"#" * (20 << 20 if fault == "huge" else 100))

    with servers.serving(answer) as url:
        assert deploy(runs[0][0].path, to=url, name="pirate").verdict == "servable"
        if fault == "huge":
            assert audit(url).verdict == "servable"


@pytest.mark.sweep
def test_a_rollback_through_a_mount_after_the_runs_are_gone(empty_engine, relay, runs, tmp_path):
    relay.alter = lambda route, body: body.update(
        json.loads(json.dumps(body).replace("/mnt/copies", f"{tmp_path}/copies"))
    )
    relay.edit = lambda route, text: text.replace(f"{tmp_path}/copies", "/mnt/copies")
    mount = {"copy_to": tmp_path / "copies", "server_path": "/mnt/copies"}
    for adapter, _ in runs[:2]:
        deploy(adapter.copy(tmp_path / "run").path, to=relay.url, name="pirate", **mount)
        shutil.rmtree(tmp_path / "run")

    assert pirate(relay.url).run is None
    assert status(relay.url, adapters=tmp_path / "copies").adapters[0].run == str(tmp_path / "run")
    assert rules(rollback("pirate", to=relay.url)) == [["nothing-to-go-back-to"]]
    assert rollback("pirate", to=relay.url, **mount).verdict == "servable"
    assert vllm.is_close(empty_engine.generate("pirate")[0], vllm.generated(runs[0][1]))
