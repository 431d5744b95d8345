"""From raw timings to the report's figures. None stands for what could not be measured."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from stoker.clients.bench.load import Measured, Sample

Record = dict[str, Any]


def distribution(values: Iterable[float | None]) -> Record | None:
    """The mean and percentiles, interpolated between ranks."""
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return None

    def percentile(share: float) -> float:
        rank = share * (len(ordered) - 1)
        below = ordered[math.floor(rank)]
        above = ordered[math.ceil(rank)]
        return round(below + (above - below) * (rank % 1), 3)

    mean = round(math.fsum(ordered) / len(ordered), 3)
    return {"mean": mean, "p50": percentile(0.5), "p90": percentile(0.9), "p99": percentile(0.99)}


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)


def _token_count(sample: Sample, name: str) -> int | None:
    usage = sample.reply.usage or {}
    default = 0 if sample.reply.embeddings and usage else None  # embeddings have no `completion_tokens`
    count = usage.get(name, default)
    return count if isinstance(count, int) else None


def _per_token_ms(sample: Sample) -> float | None:
    times = sample.reply.text_times
    tokens = _token_count(sample, "completion_tokens") or 0
    tokens_after_first = tokens / max(1, len(sample.reply.choices)) - 1
    if len(times) < 2 or tokens_after_first <= 0:
        return None
    return _ms((times[-1] - times[0]) / tokens_after_first)


def request_record(sample: Sample, origin: float) -> Record:
    reply = sample.reply
    times = reply.text_times
    return {
        "due_ms": _ms(sample.due - origin),
        "send_lag_ms": _ms(sample.sent - sample.due),
        "ttft_ms": _ms(times[0] - sample.due) if times else None,
        "tpot_ms": _per_token_ms(sample),
        "latency_ms": _ms(sample.ended - sample.due),
        "text_times_ms": [_ms(at - sample.due) for at in times],
        "queue_delay_ms": reply.queue_delay_ms,
        "text": reply.texts if len(reply.choices) > 1 else "".join(reply.texts),
        "finish_reason": next(iter(reply.finish_reasons), None),
        "usage": reply.usage,
        "metric": reply.metric,
        "error": sample.failure.details() if sample.failure else None,
    }


def _cause(error: Record) -> str:
    kind = error["type"]
    status = error["status"]
    return f"{kind} ({status})" if status and str(status) not in kind else str(kind)


def _total(good: list[Sample], name: str) -> int | None:
    """None unless every request has this count."""
    counts = [_token_count(sample, name) for sample in good]
    if not counts or None in counts:
        return None
    return sum(filter(None, counts))


def _is_within(record: Record, limits: Mapping[str, float]) -> bool:
    """An answer of one token has no time per token, and one with no text is timed by its end."""
    times = {**record, "ttft_ms": record["ttft_ms"] or record["latency_ms"]}
    return not record["error"] and all((times[name] or 0) <= limit for name, limit in limits.items())


def level_record(
    measured: Measured, price_per_hour: float | None, limits: Mapping[str, float] | None = None
) -> Record:
    """Failed requests take up time, and count towards nothing else. `limits` are those of goodput."""
    samples = measured.samples
    origin = min(sample.due for sample in samples)
    duration_s = max(sample.ended for sample in samples) - origin
    records = [request_record(sample, origin) for sample in samples]
    good = [sample for sample in samples if sample.failure is None]
    input_tokens = _total(good, "prompt_tokens")
    output_tokens = _total(good, "completion_tokens")
    all_tokens = None if input_tokens is None or output_tokens is None else input_tokens + output_tokens
    causes = Counter(_cause(record["error"]) for record in records if record["error"])

    def of_good(name: str) -> Record | None:
        return distribution(record[name] for record in records if not record["error"])

    def per_s(count: int | None) -> float | None:
        return None if count is None else round(count / duration_s, 4)

    def cost(tokens: int | None) -> float | None:
        if not tokens or price_per_hour is None:
            return None
        return price_per_hour * duration_s / 3600 * 1e6 / tokens

    return {
        "completed": len(good),
        "failed": len(samples) - len(good),
        "failures": dict(causes.most_common()),
        "duration_s": round(duration_s, 6),
        "most_in_flight": measured.most_in_flight,
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "requests_per_s": per_s(len(good)),
        "goodput_per_s": per_s(sum(_is_within(record, limits) for record in records)) if limits else None,
        "output_tokens_per_s": per_s(output_tokens),
        "total_tokens_per_s": per_s(all_tokens),
        "ttft_ms": of_good("ttft_ms"),
        "itl_ms": distribution(gap * 1000 for sample in good for gap in sample.reply.gaps_s),
        "tpot_ms": of_good("tpot_ms"),
        "latency_ms": of_good("latency_ms"),
        "queue_delay_ms": of_good("queue_delay_ms"),
        "cost_per_million_output_tokens": cost(output_tokens),
        "cost_per_million_total_tokens": cost(all_tokens),
        "client": {
            "cpu_share": round(measured.cpu_share, 3),
            "loop_lag_ms": distribution(lag * 1000 for lag in measured.loop_lags_s),
        },
        "requests": records,
    }
