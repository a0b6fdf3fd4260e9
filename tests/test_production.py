"""Two real servers. The second has three adapters in a batch, ranks of up to 8, and the resolver on a bucket."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import urllib.error
from pathlib import Path

import pytest

from servable_lora import ServableLoRA, audit, deploy
from tests.support import fuzzing, s3, servers, tiny, vllm
from tests.support.adapters import train_adapter
from tests.support.reports import rules

pytestmark = pytest.mark.slow

WEIGHTS = "adapter_model.safetensors"
EACH_LOAD = range(1, 7)  # on each server: the versioned name, and the two of a switch
EACH_FIRST_LOAD = range(1, 9)  # and a copy of the adapter from before, as the way back


@pytest.fixture(scope="module")
def running(base, storage, tmp_path_factory):
    flags = ["--enable-lora", "--max-loras", "3", "--max-lora-rank", "8", "--enable-prompt-tokens-details"]
    folder = tmp_path_factory.mktemp("second")
    variables = {"SERVABLE_LORA_ADAPTERS": f"s3://{s3.BUCKET}/served", "SERVABLE_LORA_CACHE": str(folder / "cache")}
    with vllm.engine(["vllm", "serve", str(base), *flags], folder, **variables, **storage.variables) as engine:
        engine.log = folder / "vllm.log"
        yield engine


@pytest.fixture
def second(running):
    running.unload_all()
    return running


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """Adapters, each with its model."""
    return [train_adapter(base, tmp_path_factory.mktemp("run") / "pirate", 6 + 3 * n) for n in range(11)]


@pytest.fixture
def both(empty_engine, second, trained):
    """They serve an adapter as `pirate`, and another beside it."""
    engines = [empty_engine, second]
    for each in engines:
        each.load(trained[0][0].path, "pirate")
        each.load(trained[5][0].path, "other")
    return engines


@pytest.mark.sweep
def test_deployments_under_traffic_lose_no_request_and_leave_nothing_stale(base, second, trained, tmp_path):
    times = 10
    deploy(trained[0][0].path, to=second.url, copy_to=tmp_path)
    wanted = [vllm.generated(model) for _, model in trained]
    second.generate("pirate")
    with servers.traffic(second, ("pirate", 4), ("pirate", 30), (str(base), 4)) as answers:
        for number in range(1, times + 1):
            values, cached = second.generate("pirate")
            assert vllm.is_close(values, wanted[number - 1]) is True
            assert cached == 128
            assert not vllm.is_close(wanted[number], wanted[number - 1])
            steps = []
            report = deploy(trained[number][0].path, to=second.url, copy_to=tmp_path, on_step=steps.append)
            assert any("spaced out" in step for step in steps)
            assert report.verdict == "servable"
            assert report.adapters[0].evidence == "parity"
            assert rules(report) == [[]]
            for _ in range(2):
                values, cached = second.generate("pirate")
                assert vllm.is_close(values, wanted[number])
            assert cached == 128
        report = audit(second.url)
        assert {(row.verdict, row.evidence) for row in report.adapters} == {("servable", "parity")}
    assert min(map(len, answers.values())) >= times
    # Not while adapters run: with or without a deployment, this CPU build gives their LoRA to the base model too.
    assert vllm.is_close(second.generate(str(base), cache_salt="new")[0], vllm.generated(tiny.load(base)))
    assert len(second.adapters()) == 3  # the name, its versioned name, and the one before
    print(f"{times} deployments, during {sum(map(len, answers.values()))} requests.")


@pytest.mark.sweep
def test_a_switch_that_is_undone_under_traffic_leaves_no_new_weights_in_the_cache(both, trained, tmp_path):
    first, second = both
    with servers.relaying(first) as relay, servers.traffic(second, ("pirate", 100), ("other", 4)) as answers:
        relay.alter = lambda route, body: body.get("load_inplace") and (500, "no room")
        report = deploy(trained[3][0].path, to=[second.url, relay.url], copy_to=tmp_path)
    assert report.verdict == "inconclusive"
    assert rules(report) == [["not-deployed"], ["server-failed"]]
    assert all(vllm.is_close(each, vllm.generated(trained[5][1])) for each in answers["other", 4])
    assert vllm.is_close(second.generate("pirate", 100)[0], vllm.generated(trained[0][1], 100))
    assert second.adapters()["pirate"] == first.adapters()["pirate"] + "/./."


def test_a_wrong_adapter_changes_neither_server(both, trained, tmp_path):
    """Its files agree with its manifest, but not with the model that was trained."""
    wrong = trained[1][0].copy(tmp_path / "wrong/pirate")
    manifest, other = (
        json.loads((each.path / "servable_manifest.json").read_text()) for each in (wrong, trained[9][0])
    )
    (wrong.path / "servable_manifest.json").write_text(json.dumps(manifest | {"probe": other["probe"]}))
    before = [each.state() for each in both]
    report = deploy(wrong.path, to=[each.url for each in both])
    assert report.exit_code() == 1
    assert rules(report) == [["smoke-parity"]] * 2
    assert [each.state() for each in both] == before


@pytest.mark.sweep
def test_a_refusal_by_the_second_server_changes_neither(base, both, tmp_path):
    wide, _ = train_adapter(base, tmp_path / "wide/pirate", r=16)
    before = [each.state() for each in both]
    report = deploy(wide.path, to=[each.url for each in both])
    assert report.exit_code() == 1
    assert rules(report) == [["not-deployed"], ["smoke-rejected"]]
    assert "--max-lora-rank" in report.adapters[1].findings[0].remedy
    assert [each.state() for each in both] == before


class Interrupted:
    """The real command, which gets a signal while the nth request that `counts` is on its way."""

    def __init__(self, stack, engines, adapter, copies):
        self.relays = [stack.enter_context(servers.relaying(each)) for each in engines]
        self.command = [sys.executable, "-m", "servable_lora", "deploy", adapter.path, "--copy-to", copies]
        self.command += [f"--to={relay.url}" for relay in self.relays]

    def run(self, number=0, sign=None, counts=None):
        seen = []

        def alter(route, body):
            is_counted = counts(route) if counts else "lora_path" in body
            if is_counted and (seen.append(route) or len(seen) == number):
                process.send_signal(sign)

        for relay in self.relays:
            relay.alter = alter
            relay.seen[:] = []
        process = subprocess.Popen(self.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.said = process.communicate(timeout=120)[0]
        return process.returncode


@pytest.mark.sweep
@pytest.mark.parametrize("numbers", [[8], EACH_FIRST_LOAD])
def test_an_interrupt_at_a_load_changes_neither_server(both, trained, tmp_path, numbers):
    before = [each.state() for each in both]
    with contextlib.ExitStack() as stack:
        command = Interrupted(stack, both, trained[1][0], tmp_path)
        for number in numbers:
            sign = [signal.SIGHUP, signal.SIGTERM, signal.SIGINT][number % 3]
            assert command.run(number, sign) == 128 + sign, command.said
            assert "is undone" in command.said, command.said
            assert [each.state() for each in both] == before, number


@pytest.mark.sweep
def test_an_interrupt_at_any_request_changes_neither_server(both, trained, tmp_path):
    def answers():
        return [{name: answer.values for name, answer in each.state().items()} for each in both]

    def is_step(route):
        """A probe is hundreds of requests in a row, so only some of those count."""
        return route != "/v1/completions" or sum(path == route for r in command.relays for path, _ in r.seen) % 50 == 1

    before = answers()
    number = 0
    with contextlib.ExitStack() as stack:
        command = Interrupted(stack, both, trained[1][0], tmp_path)
        while status := command.run(number := number + 1, signal.SIGINT, is_step):
            assert status == 130, command.said
            for now, then in zip(answers(), before, strict=True):
                assert now.keys() == then.keys(), number
                assert all(vllm.is_close(now[name], then[name]) for name in now), number
    assert number > 50
    print(f"Interrupted at each of {number - 1} requests.")


@pytest.mark.sweep
@pytest.mark.parametrize("numbers", [EACH_LOAD[:-1]])
def test_after_a_kill_at_a_load_the_same_command_finishes_the_job(both, trained, tmp_path, numbers):
    for number in numbers:
        (adapter, model) = trained[number]
        previous = both[0].adapters()["pirate"].partition(".")[0]
        with contextlib.ExitStack() as stack:
            command = Interrupted(stack, both, adapter, tmp_path)
            assert command.run(number, signal.SIGKILL) == -signal.SIGKILL
            assert command.run() == 0, command.said
        way_back = re.search(r"deploy pirate=(\S+)", command.said)[1]
        assert Path(way_back, WEIGHTS).read_bytes() == Path(previous, WEIGHTS).read_bytes()
        for engine in both:
            assert vllm.is_close(engine.generate("pirate")[0], vllm.generated(model))
            assert not engine.adapters()["pirate"].endswith(".")


@pytest.mark.sweep
def test_after_a_kill_at_the_last_load_the_same_command_finds_the_job_done(both, trained, tmp_path):
    adapter, model = trained[1]
    with contextlib.ExitStack() as stack:
        command = Interrupted(stack, both, adapter, tmp_path)
        assert command.run(EACH_FIRST_LOAD[-1], signal.SIGKILL) == -signal.SIGKILL
        assert command.run() == 0, command.said
    assert "was already this adapter" in command.said
    for engine in both:
        assert vllm.is_close(engine.generate("pirate")[0], vllm.generated(model))


def test_a_load_balancer_is_noticed_and_nothing_stays_behind_it(both, trained, tmp_path):
    before = [each.state() for each in both]
    with servers.relaying(*both) as balancer:
        report = deploy(trained[1][0].path, to=balancer.url, copy_to=tmp_path)
    assert report.exit_code() == 3
    assert rules(report) == [["several-replicas"]]
    assert [each.state() for each in both] == before


def test_the_resolver_serves_a_run_s_export_from_a_bucket_and_refuses_a_broken_one(
    base, second, storage, bucket, tmp_path
):
    served = f"s3://{s3.BUCKET}/served"
    adapter, model = train_adapter(base, tmp_path / "run", callback=ServableLoRA(export_dir=f"{served}/pirate"))
    assert max(second.error(name, tiny.log_probabilities(model)) for name in ("pirate", "pirate/step-1")) < 1e-3
    assert [(row.verdict, row.evidence) for row in audit(second.url).adapters] == [("servable", "parity")] * 2

    (adapter.path / "servable_manifest.json").unlink()
    storage.put_folder(adapter.rename(".layers.", "._orig_mod.layers.").path, f"{served}/broken")
    storage.put_folder(train_adapter(base, tmp_path / "wide", r=16)[0].path, f"{served}/wide")
    for name in ("broken", "wide", "absent", "../served/pirate", "pirate/../wide", "\x1b[2J"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            second.generate(name)
    log = second.log.read_text()
    assert "refuses broken: unmatched-module" in log
    assert "refuses wide: missing-flag" in log
    assert list(second.adapters()) == ["pirate", "pirate/step-1"]


@pytest.mark.sweep
def test_a_server_in_bfloat16_with_the_resolver_on_a_folder(base, trained, tmp_path):
    (weak, _) = train_adapter(base, tmp_path / "weak", 0.2)
    (strong, model) = trained[10]
    strong.copy(tmp_path / "served/strong")
    variables = {"SERVABLE_LORA_ADAPTERS": str(tmp_path / "served"), "SERVABLE_LORA_CACHE": str(tmp_path / "cache")}
    command = ["vllm", "serve", str(base), "--enable-lora", "--dtype", "bfloat16"]
    with vllm.engine(command, tmp_path, **variables) as engine:
        assert engine.error("strong", tiny.log_probabilities(model)) < 0.05
        (row,) = deploy(weak.path, to=engine.url, name="strong").adapters
        assert row.verdict == "servable"
        assert row.evidence == "parity"
        assert row.smoke.parity.gain > 10
        assert engine.error("strong", tiny.log_probabilities(model)) > 0.9
        assert [row.verdict for row in audit(engine.url).adapters] == ["servable"] * 2
        assert deploy(strong.path, to=engine.url, name="strong").verdict == "servable"
        assert engine.error("strong", tiny.log_probabilities(model)) < 0.05


@pytest.mark.sweep
def test_damaged_replies_give_a_verdict(empty_engine, trained, tmp_path):
    fuzzing.assert_damaged_replies_give_a_verdict(empty_engine, [each for each, _ in trained], tmp_path)
