"""The few series of vLLM's `/metrics` that a deployment needs (v1/metrics/loggers.py)."""

import re
from collections import Counter, defaultdict

from servable_lora.engines.protocol import Activity

_SAMPLE = re.compile(r"^(?:vllm:|process_)(\w+)(?:\{(.*)\})? (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'(?:^|,)(\w+)="([^"]*)"')


def read_activity(text: str) -> Activity | None:
    """None under `--disable-log-stats`."""
    samples = defaultdict(list)
    for name, labels, value in _SAMPLE.findall(text):
        samples[name].append((labels, float(value)))

    def series(name: str) -> list[tuple[dict[str, str], float]]:
        return [(dict(_LABEL.findall(labels)), value) for labels, value in samples[name]]

    if not (running := series("num_requests_running")):
        return None
    latencies = Counter[float]()
    for labels, value in series("e2e_request_latency_seconds_bucket"):
        latencies[float(labels["le"])] += int(value)
    finished = max(latencies.values(), default=0)
    nearly_all = int(0.999 * finished)  # which leaves out the slowest, as a server's first request often is
    batches: dict[frozenset[str], float] = {}
    for labels, moment in sorted(series("lora_requests_info"), key=lambda sample: sample[1]):
        names = f"{labels['running_lora_adapters']},{labels['waiting_lora_adapters']}"
        batches[frozenset(filter(None, names.split(",")))] = moment
    return Activity(
        started=next((value for _, value in series("start_time_seconds")), None),
        engines=len({labels.get("engine") for labels, _ in running}),
        prefix_cache=not any(each.get("enable_prefix_caching") == "False" for each, _ in series("cache_config_info")),
        in_flight=int(sum(value for _, value in running + series("num_requests_waiting"))),
        finished=finished,
        longest_seconds=min((limit for limit, count in latencies.items() if count >= nearly_all), default=0.0),
        batches=batches,
    )
