"""What /metrics gives. With several workers, each counts in its own memory, and the supervisor adds them up."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self, all_workers: Callable[[], bytes] | None = None) -> None:
        """`all_workers` gives the text for the whole server, where this process is only a part of it."""
        self._registry = registry = CollectorRegistry()
        self._all_workers = all_workers
        if not all_workers:
            ProcessCollector(registry=registry)
        self.routes: set[str] = set()  # any other path is a client's own text
        self._series: dict[tuple[str, int], tuple[Counter, Histogram]] = {}
        self._requests = Counter("vit_deploy_requests", "Requests.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "vit_deploy_request_seconds", "From headers to reply.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.batch_size = Histogram(
            "vit_deploy_batch_size", "Images in a batch.", buckets=[2**power for power in range(9)], registry=registry
        )
        self.queued = Gauge("vit_deploy_queued_images", "Images that await their answer.", registry=registry)
        self.workers = Gauge("vit_deploy_workers", "Workers that serve the model.", registry=registry)
        self.reloads = Counter("vit_deploy_reloads", "Reloads.", ["result"], registry=registry)

    def answered(self, path: str, status: int, seconds: float) -> None:
        route = path if path in self.routes else "other"
        if (route, status) not in self._series:  # looking them up is most of the cost
            self._series[route, status] = self._requests.labels(route, status), self._seconds.labels(route)
        count, times = self._series[route, status]
        count.inc()
        times.observe(seconds)

    def families(self) -> list[Metric]:
        """Returns this process's own values."""
        return list(self._registry.collect())

    def text(self) -> bytes:
        """Returns the whole server's values. It may wait for another process."""
        return self._all_workers() if self._all_workers else as_text(self.families())


def summed(families: Iterable[Metric]) -> list[Metric]:
    """Adds up the samples that have the same name and labels."""
    totals: dict[str, Metric] = {}
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for family in families:
        totals.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            if not sample.name.endswith("_created"):  # a time, which has no sum
                key = family.name, sample.name, tuple(sample.labels.items())
                values[key] = values.get(key, 0) + sample.value
    for (family_name, name, labels), value in values.items():
        totals[family_name].add_sample(name, dict(labels), value)
    return list(totals.values())


def as_text(families: list[Metric]) -> bytes:
    collector: Any = SimpleNamespace(collect=lambda: families)
    return generate_latest(collector)


def total_requests(families: Iterable[Metric]) -> int:
    samples = (sample for family in families for sample in family.samples)
    return int(sum(sample.value for sample in samples if sample.name == "vit_deploy_requests_total"))
