"""What /metrics gives. With several workers, each counts in a shared folder, and any of them reports the sums."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.multiprocess import MultiProcessCollector

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self, shared_folder: str | None = None) -> None:
        own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.registry = shared_registry(shared_folder) if shared_folder else own
        self.routes: set[str] = set()  # any other path is a client's own text
        self._series: dict[tuple[str, int], tuple[Counter, Histogram]] = {}
        self._requests = Counter("vit_deploy_requests", "Requests.", ["route", "status"], registry=own)
        self._seconds = Histogram(
            "vit_deploy_request_seconds", "From headers to reply.", ["route"], buckets=_SECONDS, registry=own
        )
        self.batch_size = Histogram(
            "vit_deploy_batch_size", "Images in a batch.", buckets=[2**power for power in range(9)], registry=own
        )
        self.queued = Gauge(
            "vit_deploy_queued_images", "Images that await their answer.", registry=own, multiprocess_mode="livesum"
        )
        self.workers = Gauge(
            "vit_deploy_workers", "Workers with a loaded model.", registry=own, multiprocess_mode="livesum"
        )
        self.reloads = Counter("vit_deploy_reloads", "Reloads, counted by each worker.", ["result"], registry=own)

    def answered(self, path: str, status: int, seconds: float) -> None:
        route = path if path in self.routes else "other"
        if (route, status) not in self._series:  # looking them up is most of the cost
            self._series[route, status] = self._requests.labels(route, status), self._seconds.labels(route)
        count, times = self._series[route, status]
        count.inc()
        times.observe(seconds)


def shared_registry(folder: str) -> CollectorRegistry:
    registry = CollectorRegistry()
    MultiProcessCollector(registry, folder)
    return registry


def total_requests(registry: CollectorRegistry) -> int:
    samples = (sample for family in registry.collect() for sample in family.samples)
    return int(sum(sample.value for sample in samples if sample.name == "vit_deploy_requests_total"))
