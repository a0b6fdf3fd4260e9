"""What `test_production.py` shows for vLLM, and the smoke tests, on real SGLang servers."""

import contextlib
import json
import re
import shlex
import signal
import subprocess
import sys
import urllib.error

import pytest
import torch
from click.testing import CliRunner

from servable_lora import ServableLoRA, Smoke, audit, deploy, verify
from servable_lora.cli import app
from servable_lora.engines.diagnosis import diagnose
from servable_lora.engines.sglang.known_errors import KNOWN_ERRORS
from tests.support import fuzzing, saved, servers, sglang, systems, tiny, vllm
from tests.support.adapters import Q_B, save_adapter, train_adapter
from tests.support.reports import rules

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def admin_key(monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", sglang.ADMIN_KEY)


@pytest.fixture(scope="module")
def running(base, sglang_servers):
    with sglang_servers(sglang.command(base)) as engine:
        yield engine


@pytest.fixture
def server(running):
    running.unload_all()
    return running


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    return [train_adapter(base, tmp_path_factory.mktemp("run") / "pirate", 6 + 3 * n) for n in range(11)]


@pytest.fixture(scope="module")
def narrow(base, sglang_servers):
    with sglang_servers(sglang.command(base, *sglang.FOR_ANY_ADAPTER, "--max-lora-rank", "8")) as engine:
        yield engine


@pytest.fixture
def both(server, narrow, trained):
    narrow.unload_all()
    for each in (server, narrow):
        each.load(trained[0][0].path, "pirate")
        each.load(trained[5][0].path, "other")
    return [server, narrow]


@pytest.mark.parametrize("times", [1, pytest.param(10, marks=pytest.mark.sweep)])
def test_deployments_under_traffic_lose_no_request_and_leave_nothing_stale(base, server, trained, tmp_path, times):
    deploy(trained[0][0].path, to=server.url, copy_to=tmp_path)
    wanted = [sglang.generated(model) for _, model in trained[: times + 1]]
    with servers.traffic(server, ("pirate", 4), ("pirate", 30), (None, 4)) as answers:
        for number in range(1, times + 1):
            assert not vllm.is_close(wanted[number], wanted[number - 1])
            steps = []
            report = deploy(trained[number][0].path, to=server.url, copy_to=tmp_path, on_step=steps.append)
            assert any("spaced out" in step for step in steps)
            assert report.verdict == "servable"
            assert report.adapters[0].evidence == "parity"
            assert rules(report) == [[]]
            for _ in range(2):
                values, cached = server.generate("pirate")
                assert vllm.is_close(values, wanted[number])
            assert cached >= 128
        assert {(row.verdict, row.evidence) for row in audit(server.url).adapters} == {("servable", "parity")}
    assert min(map(len, answers.values())) >= times
    assert all(any(vllm.is_close(got[:4], each) for each in wanted) for got in answers["pirate", 30])
    assert all(vllm.is_close(got, sglang.generated(tiny.load(base))) for got in answers[None, 4])
    print(f"{times} deployments, during {sum(map(len, answers.values()))} requests.")


def test_an_adapter_that_would_end_the_server_is_never_sent_to_it(server, adapter):
    adapter.put({Q_B: torch.ones(adapter.tensors[Q_B].shape[0] + 1, adapter.config["r"])})
    for report in (verify(adapter.path, smoke=server.url), deploy(adapter.path, to=server.url)):
        assert [(row.engine, row.verdict) for row in report.adapters] == [("sglang", "unservable")]
    assert str(adapter.path) not in server.log.read_text()


@pytest.mark.sweep
@pytest.mark.parametrize(("change", "found"), [(0, []), (1, ["changed-embedding"])])
def test_a_whole_embedding_is_compared_with_the_base_model_s(base, server, trained, tmp_path, change, found):
    adapter = trained[0][0].copy(tmp_path / "pirate")
    (adapter.path / "servable_manifest.json").unlink()
    embedding = tiny.load(base).get_input_embeddings().weight.detach()
    adapter.put({"base_model.model.model.embed_tokens.weight": embedding + change})
    assert rules(deploy(adapter.path, to=server.url, copy_to=tmp_path / "copies")) == [found]


def test_a_smoke_test_leaves_nothing_loaded_and_an_audit_finds_what_is_wrong(base, server, trained, tmp_path):
    (row,) = verify(trained[0][0].path, smoke=server.url).adapters
    assert row.engine == "sglang"
    assert row.verdict == "servable"
    assert row.evidence == "parity"
    assert row.smoke.same_prompts is True
    assert server.adapters() == {}
    server.load(trained[0][0].path, "sound")
    server.load(save_adapter(base, tmp_path / "scaled", use_rslora=True).path, "scaled")
    rows = audit(server.url).adapters
    assert [row.verdict for row in rows] == ["servable", "unservable"], rows


def test_without_the_admin_key_nothing_is_known_or_changed(server, trained, monkeypatch):
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY")
    report = deploy(trained[0][0].path, to=server.url)
    assert report.verdict == "inconclusive"
    assert server.adapters() == {}
    assert report.adapters[0].server.changed is False
    assert "SGLANG_ADMIN_API_KEY" in json.dumps(report.to_dict())


@pytest.mark.sweep
def test_a_server_without_lora_is_left_as_it_was(base, sglang_servers, trained):
    with sglang_servers(sglang.command(base, "--max-running-requests", "4")) as plain:
        (row,) = deploy(trained[0][0].path, to=plain.url).adapters
        assert row.verdict == "unservable"
        assert row.server.changed is False
        assert plain.is_healthy() is True
    assert "--enable-lora" in row.findings[0].message + row.findings[0].remedy


def test_the_repair_that_deploy_prints_can_be_deployed(base, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scaled, _ = train_adapter(base, tmp_path / "pirate", use_rslora=True, target_modules=".*q_proj")
    repair = deploy(scaled.path, to=server.url).adapters[0].findings[0].fix
    assert CliRunner().invoke(app, repair[1:]).exit_code == 0
    (row,) = deploy(repair[-1], to=server.url).adapters
    assert row.verdict == "servable"
    assert row.evidence == "parity"


@pytest.mark.sweep
def test_a_wrong_adapter_changes_neither_server(both, trained, tmp_path):
    wrong = trained[1][0].copy(tmp_path / "wrong/pirate")
    manifest = saved.manifest(wrong.path) | {"probe": saved.manifest(trained[9][0].path)["probe"]}
    (wrong.path / "servable_manifest.json").write_text(json.dumps(manifest))
    before = [each.state() for each in both]
    report = deploy(wrong.path, to=[each.url for each in both])
    assert report.exit_code() == 1
    assert rules(report) == [["smoke-parity"]] * 2
    assert "--smoke loader" not in report.adapters[0].findings[0].remedy  # which only vLLM has
    assert [each.state() for each in both] == before


@pytest.mark.sweep
def test_a_refusal_by_the_second_server_changes_neither(base, both, tmp_path):
    wide, _ = train_adapter(base, tmp_path / "wide/pirate", r=16)
    before = [each.state() for each in both]
    report = deploy(wide.path, to=[each.url for each in both])
    assert report.exit_code() == 1
    assert rules(report) == [["not-deployed"], ["missing-flag"]]
    assert [each.state() for each in both] == before


@pytest.mark.sweep
def test_a_switch_that_is_undone_under_traffic_leaves_no_new_weights_in_the_cache(both, trained, tmp_path):
    first, second = both
    with servers.relaying(first) as relay, servers.traffic(second, ("pirate", 30), ("other", 4)) as answers:
        relay.alter = lambda route, body: body.get("lora_name") == "pirate" and (503, "busy")
        report = deploy(trained[3][0].path, to=[second.url, relay.url], copy_to=tmp_path)
    assert report.verdict == "inconclusive"
    assert all(vllm.is_close(each, sglang.generated(trained[5][1])) for each in answers["other", 4])
    for each in both:
        assert vllm.is_close(each.generate("pirate", 30)[0], sglang.generated(trained[0][1], 30))
        assert sorted(each.adapters()) == ["other", "pirate"]


@pytest.mark.sweep
@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_changes_neither_server_and_after_a_kill_the_command_finishes(both, trained, tmp_path, sign):
    def run(adapter, number=0):
        seen = []

        def alter(route, body):
            if (route == "/unload_lora_adapter" or "lora_path" in body) and route != "/generate":
                step = (route, body["lora_name"])  # a switch sends the same load several times
                if step not in seen and (seen.append(step) or len(seen) == number):
                    process.send_signal(sign)

        for relay in relays:
            relay.alter = alter
        command = [sys.executable, "-m", "servable_lora", "deploy", adapter.path, "--copy-to", tmp_path]
        process = subprocess.Popen([*command, *(f"--to={relay.url}" for relay in relays)])
        return process.wait(120)

    with contextlib.ExitStack() as stack:
        relays = [stack.enter_context(servers.relaying(each)) for each in both]
        for number, (adapter, model) in enumerate(trained[1:4], 1):
            before = [each.state() for each in both]
            if sign == signal.SIGINT:
                assert run(adapter, number) == 130
                assert [each.state() for each in both] == before, number
            else:
                assert run(adapter, number) == -sign
                assert run(adapter) == 0
                assert all(vllm.is_close(each.generate("pirate")[0], sglang.generated(model)) for each in both)


@pytest.mark.sweep
def test_a_load_balancer_is_noticed_and_nothing_stays_behind_it(both, trained, tmp_path):
    before = [each.state() for each in both]
    with servers.relaying(*both) as balancer:
        report = deploy(trained[1][0].path, to=balancer.url, copy_to=tmp_path)
    assert report.exit_code() == 3
    assert rules(report) == [["several-replicas"]]
    assert [each.state() for each in both] == before


@pytest.mark.sweep
def test_one_deployment_to_both_engines(server, empty_engine, trained, tmp_path):
    for adapter, model in trained[:2]:
        report = deploy(adapter.path, to=[empty_engine.url, server.url], copy_to=tmp_path)
        assert [(row.engine, row.evidence) for row in report.adapters] == [("vllm", "parity"), ("sglang", "parity")]
        assert vllm.is_close(server.generate("pirate")[0], sglang.generated(model))
        assert vllm.is_close(empty_engine.generate("pirate")[0], vllm.generated(model))


def test_the_printed_command_and_request_reach_the_adapter(trained, sglang_servers):
    (adapter, model), (other, _) = trained[3:5]
    words = ["serve", "--print", "--sglang", sglang.VERSION, str(adapter.path), f"b={other.path}"]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    request = json.loads(shlex.split(result.stderr[result.stderr.index("curl") :].replace("\\\n", ""))[-1])
    with sglang_servers(shlex.split(result.stdout)) as engine:

        def likeliest(name):
            body = {"model": name, "prompt": vllm.LONG_PROMPT, "max_tokens": 1, "logprobs": 1, "temperature": 0}
            return torch.tensor(engine.request("/v1/completions", **body)["choices"][0]["logprobs"]["token_logprobs"])

        assert vllm.is_close(likeliest(request["model"]), sglang.generated(model, 1))
        assert vllm.is_close(likeliest("pirate"), engine.generate(None, 1)[0])


@pytest.mark.sweep
def test_the_callback_starts_a_server_of_its_own(base, tmp_path):
    python = sglang.python_for_a_cpu(tmp_path)
    callback = ServableLoRA(sglang=sglang.VERSION, smoke=Smoke("engine", sglang_python=python))
    adapter, _ = train_adapter(base, tmp_path / "run", callback=callback, use_rslora=True)
    row = verify(adapter.path).adapters[0]
    assert row.engine == "sglang", row
    assert row.verdict == "servable", row
    assert row.evidence == "parity", row
    assert systems.processes_with(f"STARTED_BY={tmp_path}") == []


@pytest.mark.sweep
def test_explain_names_what_a_real_server_says(base, server, sound_adapter, tmp_path):
    def damaged(name):
        return sound_adapter.copy(tmp_path / name)

    def causes(text):
        return [found.name for found in diagnose(KNOWN_ERRORS, text.encode()).causes]

    rejected = {
        "target-pattern": damaged("pattern").configure(target_modules=".*_proj"),
        "missing-projection": save_adapter(base, tmp_path / "q", target_modules=["q_proj"]),
        "rank-pattern": save_adapter(base, tmp_path / "ranks", rank_pattern={"q_proj": 3}),
        "dora": save_adapter(base, tmp_path / "dora", use_dora=True),
        "memory-pool": save_adapter(base, tmp_path / "wide", r=32),
    }
    for name, adapter in rejected.items():
        with pytest.raises(urllib.error.HTTPError) as refusal:
            server.load(adapter.path)
        assert causes(text := refusal.value.read().decode()) == [f"sglang-{name}"], text
    emptied = damaged("flat").put(dict.fromkeys(sound_adapter.tensors, torch.empty(0)))
    ending = {"buffer-shape": damaged("rank").configure(r=3), "flat-tensor": emptied}
    for name, adapter in ending.items():
        server.start()
        assert server.outcome(adapter.path) == "crashes"
        assert causes(server.last_words) == [f"sglang-{name}"], server.last_words[-3000:]


@pytest.mark.sweep
def test_damaged_replies_give_a_verdict(server, trained, tmp_path):
    def keep(route, reply):
        is_read = re.compile("version|model_path|.*lora.*|dtype|dp_size|tokenizer_.*|json_model_.*").fullmatch
        return {key: value for key, value in reply.items() if is_read(key)} if route == "/server_info" else reply

    fuzzing.assert_damaged_replies_give_a_verdict(server, [each for each, _ in trained], tmp_path, keep)
