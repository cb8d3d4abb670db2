"""What the server reports to Prometheus. No label comes from a request's text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jaxmodel.formats.replies import Reply
from torch_bridge.engine import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict = {"namespace": "torch_bridge", "registry": self.registry}
        Gauge("running", "Slots in use", **own).set_function(lambda: engine.running)
        Gauge("waiting", "Choices in the queue", **own).set_function(lambda: engine.waiting)
        self.responses = Counter("responses", "HTTP responses", ["route", "status"], **own)
        self._choices = Counter("choices", "Choices, by how they ended", ["finish"], **own)
        self._prompt = Counter("prompt_tokens", "Tokens of the prompts that were read", **own)
        self._reused = Counter("reused_tokens", "Those that a kept state stood in for", **own)
        self._generated = Counter("generated_tokens", "New tokens", **own)
        own["buckets"] = _SECONDS
        self._first = Histogram("first_token_seconds", "From the queue to a first token", **own)
        self._whole = Histogram("choice_seconds", "From the queue to a choice's end", **own)

    def advanced(self, reply: Reply, seconds: float) -> None:
        """Count what a step did for a reply that was queued so long ago."""
        if reply.error:
            return
        self._generated.inc(bool(reply.tokens))
        if len(reply.tokens) <= 1:
            self._first.observe(seconds)
            self._prompt.inc(len(reply.prompt))
            self._reused.inc(reply.reused)

    def finished(self, reply: Reply, seconds: float) -> None:
        self._choices.labels(reply.finish).inc()
        self._whole.observe(seconds)
