"""The counts and the cost of a run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker.clients.batch.estimate import Estimate, amount
from stoker.clients.batch.options import BatchOptions
from stoker.clients.batch.results import is_cut
from stoker.clients.batch.stamps import stamped_lines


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
    estimate: Estimate | None = field(default=None, compare=False, repr=False)  # likewise

    def __str__(self) -> str:
        text = f"{self.rows:,} rows: {self.rows - self.failed:,} answered, {self.failed:,} failed, "
        text += f"{self.cut_by_length:,} cut by length"
        if self.lowered:
            text += f", {self.lowered:,} with max_tokens lowered"
        if self.resumed:
            text += f" ({self.resumed:,} kept from an earlier run)"
        return f"{text}."

    def spending(self) -> str:
        text = f"This run: {self.prompt_tokens:,} tokens in, {self.completion_tokens:,} out"
        text += f", {self.seconds:,.1f} s"
        if self.cost is not None:
            text += f", cost {amount(self.cost)}"
        return f"{text}."

    def count(self, usage: dict[str, Any] | None) -> None:
        usage = usage or {}
        if isinstance(usage.get("prompt_tokens"), int):
            self.prompt_tokens += usage["prompt_tokens"]
        if isinstance(usage.get("completion_tokens"), int):
            self.completion_tokens += usage["completion_tokens"]

    def finish(self, results: Path, seconds: float, options: BatchOptions) -> None:
        for _, result in stamped_lines(results):
            self.rows += 1
            self.failed += "error" in result
            self.cut_by_length += is_cut(result)
            self.lowered += "lowered_max_tokens" in result
        self.seconds = seconds
        costs = []
        if options.price_per_hour is not None:
            costs.append(options.price_per_hour * seconds / 3600)
        of_tokens = options.cost_of_tokens(self.prompt_tokens, self.completion_tokens)
        if of_tokens is not None:
            costs.append(of_tokens)
        self.cost = sum(costs) if costs else None
