"""Two deployments of one name at the same time, on a real engine. The second runs between two requests of the first.

On one machine they share a lock. A relay gives the second another URL, which stands for another machine.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from servable_lora import deploy
from servable_lora.engines.vllm.client import VllmClient
from servable_lora.workflows import deployment_lock, replica
from tests.support import vllm
from tests.support.adapters import train_adapter
from tests.support.reports import rules

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("empty_engine")]


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    trained = (train_adapter(base, tmp_path_factory.mktemp("run"), strength) for strength in (8, 16, 24))
    return [(adapter.path, vllm.generated(model)) for adapter, model in trained]


class Race:
    """The first deployment stops before its nth request that lists, loads or unloads, and `meanwhile` runs."""

    def __init__(self, monkeypatch):
        self.number = 0
        self.meanwhile = None
        self.is_cancelled = False
        self._seen = 0
        monkeypatch.setattr(replica, "_LISTINGS", 1)
        for name in ("adapters", "load", "unload"):
            monkeypatch.setattr(VllmClient, name, self._pausing(getattr(VllmClient, name)))

    def _pausing(self, method):
        def paused(server, *args, **options):
            self._seen += self.meanwhile is not None
            if self.meanwhile and self._seen == self.number:
                meanwhile = self.meanwhile
                self.meanwhile = None
                meanwhile()
                if self.is_cancelled:
                    raise KeyboardInterrupt
            return method(server, *args, **options)

        return paused

    def run(self, first, number, meanwhile, *, is_cancelled):
        """The first one's report. None if it was cancelled."""
        self.number = number
        self.meanwhile = meanwhile
        self.is_cancelled = is_cancelled
        self._seen = 0
        try:
            return first()
        except KeyboardInterrupt:
            return None
        finally:
            self.meanwhile = None


def start_again(engine, old, copies, *, is_new_name):
    engine.unload_all()
    if not is_new_name:
        assert deploy(old, to=engine.url, name="pirate", copy_to=copies).verdict == "servable"


def assert_serves(engine, row, wanted):
    assert vllm.is_close(engine.generate("pirate")[0], wanted)
    assert vllm.is_close(engine.generate(row.server.versioned_name)[0], wanted)
    assert all(Path(path).is_dir() for path in engine.adapters().values())


def cases(*sample):
    """Whether the name is new, both have one adapter, and the first is cancelled, and at which of its requests."""
    everything = [
        pytest.param(*case, range(1, 40), marks=pytest.mark.sweep)
        for case in itertools.product([False, True], repeat=3)
    ]
    return pytest.mark.parametrize(("is_new_name", "is_same", "is_cancelled", "numbers"), [*sample, *everything])


@cases((False, False, True, [7]))
def test_on_one_machine_the_second_waits_for_the_first(
    engine, runs, tmp_path, monkeypatch, is_new_name, is_same, is_cancelled, numbers
):
    race = Race(monkeypatch)
    (second, wanted) = runs[1 if is_same else 2]
    options = {"to": engine.url, "name": "pirate", "copy_to": tmp_path}
    for number in numbers:
        start_again(engine, runs[0][0], tmp_path, is_new_name=is_new_name)
        with ThreadPoolExecutor(1) as pool:
            started = []

            def meanwhile(pool=pool, started=started):
                started.append(pool.submit(deploy, second, **options))
                with pytest.raises(TimeoutError):
                    started[0].result(0.5)

            race.run(lambda: deploy(runs[1][0], **options), number, meanwhile, is_cancelled=is_cancelled)
        if not started:
            assert number > 6
            return
        (row,) = started[0].result().adapters
        assert row.verdict == "servable", number
        assert_serves(engine, row, wanted)


@pytest.mark.sweep
@cases((False, False, True, [7, 8]), (True, True, False, [3, 5]))
def test_from_two_machines_an_undo_leaves_the_other_s_work_alone(
    engine, relay, runs, tmp_path, monkeypatch, is_new_name, is_same, is_cancelled, numbers
):
    race = Race(monkeypatch)
    (second, wanted) = runs[1 if is_same else 2]
    options = {"name": "pirate", "copy_to": tmp_path}
    for number in numbers:
        start_again(engine, runs[0][0], tmp_path, is_new_name=is_new_name)
        rows = []
        first = race.run(
            lambda: deploy(runs[1][0], to=engine.url, **options),
            number,
            lambda rows=rows: rows.extend(deploy(second, to=relay.url, **options).adapters),
            is_cancelled=is_cancelled,
        )
        if not rows:
            assert number > 6
            return
        assert rows[0].verdict == "servable", number
        if first and first.verdict == "servable" and engine.adapters()["pirate"] == first.adapters[0].server.path:
            assert_serves(engine, first.adapters[0], runs[1][1])  # it was the later to switch
        elif rows[0].server.changed:
            assert_serves(engine, rows[0], wanted)
        else:  # it found the first one's switch, which only the lock of one machine keeps from being undone
            assert is_same


def test_a_deployment_that_goes_on_for_too_long_is_not_waited_for(engine, runs, tmp_path):
    with deployment_lock.in_turn("pirate", [engine.url.replace("127.0.0.1", "localhost")], 1):
        report = deploy(runs[0][0], to=engine.url, name="pirate", copy_to=tmp_path, timeout=0.2)
    assert rules(report) == [["server-failed"]]
    assert engine.adapters() == {}
