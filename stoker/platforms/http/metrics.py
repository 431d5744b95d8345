"""The server's Prometheus metrics."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.supervisor.supervisor import Supervisor
from stoker.lifecycle import Lifecycle
from utils.scope import Scope

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_BY_ENGINE: dict[str, tuple[str, Callable[[Supervisor], float]]] = {
    "slots": ("Slots", lambda one: one.link.scheduler.slots),
    "running": ("Slots in use", lambda one: one.link.scheduler.running),
    "pool_tokens": ("Tokens of cache that the slots share", lambda one: one.link.scheduler.pool_tokens),
    "preemptions": ("Answers that gave way", lambda one: one.link.scheduler.preemptions),
    "ready": ("1 while it takes requests", lambda one: one.link.scheduler.is_open),
    "loaded": ("1 while its model is in memory", lambda one: not one.link.scheduler.is_paused),
    "restarts": ("Restarts", lambda one: one.restarts),
}


class Metrics(Collector):
    def __init__(self, life: Lifecycle) -> None:
        self._life = life
        registry = self._registry = CollectorRegistry()
        registry.register(self)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"stoker_{name}_seconds", meaning, buckets=_BUCKETS_S, registry=registry)

        self._requests = Counter(
            "stoker_requests", "Requests that ended.", ("route", "status"), registry=registry
        )
        self._prompt = Counter("stoker_prompt_tokens", "Tokens read.", registry=registry)
        self._completion = Counter("stoker_completion_tokens", "Tokens generated.", registry=registry)
        self._tokens = Counter(
            "stoker_model_tokens", "Tokens, by model.", ("model", "kind"), registry=registry
        )
        self._caller_tokens = Counter(
            "stoker_caller_tokens",
            "Tokens, by name in API_KEYS.",
            ("caller", "model", "kind"),
            registry=registry,
        )
        self._wait = seconds("wait", "From arrival to a slot.")
        self._first_token = seconds("first_token", "From arrival to the engine's first token.")
        self._duration = seconds("request", "From arrival to the end, for requests that got a slot.")

    def record(self, route: str, status: int, job: Scope) -> None:
        """`route` must come from a closed set, since each one is kept for good."""
        self._requests.labels(route, status).inc()
        if job.sent is None:
            return
        self._prompt.inc(job.prompt_tokens)
        self._completion.inc(job.completion_tokens)
        for model, (read, written) in job.by_model.items():
            self._tokens.labels(model, "prompt").inc(read)
            self._tokens.labels(model, "completion").inc(written)
            if job.caller:
                self._caller_tokens.labels(job.caller, model, "prompt").inc(read)
                self._caller_tokens.labels(job.caller, model, "completion").inc(written)
        self._wait.observe(job.sent - job.received)
        self._duration.observe(time.perf_counter() - job.received)
        if job.first_token is not None:
            self._first_token.observe(job.first_token - job.received)

    def collect(self) -> Iterator[Metric]:
        engines = self._life.engines
        running = self._life.running
        waiting = sum(job.sent is None for job in running)
        restarts = sum(supervisor.restarts for supervisor in engines.supervisors)
        yield GaugeMetricFamily("stoker_requests_active", "Requests admitted and not ended.", len(running))
        yield GaugeMetricFamily("stoker_requests_waiting", "Requests that wait for a slot.", waiting)
        yield GaugeMetricFamily("stoker_slots", "The engines' slots.", engines.slots)
        yield GaugeMetricFamily(
            "stoker_engine_ready", "1 while every engine takes requests.", engines.is_open
        )
        yield CounterMetricFamily("stoker_engine_restarts", "Restarts of the engine.", restarts)
        for name, (meaning, value_of) in _BY_ENGINE.items():
            kind = CounterMetricFamily if name in ("restarts", "preemptions") else GaugeMetricFamily
            family = kind(f"stoker_model_{name}", f"{meaning}, by engine.", labels=("engine",))
            for supervisor in engines.supervisors:
                family.add_metric([supervisor.role.label], value_of(supervisor))
            yield family

    def page(self) -> bytes:
        return generate_latest(self._registry)
