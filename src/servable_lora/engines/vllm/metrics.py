"""The few series of vLLM's `/metrics` that a deployment needs (v1/metrics/loggers.py)."""

import re
from collections import Counter, defaultdict

from servable_lora.engines.server_client import Activity

_SAMPLE = re.compile(r"^(?:vllm:|process_)(\w+)(?:\{(.*)\})? (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'(?:^|,)(\w+)="([^"]*)"')


def read_activity(text: str) -> Activity | None:
    """Return what the metrics show, or None if they have no request counts, as under `--disable-log-stats`."""
    samples = defaultdict(list)
    for name, labels, value in _SAMPLE.findall(text):
        samples[name].append((labels, float(value)))

    def series(name: str) -> list[tuple[dict[str, str], float]]:
        return [(dict(_LABEL.findall(labels)), value) for labels, value in samples[name]]

    running = series("num_requests_running")
    if not running:
        return None
    waiting = series("num_requests_waiting")

    latencies = Counter[float]()
    for labels, value in series("e2e_request_latency_seconds_bucket"):
        latencies[float(labels["le"])] += int(value)
    finished = max(latencies.values(), default=0)
    nearly_all = int(0.999 * finished)  # which leaves out the slowest, as a server's first request often is
    longest_seconds = min((limit for limit, count in latencies.items() if count >= nearly_all), default=0.0)

    batches: dict[frozenset[str], float] = {}
    for labels, moment in sorted(series("lora_requests_info"), key=lambda sample: sample[1]):
        names = labels["running_lora_adapters"].split(",") + labels["waiting_lora_adapters"].split(",")
        batches[frozenset(name for name in names if name)] = moment

    cache_settings = [labels.get("enable_prefix_caching") for labels, _ in series("cache_config_info")]
    return Activity(
        started=next((value for _, value in series("start_time_seconds")), None),
        engines=len({labels.get("engine") for labels, _ in running}),
        prefix_cache="False" not in cache_settings,
        in_flight=int(sum(value for _, value in running + waiting)),
        finished=finished,
        longest_seconds=longest_seconds,
        batches=batches,
    )
