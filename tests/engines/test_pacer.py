"""The pacer, against a clock and a server that are only numbers."""

from types import SimpleNamespace

import pytest

from servable_lora.engines import pacer
from servable_lora.engines.pacer import Load, Pacer
from servable_lora.smoke import server_session


@pytest.fixture
def server(monkeypatch):
    """It reads 1,000 tokens a second, after `wait` seconds for its place. `groups` has each one's start and work."""
    server = SimpleNamespace(now=0.0, wait=0.0, groups=[])

    def sleep(seconds):
        server.now += seconds

    def in_parallel(actions, threads, grace):
        answers = [action() for action in actions]
        work = sum(tokens + 16 for tokens in answers) / 1000
        server.groups.append((server.now, work))
        server.now += server.wait + work
        return answers

    monkeypatch.setattr(pacer, "time", SimpleNamespace(monotonic=lambda: server.now, sleep=sleep))
    monkeypatch.setattr(pacer, "in_parallel", in_parallel)
    return server


def probe(paced):
    lengths = range(1, 128)
    assert paced.send_all([lambda length=length: length for length in lengths]) == list(lengths)


def work(server):
    return sum(seconds for _, seconds in server.groups)


def test_an_idle_server_gets_no_rest(server):
    paced = Pacer(lambda: Load(0, 1000 + paced.sent))
    probe(paced)
    assert server.now == pytest.approx(work(server))


def test_other_clients_keep_two_thirds_of_the_time(server):
    probe(Pacer(lambda: Load(1, 0)))
    assert work(server) / server.now == pytest.approx(1 / 3, abs=0.03)


def test_where_each_group_waits_for_another_request_there_are_few_groups_and_short_rests(server):
    server.wait = 4
    probe(Pacer(lambda: Load(1, 0)))
    assert len(server.groups) == 16
    assert server.now < work(server) + 16 * (server.wait + 4)


def test_a_client_that_is_never_seen_at_work_shows_in_the_count(server):
    paced = Pacer(lambda: Load(0, paced.sent + int(server.now)))
    probe(paced)
    assert paced.is_busy


@pytest.mark.parametrize(("timeout", "is_enough"), [(15, True), (5, False)])
def test_time_that_is_left_to_other_clients_does_not_count_up_to_a_limit(server, monkeypatch, timeout, is_enough):
    monkeypatch.setattr(server_session, "time", pacer.time)
    clock = server_session.Clock(timeout)
    clock.begin_step()
    paced = Pacer(lambda: Load(1, 0))
    paced.on_yield = clock.extend_step
    probe(paced)
    assert server.now > 20
    assert clock.has_run_out != is_enough
