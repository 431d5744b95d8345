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
    """The figure of throughput that all these levels have."""
    return (
        "output_tokens_per_s" if all(level["output_tokens_per_s"] for level in levels) else "requests_per_s"
    )


def limits_of(options: Record) -> dict[str, float]:
    """By the figure that each bounds. An embedding has no first token, so its limit is on the whole."""
    first = "latency_ms" if options.get("embed") else "ttft_ms"
    given = {first: options["max_ttft_ms"], "tpot_ms": options.get("max_tpot_ms")}
    return {name: limit for name, limit in given.items() if limit}


def recommend(levels: list[Record], limits: Mapping[str, float]) -> Record | None:
    """Of the levels with no failure and p90 within the limits, the lightest that is nearly the fastest."""

    def holds(level: Record, name: str) -> bool:
        return level[name]["p90"] <= limits[name] if level[name] else name == "tpot_ms"

    fit = [level for level in levels if not level["failed"] and all(holds(level, name) for name in limits)]
    if not fit:
        return None
    speed = speed_of(fit)
    best = max(level[speed] for level in fit)
    chosen = min((v for v in fit if v[speed] >= NEARLY_BEST * best), key=lambda v: v["most_in_flight"])
    # What was really in flight, which is what a rate needs and all that too few requests have shown.
    is_heaviest = chosen["most_in_flight"] == max(level["most_in_flight"] for level in levels)
    return {
        "concurrency": chosen["most_in_flight"],
        "level": levels.index(chosen),
        "still_rising": is_heaviest,
    }


def cautions(level: Record, output_tokens: int | None, *, shares_prefixes: bool = False) -> Iterator[str]:
    """`output_tokens` is what each request asked for, if all asked the same."""
    at = f"At {label(level)},"
    cpu, lag = level["client"]["cpu_share"], (level["client"]["loop_lag_ms"] or {}).get("p90", 0)
    if cpu > BUSY_CPU_SHARE or lag > max(
        LATE_LOOP_MS, LATE_SHARE * (level["latency_ms"] or {}).get("p50", 0)
    ):
        yield (
            f"{at} the benchmark was itself a bottleneck: it used {cpu:.0%} of a core and ran up to "
            f"{lag:.0f} ms late (p90). The endpoint may be faster than shown."
        )
    if len(level["requests"]) < (level["concurrency"] or 0):
        yield f"{at} only {len(level['requests'])} requests were sent: raise --requests."
    elif not level["failed"] and level["most_in_flight"] < (level["concurrency"] or 0):
        yield (
            f"{at} at most {level['most_in_flight']} requests were in flight, because answers ended faster "
            "than the benchmark could start requests: raise --output-tokens."
        )
    if not level["completed"]:
        return
    if level["output_tokens"] is None:
        yield "The server sends no `usage`, so tokens per second and cost are unknown."
    elif output_tokens and level["output_tokens"] < 0.8 * output_tokens * level["completed"]:
        yield "Answers ended well before --output-tokens; on vLLM and llama.cpp, pass --ignore-eos."
    if not shares_prefixes and (cached_share(level) or 0) > 0.5:
        yield "Most prompt tokens came from the server's cache: pass another --seed, or longer prompts."


def cached_share(level: Record) -> float | None:
    """Of the prompt tokens, by the server's own count."""
    good = (request for request in level["requests"] if not request["error"])
    return sum(map(_cached_tokens, good)) / level["input_tokens"] if level["input_tokens"] else None


def _cached_tokens(request: Record) -> int:
    details = (request["usage"] or {}).get("prompt_tokens_details")
    cached = details.get("cached_tokens") if isinstance(details, dict) else None
    return cached if isinstance(cached, int) else 0
