"""What to measure."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from stoker.clients.dialects.openai_style import route_of
from stoker.clients.options import MAX_CONCURRENCY, Concurrency, Options, short_hash

DEFAULT_CONCURRENCY = [1, 8, 32]
MAX_REQUESTS = 100_000


class BenchOptions(Options):
    concurrency: list[Concurrency] = Field(default_factory=list)
    rate: list[Annotated[float, Field(ge=0.001, le=10_000)]] = Field(default_factory=list)
    requests: int | None = Field(None, ge=1, le=MAX_REQUESTS)
    warmup: int = Field(1, ge=0, le=MAX_REQUESTS)
    input_tokens: int = Field(256, ge=1, le=2_000_000)
    output_tokens: int = Field(128, ge=1)
    shared_prefix_tokens: int = Field(0, ge=0, le=2_000_000)
    prefixes: int = Field(1, ge=1, le=MAX_REQUESTS)
    length_spread: float = Field(0, ge=0, lt=1)
    batch_size: int = Field(1, ge=1, le=2048)
    prompts: Path | None = None
    seed: int = Field(0, ge=0, lt=2**63)
    ignore_eos: bool = False
    best_of: int | None = Field(None, ge=1)
    logprobs: int | None = Field(None, ge=0)
    max_ttft_ms: float | None = Field(None, gt=0)
    max_tpot_ms: float | None = Field(None, gt=0)
    json_file: Path | None = Field(None, alias="json", exclude=True)
    plot: Path | None = Field(None, exclude=True)

    @field_validator("concurrency", "rate", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        if isinstance(value, str):
            return value.replace(",", " ").split() or [value]
        return [value] if isinstance(value, int | float) else value

    def for_report(self) -> dict[str, Any]:
        """A hash stands for the options that hold a prompt's text, so that a comparison sees a change."""
        wording = [self.template, self.system, self.answer_schema, self.choices]
        return {**self.model_dump(mode="json"), "wording": short_hash(wording) if any(wording) else None}

    def levels(self, slots: int | None) -> list[tuple[int | None, float | None]]:
        """Each level's concurrency or rate. Beyond an engine's slots, a level would only measure waiting."""
        if self.rate:
            return [(None, rate) for rate in self.rate]
        default = DEFAULT_CONCURRENCY
        if slots:
            most = min(slots, MAX_CONCURRENCY)
            default = sorted({max(1, count) for count in (1, most // 4, most // 2, most)})
        return [(concurrency, None) for concurrency in self.concurrency or default]

    def total(self, slots: int | None) -> int:
        """The requests of a whole run."""
        return 1 + self.warmup + sum(self.count(*level) for level in self.levels(slots))

    def count(self, concurrency: int | None, rate: float | None) -> int:
        """The requests of one level: unless given, four rounds, or half a minute of arrivals."""
        if self.requests:
            return self.requests
        wanted = round(30 * rate) if rate else 4 * (concurrency or 0)
        return min(max(16, wanted), MAX_REQUESTS)

    def finish(self, body: dict[str, Any]) -> dict[str, Any]:
        """Add what every measured request carries."""
        if self.model:
            body = {**body, "model": self.model}
        if route_of(body) == "/embeddings":
            return {**body, **self.extra_body}
        body = {**body, "stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
        if self.ignore_eos:
            body["ignore_eos"] = True
        if self.best_of is not None:
            body["best_of"] = self.best_of
        if self.logprobs is not None and "messages" in body:
            body.update(logprobs=True, top_logprobs=self.logprobs)
        elif self.logprobs is not None:
            body["logprobs"] = self.logprobs
        return {**body, **self.extra_body}
