"""A report as plain text that can be pasted anywhere."""

from collections.abc import Iterator

from stoker.clients.bench.advice import cached_share, label, limits_of, recommend
from stoker.clients.bench.metrics import Record

TIMES = {
    "ttft_ms": "Time to first token",
    "itl_ms": "Inter-token latency",
    "tpot_ms": "Time per output token",
    "latency_ms": "Latency",
    "queue_delay_ms": "Queue delay",
}
P99_SAMPLES = 100  # with fewer, a p99 is only the slowest of them
_STATISTICS = ("mean", "p50", "p90", "p99")


def format_report(report: Record) -> str:
    """The text that `stoker bench` prints."""
    levels = report["levels"]
    model = "".join(filter(str.isprintable, report["model"] or "The model"))
    blocks = [
        [f"{model} at {report['url']} ({report['dialect']})", _cold_start(report["cold_start"])],
        aligned(list(_throughput(levels, report["options"]))),
        aligned(list(_times(levels)), left=2),
        list(_cache(report)),
        list(_failures(levels)),
        list(_recommendation(report)),
        [f"Warning: {warning}" for warning in report["warnings"]],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def money(value: float | None) -> str:
    return f"{value:.3g}" if value and 0.0001 < value < 1 else number(value)


def aligned(rows: list[list[str]], left: int = 1) -> list[str]:
    """The rows as lines. The first `left` columns are aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    ]


def _heading(levels: list[Record]) -> str:
    return "Concurrency" if levels[0]["concurrency"] else "Rate"


def load_of(level: Record) -> str:
    return f"{level['concurrency'] or level['rate']:g}"


def _cold_start(cold: Record) -> str:
    first_ms = number(cold["ttft_ms"])
    all_ms = number(cold["latency_ms"])
    if cold["error"]:
        return f"Cold start: failed after {all_ms} ms: {cold['error']['message'][:300]}"
    return f"Cold start: first token in {first_ms} ms, all in {all_ms} ms"


def _throughput(levels: list[Record], options: Record) -> Iterator[list[str]]:
    rates = {
        "Req/s": "requests_per_s",
        "Goodput": "goodput_per_s",
        "Out tok/s": "output_tokens_per_s",
        "All tok/s": "total_tokens_per_s",
    }
    costs = {"Cost/1M out": "cost_per_million_output_tokens", "Cost/1M all": "cost_per_million_total_tokens"}
    if levels[0].get("goodput_per_s") is None:
        del rates["Goodput"]
    if options.get("embed"):
        del rates["Out tok/s"], costs["Cost/1M out"]
    if options["price_per_hour"] is None:
        costs.clear()
    yield [_heading(levels), "OK", "Failed", *rates, *costs]
    for level in levels:
        counts = (str(level["completed"]), str(level["failed"]))
        speeds = (number(level[rate]) for rate in rates.values())
        yield [load_of(level), *counts, *speeds, *(money(level[cost]) for cost in costs.values())]


def _times(levels: list[Record]) -> Iterator[list[str]]:
    yield ["Milliseconds", _heading(levels), *_STATISTICS]
    for name, title in TIMES.items():
        measured = [level for level in levels if level[name]]
        for position, level in enumerate(measured):
            figures = dict(level[name])
            if _sample_count(level, name) < P99_SAMPLES:
                figures["p99"] = None
            row_title = title if position == 0 else ""
            yield [row_title, load_of(level), *(number(figures[statistic]) for statistic in _STATISTICS)]


def _sample_count(level: Record, name: str) -> int:
    """Inter-token latency has a value for each gap, and the other times one for each request."""
    if name == "itl_ms":
        return sum(len(request["text_times_ms"][1:]) for request in level["requests"])
    return int(level["completed"])


def _cache(report: Record) -> Iterator[str]:
    if not report["options"].get("shared_prefix_tokens"):
        return
    levels = report["levels"]
    requests = (request for level in levels for request in level["requests"])
    shares = "it does not say"
    if any("cached_tokens" in str(request["usage"]) for request in requests):
        shares = ", ".join(f"{cached_share(level) or 0:.0%} at {load_of(level)}" for level in levels)
    yield f"Prompt tokens that the server reports as cached: {shares}"


def _failures(levels: list[Record]) -> Iterator[str]:
    for level in levels:
        if level["failed"]:
            causes = ", ".join(f"{count} {cause}" for cause, count in level["failures"].items())
            first = next(request["error"] for request in level["requests"] if request["error"])
            yield f"Failed at {label(level)}: {causes}. The first: {first['message'][:300]}"


def _recommendation(report: Record) -> Iterator[str]:
    levels = report["levels"]
    limits = limits_of(report["options"])
    chosen = report["recommendation"] or recommend(levels, limits)
    if not chosen:
        within = "".join(
            f" and with a p90 {TIMES[name].lower()} within {ms:g} ms" for name, ms in limits.items()
        )
        yield f"No level ran without failures{within}, so no concurrency is recommended."
        return
    level = levels[chosen["level"]]
    if chosen.get("still_rising"):
        why = "throughput was still rising there" if len(levels) > 1 else "no other level was run"
        yield f"Recommended concurrency: at least {chosen['concurrency']}; {why}."
        yield "  Run higher levels to find where it levels off."
    else:
        yield f"Recommended concurrency: {chosen['concurrency']}"
    for name in filter(level.get, limits):
        yield f"  p90 {TIMES[name].lower()}: {number(level[name]['p90'])} ms, within {limits[name]:g} ms"
    cost = level["cost_per_million_output_tokens"]
    if cost:
        yield f"  cost of a million output tokens: {money(cost)}"
