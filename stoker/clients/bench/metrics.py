"""From raw timings to the report's figures. None stands for what could not be measured."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from stoker.clients.bench.load import Measured, Sample

Record = dict[str, Any]


def spread(values: Iterable[float | None]) -> Record | None:
    """The mean and percentiles, interpolated between ranks."""
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return None

    def percentile(share: float) -> float:
        rank = share * (len(ordered) - 1)
        below, above = ordered[math.floor(rank)], ordered[math.ceil(rank)]
        return round(below + (above - below) * (rank % 1), 3)

    mean = round(math.fsum(ordered) / len(ordered), 3)
    return {"mean": mean, "p50": percentile(0.5), "p90": percentile(0.9), "p99": percentile(0.99)}


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)


def _count(taken: Sample, name: str) -> int | None:
    count = (taken.reply.usage or {}).get(name, 0 if taken.reply.embeddings and taken.reply.usage else None)
    return count if isinstance(count, int) else None


def _per_token_ms(taken: Sample) -> float | None:
    times, tokens = taken.reply.text_times, _count(taken, "completion_tokens")
    after_first = (tokens or 0) / max(1, len(taken.reply.choices)) - 1
    return _ms((times[-1] - times[0]) / after_first) if len(times) > 1 and after_first > 0 else None


def request_record(taken: Sample, origin: float) -> Record:
    reply, times = taken.reply, taken.reply.text_times
    return {
        "due_ms": _ms(taken.due - origin),
        "send_lag_ms": _ms(taken.sent - taken.due),
        "ttft_ms": _ms(times[0] - taken.due) if times else None,
        "tpot_ms": _per_token_ms(taken),
        "latency_ms": _ms(taken.ended - taken.due),
        "text_times_ms": [_ms(at - taken.due) for at in times],
        "queue_delay_ms": reply.queue_delay_ms,
        "text": reply.texts if len(reply.choices) > 1 else "".join(reply.texts),
        "finish_reason": next(iter(reply.finish_reasons), None),
        "usage": reply.usage,
        "metric": reply.metric,
        "error": taken.failure and taken.failure.details(),
    }


def _cause(error: Record) -> str:
    kind, status = error["type"], error["status"]
    return f"{kind} ({status})" if status and str(status) not in kind else str(kind)


def _total(good: list[Sample], name: str) -> int | None:
    counts = [_count(taken, name) for taken in good]
    return sum(count or 0 for count in counts) if counts and None not in counts else None


def _is_within(record: Record, limits: Mapping[str, float]) -> bool:
    """An answer of one token has no time per token, and one with no text is timed by its end."""
    times = {**record, "ttft_ms": record["ttft_ms"] or record["latency_ms"]}
    return not record["error"] and all((times[name] or 0) <= limit for name, limit in limits.items())


def level_record(
    measured: Measured, price_per_hour: float | None, limits: Mapping[str, float] | None = None
) -> Record:
    """Failed requests take up time, and count towards nothing else. `limits` are those of goodput."""
    samples = measured.samples
    origin = min(taken.due for taken in samples)
    duration_s = max(taken.ended for taken in samples) - origin
    records = [request_record(taken, origin) for taken in samples]
    good = [taken for taken in samples if taken.failure is None]
    read, written = _total(good, "prompt_tokens"), _total(good, "completion_tokens")
    both = None if read is None or written is None else read + written

    def of_good(name: str) -> Record | None:
        return spread(record[name] for record in records if not record["error"])

    def per_s(count: int | None) -> float | None:
        return None if count is None else round(count / duration_s, 4)

    def cost(tokens: int | None) -> float | None:
        if not tokens or price_per_hour is None:
            return None
        return price_per_hour * duration_s / 3600 * 1e6 / tokens

    return {
        "completed": len(good),
        "failed": len(samples) - len(good),
        "failures": dict(Counter(_cause(r["error"]) for r in records if r["error"]).most_common()),
        "duration_s": round(duration_s, 6),
        "most_in_flight": measured.most_in_flight,
        "input_tokens": read,
        "output_tokens": written,
        "requests_per_s": per_s(len(good)),
        "goodput_per_s": per_s(sum(_is_within(record, limits) for record in records)) if limits else None,
        "output_tokens_per_s": per_s(written),
        "total_tokens_per_s": per_s(both),
        "ttft_ms": of_good("ttft_ms"),
        "itl_ms": spread(gap * 1000 for taken in good for gap in taken.reply.gaps_s),
        "tpot_ms": of_good("tpot_ms"),
        "latency_ms": of_good("latency_ms"),
        "queue_delay_ms": of_good("queue_delay_ms"),
        "cost_per_million_output_tokens": cost(written),
        "cost_per_million_total_tokens": cost(both),
        "client": {
            "cpu_share": round(measured.cpu_share, 3),
            "loop_lag_ms": spread(lag * 1000 for lag in measured.loop_lags_s),
        },
        "requests": records,
    }
