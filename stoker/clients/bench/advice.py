"""What follows from the figures: which level to choose, and when not to trust them."""

from collections.abc import Iterator, Mapping

from stoker.clients.bench.metrics import Record

NEARLY_BEST = 0.95
BUSY_CPU_SHARE = 0.8
LATE_LOOP_MS = 10
LATE_SHARE = 0.02  # of the median latency: less lateness than this changes no conclusion


def label(level: Record) -> str:
    return f"concurrency {level['concurrency']}" if level["concurrency"] else f"{level['rate']:g} requests/s"


def speed_of(levels: list[Record]) -> str:
    """The name of the best figure of throughput that all these levels have."""
    if all(level["output_tokens_per_s"] for level in levels):
        return "output_tokens_per_s"
    return "requests_per_s"


def limits_of(options: Record) -> dict[str, float]:
    """The limits, by the figure that each bounds. An embedding has no first token, so it is the latency."""
    first = "latency_ms" if options.get("embed") else "ttft_ms"
    given = {first: options["max_ttft_ms"], "tpot_ms": options.get("max_tpot_ms")}
    return {name: limit for name, limit in given.items() if limit}


def recommend(levels: list[Record], limits: Mapping[str, float]) -> Record | None:
    """Of the levels with no failure and p90 within the limits, the lightest that is nearly the fastest."""
    passing = [level for level in levels if not level["failed"] and _is_within(level, limits)]
    if not passing:
        return None
    speed = speed_of(passing)
    best = max(level[speed] for level in passing)
    nearly_best = [level for level in passing if level[speed] >= NEARLY_BEST * best]
    # By the peak in flight: a rate has no other concurrency, and a short level may not reach its own.
    chosen = min(nearly_best, key=lambda level: level["most_in_flight"])
    is_heaviest = chosen["most_in_flight"] == max(level["most_in_flight"] for level in levels)
    return {
        "concurrency": chosen["most_in_flight"],
        "level": levels.index(chosen),
        "still_rising": is_heaviest,
    }


def _is_within(level: Record, limits: Mapping[str, float]) -> bool:
    for name, limit in limits.items():
        if not level[name] and name == "tpot_ms":  # answers of one token have no time per token
            continue
        if not level[name] or level[name]["p90"] > limit:
            return False
    return True


def warnings_for(level: Record, output_tokens: int | None, *, shares_prefixes: bool = False) -> Iterator[str]:
    """`output_tokens` is what each request asked for, if all asked the same."""
    yield from _load_warnings(level)
    if not level["completed"]:
        return
    if level["output_tokens"] is None:
        yield "The server sends no `usage`, so tokens per second and cost are unknown."
    elif output_tokens and level["output_tokens"] < 0.8 * output_tokens * level["completed"]:
        yield "Answers ended well before --output-tokens; on vLLM and llama.cpp, pass --ignore-eos."
    if not shares_prefixes and (cached_share(level) or 0) > 0.5:
        yield "Most prompt tokens came from the server's cache: pass another --seed, or longer prompts."


def _load_warnings(level: Record) -> Iterator[str]:
    """Where the benchmark did not put on the load that was asked for."""
    at = f"At {label(level)},"
    cpu_share = level["client"]["cpu_share"]
    lag_ms = (level["client"]["loop_lag_ms"] or {}).get("p90", 0)
    median_latency_ms = (level["latency_ms"] or {}).get("p50", 0)
    if cpu_share > BUSY_CPU_SHARE or lag_ms > max(LATE_LOOP_MS, LATE_SHARE * median_latency_ms):
        yield (
            f"{at} the benchmark was itself a bottleneck: it used {cpu_share:.0%} of a core and ran up to "
            f"{lag_ms:.0f} ms late (p90). The endpoint may be faster than shown."
        )
    concurrency = level["concurrency"] or 0
    if len(level["requests"]) < concurrency:
        yield f"{at} only {len(level['requests'])} requests were sent: raise --requests."
    elif not level["failed"] and level["most_in_flight"] < concurrency:
        yield (
            f"{at} at most {level['most_in_flight']} requests were in flight, because answers ended faster "
            "than the benchmark could start requests: raise --output-tokens."
        )


def cached_share(level: Record) -> float | None:
    """The share of the prompt tokens that the server counts as cached."""
    if not level["input_tokens"]:
        return None
    cached = sum(_cached_tokens(request) for request in level["requests"] if not request["error"])
    return float(cached / level["input_tokens"])


def _cached_tokens(request: Record) -> int:
    details = (request["usage"] or {}).get("prompt_tokens_details")
    cached = details.get("cached_tokens") if isinstance(details, dict) else None
    return cached if isinstance(cached, int) else 0
