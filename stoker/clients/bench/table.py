"""A report as plain text that fits 80 columns and can be pasted anywhere."""

from collections.abc import Iterator

from stoker.clients.bench.advice import label
from stoker.clients.bench.metrics import Record

_TIMES = {
    "ttft_ms": "Time to first token",
    "itl_ms": "Inter-token latency",
    "tpot_ms": "Time per output token",
    "latency_ms": "Latency",
    "queue_delay_ms": "Queue delay",
}
_STATISTICS = ("mean", "p50", "p90", "p99")


def format_report(report: Record) -> str:
    """The text that `stoker bench` prints."""
    levels = report["levels"]
    model = "".join(filter(str.isprintable, report["model"] or "The model"))
    blocks = [
        [f"{model} at {report['url']} ({report['dialect']})", _cold_start(report["cold_start"])],
        _aligned(list(_throughput(levels, report["options"]["price_per_hour"] is not None))),
        _aligned(list(_times(levels)), left=2),
        list(_failures(levels)),
        list(_recommendation(report)),
        [f"Warning: {warning}" for warning in report["warnings"]],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _money(value: float | None) -> str:
    return f"{value:.3g}" if value and 0.0001 < value < 1 else _number(value)


def _aligned(rows: list[list[str]], left: int = 1) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    ]


def _heading(levels: list[Record]) -> str:
    return "Concurrency" if levels[0]["concurrency"] else "Rate"


def _load(level: Record) -> str:
    return f"{level['concurrency'] or level['rate']:g}"


def _cold_start(cold: Record) -> str:
    first_ms, all_ms = _number(cold["ttft_ms"]), _number(cold["latency_ms"])
    if cold["error"]:
        return f"Cold start: failed after {all_ms} ms: {cold['error']['message'][:300]}"
    return f"Cold start: first token in {first_ms} ms, all in {all_ms} ms"


def _throughput(levels: list[Record], priced: bool) -> Iterator[list[str]]:
    costs = ("cost_per_million_output_tokens", "cost_per_million_total_tokens") if priced else ()
    headings = [_heading(levels), "OK", "Failed", "Req/s", "Out tok/s", "All tok/s"]
    yield headings + (["Cost/1M out", "Cost/1M all"] if priced else [])
    for level in levels:
        rates = (level[name] for name in ("requests_per_s", "output_tokens_per_s", "total_tokens_per_s"))
        counts = (str(level["completed"]), str(level["failed"]))
        yield [_load(level), *counts, *map(_number, rates), *(_money(level[cost]) for cost in costs)]


def _times(levels: list[Record]) -> Iterator[list[str]]:
    yield ["Milliseconds", _heading(levels), *_STATISTICS]
    for name, title in _TIMES.items():
        for position, level in enumerate(level for level in levels if level[name]):
            yield ["" if position else title, _load(level), *(_number(level[name][s]) for s in _STATISTICS)]


def _failures(levels: list[Record]) -> Iterator[str]:
    for level in levels:
        if level["failed"]:
            causes = ", ".join(f"{count} {cause}" for cause, count in level["failures"].items())
            first = next(request["error"] for request in level["requests"] if request["error"])
            yield f"Failed at {label(level)}: {causes}. The first: {first['message'][:300]}"


def _recommendation(report: Record) -> Iterator[str]:
    limit_ms, chosen = report["options"]["max_ttft_ms"], report["recommendation"]
    if chosen:
        level = report["levels"][chosen["level"]]
        yield f"Recommended concurrency: {chosen['concurrency']}"
        yield f"  p90 time to first token: {_number(level['ttft_ms']['p90'])} ms, within {limit_ms:g} ms"
        if cost := level["cost_per_million_output_tokens"]:
            yield f"  cost of a million output tokens: {_money(cost)}"
    elif limit_ms:
        yield f"No level ran without failures and with a p90 time to first token within {limit_ms:g} ms."
