"""What a run came to."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker.clients.batch.options import BatchOptions
from stoker.clients.batch.results import is_cut, stamped_lines


@dataclass
class BatchSummary:
    """Rows are counted over the whole results file; tokens, time and cost are this run's own."""

    rows: int = 0
    failed: int = 0
    cut_by_length: int = 0
    lowered: int = 0
    resumed: int = 0  # answered by an earlier run
    prompt_tokens: int = field(default=0, compare=False)
    completion_tokens: int = field(default=0, compare=False)
    seconds: float = field(default=0, compare=False)
    cost: float | None = field(default=None, compare=False)
    requests: list[dict[str, Any]] = field(default_factory=list, compare=False, repr=False)  # of a dry run

    def __str__(self) -> str:
        text = f"{self.rows:,} rows: {self.rows - self.failed:,} answered, {self.failed:,} failed, "
        text += f"{self.cut_by_length:,} cut by length"
        text += f", {self.lowered:,} with max_tokens lowered" if self.lowered else ""
        return text + (f" ({self.resumed:,} kept from an earlier run)." if self.resumed else ".")

    def spending(self) -> str:
        text = f"This run: {self.prompt_tokens:,} tokens in, {self.completion_tokens:,} out"
        text += f", {self.seconds:,.1f} s"
        if self.cost is None:
            return f"{text}."
        return f"{text}, cost {self.cost:,.2f}." if self.cost >= 1 else f"{text}, cost {self.cost:.6f}."

    def count(self, usage: dict[str, Any] | None) -> None:
        for name in ("prompt_tokens", "completion_tokens"):
            if isinstance(tokens := (usage or {}).get(name), int):
                setattr(self, name, getattr(self, name) + tokens)

    def finish(self, results: Path, seconds: float, options: BatchOptions) -> None:
        for _, result in stamped_lines(results):
            self.rows += 1
            self.failed += "error" in result
            self.cut_by_length += is_cut(result)
            self.lowered += "lowered_max_tokens" in result
        self.seconds, hourly, prices = seconds, options.price_per_hour, options.price_per_million
        if hourly is not None or prices:
            by_token = prices[0] * self.prompt_tokens + prices[-1] * self.completion_tokens if prices else 0
            self.cost = (hourly or 0) * seconds / 3600 + by_token / 1e6
