"""When the requests from before a switch count as ended."""

from types import SimpleNamespace

import pytest

from servable_lora.engines.server_client import Activity
from servable_lora.engines.vllm.metrics import read_activity
from servable_lora.workflows import switching
from servable_lora.workflows.switching import Spelling

BUSY = Activity(1.0, 1, True, in_flight=5, finished=100, longest_seconds=20, batches={frozenset(["pirate"]): 50.0})


@pytest.mark.parametrize(
    ("at", "least", "most", "is_known"),
    [
        (lambda now: BUSY._replace(in_flight=5 * (now < 3)), 3, 4, True),
        (lambda now: BUSY._replace(batches={frozenset(["poet"]): 49 + now // 2}), 2, 3, True),
        (lambda now: BUSY._replace(finished=100 + int(now)), 20, 23, True),
        (lambda now: BUSY._replace(finished=100 + int(now / 10)), 50, 53, True),
        (lambda now: BUSY, 100, 103, False),
    ],
    ids=["idle", "only other adapters", "the longest request", "as many as were running", "never"],
)
def test_the_wait(monkeypatch, at, least, most, is_known):
    slept = []
    monkeypatch.setattr(switching, "time", SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append))
    reason = switching.wait_for_requests(SimpleNamespace(activity=lambda: at(sum(slept))), "pirate", BUSY, 100)
    assert least <= sum(slept) <= most
    assert (reason is None) == is_known


def test_no_spelling_of_a_path_comes_back():
    first = Spelling.of("/a")
    interrupted = Spelling.of("/a/.")
    later = [first.passing, first.unused, interrupted.passing, interrupted.unused]
    assert list(map(str, later)) == ["/a" + "/." * dots for dots in (1, 2, 3, 4)]
    assert str(Spelling.of("owner/adapter").passing) == "owner/adapter"


def test_one_slow_first_request_does_not_set_the_wait():
    buckets = {"0.3": 30, "1.0": 39, "30.0": 40, "+Inf": 40}
    text = "".join(f'vllm:e2e_request_latency_seconds_bucket{{le="{le}"}} {n}.0\n' for le, n in buckets.items())
    assert read_activity(text) is None
    found = read_activity(text + 'vllm:num_requests_running{engine="0"} 2.0\nvllm:num_requests_waiting{engine="0"} 1.0')
    assert found.finished == 40
    assert found.longest_seconds == 1.0
    assert found.in_flight == 3
