"""Two reports side by side, at the loads that both ran."""

from collections.abc import Iterator

from stoker.clients.bench.advice import label
from stoker.clients.bench.metrics import Record
from stoker.clients.bench.table import TIMES, aligned, money, number
from stoker.clients.errors import ClientError

_RATES = {
    "requests_per_s": "Requests a second",
    "goodput_per_s": "Goodput",
    "output_tokens_per_s": "Output tokens a second",
    "total_tokens_per_s": "All tokens a second",
    "cost_per_million_output_tokens": "Cost of a million output tokens",
}
# The options that change what is measured, and the value of each in a report that lacks it.
_WORKLOAD = {
    **dict.fromkeys(("input_tokens", "output_tokens", "prompts", "chat", "ignore_eos", "extra_body")),
    "shared_prefix_tokens": 0,
    "prefixes": 1,
    "length_spread": 0,
    "embed": False,
    "batch_size": 1,
    **dict.fromkeys(("max_ttft_ms", "max_tpot_ms", "best_of", "logprobs", "sheet")),
}


def compare_reports(before: Record, after: Record) -> str:
    """The text that `stoker bench --compare` prints, for two results of `load_report`."""
    for side, report in (("A", before), ("B", after)):
        try:
            list(_blocks(report, report))  # alone, so that the error can name it
        except (LookupError, TypeError, AttributeError) as error:
            raise ClientError(f"Report {side} is damaged ({type(error).__name__}: {error}).") from None
    return "\n\n".join("\n".join(block) for block in _blocks(before, after) if block)


def _blocks(before: Record, after: Record) -> Iterator[list[str]]:
    old = {label(level): level for level in before["levels"]}
    new = {label(level): level for level in after["levels"]}
    common = [name for name in old if name in new]
    if not common:
        raise ClientError(
            f"The reports share no level: one ran {', '.join(old)}, and the other {', '.join(new)}."
        )
    yield [_heading("A", before), _heading("B", after)]
    for name in common:
        yield aligned([[name.capitalize(), "A", "B", "B / A"], *_figures(old[name], new[name])])
    only_a = [f"Only A ran {name}." for name in old if name not in new]
    only_b = [f"Only B ran {name}." for name in new if name not in old]
    yield [*only_a, *only_b, *_option_warnings(before["options"], after["options"])]


def _heading(side: str, report: Record) -> str:
    text = f"{side}: {report['model']} at {report['url']}, {report['started']}"
    return "".join(filter(str.isprintable, text))


def _option_warnings(old: Record, new: Record) -> Iterator[str]:
    for option, default in _WORKLOAD.items():
        one = old.get(option, default)
        other = new.get(option, default)
        if one != other:
            yield f"Warning: --{option.replace('_', '-')} differs, {one!r} against {other!r}."
    if old.get("wording") != new.get("wording"):
        yield "Warning: --template, --system, --schema or --choices differs."


def _figures(old: Record, new: Record) -> Iterator[list[str]]:
    pairs = {title: (old.get(name), new.get(name)) for name, title in _RATES.items()}
    for name, title in TIMES.items():
        old_times = old[name] or {}
        new_times = new[name] or {}
        for statistic in ("p50", "p90"):
            pairs[f"{title}, {statistic} ms"] = (old_times.get(statistic), new_times.get(statistic))
    for title, (one, other) in pairs.items():
        if one or other:
            show = money if title.startswith("Cost") else number
            ratio = f"{other / one:.2f}" if one and other is not None else "-"
            yield [title, show(one), show(other), ratio]
    yield ["Failed", str(old["failed"]), str(new["failed"]), ""]
