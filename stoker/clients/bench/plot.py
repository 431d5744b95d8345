"""A picture of latency against throughput."""

import importlib.util
from pathlib import Path
from typing import Any

from stoker.clients.bench.advice import speed_of
from stoker.clients.bench.metrics import Record
from stoker.clients.bench.table import P99_SAMPLES, load_of
from stoker.clients.errors import ClientError
from stoker.clients.files import check_writable, replacing

_SPEEDS = {"output_tokens_per_s": "Output tokens per second", "requests_per_s": "Requests per second"}
_KINDS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _KINDS:
        raise ClientError(f"--plot is not accepted: the name must end in one of {', '.join(_KINDS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ClientError(
            "--plot needs matplotlib: install Stoker's `plot` extra, or `pip install matplotlib`."
        )
    check_writable(path)


def save_plot(report: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    levels = [level for level in report["levels"] if level["latency_ms"]]
    panels = {"latency_ms": "Latency"}
    if all(level["ttft_ms"] for level in levels):
        panels["ttft_ms"] = "Time to first token"
    levels.sort(key=lambda level: level["concurrency"] or level["rate"])
    figure = Figure(figsize=(10, 4.2), dpi=130, layout="constrained")
    loads = "the concurrency" if report["levels"][0]["concurrency"] else "arrivals per second"
    figure.suptitle(
        f"{report['model'] or report['url']} (points are labelled with {loads})", parse_math=False
    )
    limit_ms = report["options"]["max_ttft_ms"]
    for place, (name, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place)
        _draw_levels(axes, report, levels, name)
        if limit_ms and place == len(panels):
            axes.axhline(limit_ms, color="grey", linewidth=1, label="limit")
        axes.set_ylabel(f"{title} (ms)")
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
        axes.legend()
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _draw_levels(axes: Any, report: Record, levels: list[Record], name: str) -> None:
    """Draw the percentiles of the time `name` against throughput, and mark the recommended level."""
    speed_name = speed_of(levels)
    speeds = [level[speed_name] for level in levels]
    styles = {"p50": "o-", "p90": "s--"}
    if all(level["completed"] >= P99_SAMPLES for level in levels):
        styles["p99"] = "^:"
    for statistic, style in styles.items():
        axes.plot(speeds, [level[name][statistic] for level in levels], style, label=statistic, markersize=4)
    for speed, level in zip(speeds, levels, strict=True):
        axes.annotate(
            load_of(level), (speed, level[name]["p50"]), xytext=(5, -11), textcoords="offset points"
        )
    chosen = report["recommendation"]
    if chosen:
        bound = "at least " if chosen["still_rising"] else ""
        speed = report["levels"][chosen["level"]][speed_name]
        axes.axvline(speed, color="green", label=f"recommended: {bound}{chosen['concurrency']}")
    axes.set_xlabel(_SPEEDS[speed_name])
    axes.set_xlim(0, 1.1 * max(speeds, default=1))
