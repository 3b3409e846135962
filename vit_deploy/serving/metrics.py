"""What /metrics gives."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_ROUTES = ("/classify", "/embed", "/health", "/info", "/metrics")  # any other path is a client's own text
_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.total = 0
        self._series: dict[tuple[str, int], tuple[Counter, Histogram]] = {}
        self._requests = Counter("vit_deploy_requests", "Requests.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "vit_deploy_request_seconds", "From headers to reply.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.batch_size = Histogram(
            "vit_deploy_batch_size", "Images in a batch.", buckets=[2**power for power in range(9)], registry=registry
        )
        self.queued = Gauge("vit_deploy_queued_images", "Images that await their answer.", registry=registry)

    def answered(self, path: str, status: int, seconds: float) -> None:
        route = path if path in _ROUTES else "other"
        self.total += 1
        if (route, status) not in self._series:  # looking them up is most of the cost
            self._series[route, status] = self._requests.labels(route, status), self._seconds.labels(route)
        count, times = self._series[route, status]
        count.inc()
        times.observe(seconds)
