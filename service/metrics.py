"""Prometheus metrics. Their labels are routes' patterns, never anything that a client wrote."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("featshard_requests", "Requests answered", ["route", "status"], registry=registry)
        self.seconds = Histogram("featshard_request_seconds", "Time to answer", ["route"], registry=registry)
        self.sent = Counter("featshard_sent_bytes", "Bytes of answers", registry=registry)
        self.images = Gauge("featshard_images", "Images in the store", registry=registry)
        self.queued = Gauge("featshard_queued_uploads", "Uploads in hand", registry=registry)
