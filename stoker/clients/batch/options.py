"""What to ask for each row, and how."""

import dataclasses
import json
from typing import Annotated, Any

from pydantic import Field, field_validator

from stoker.clients.inputs.rows import MAX_N, Reading, Row
from stoker.clients.options import MAX_CONCURRENCY, Concurrency, Options, as_list, short_hash
from stoker.clients.transport import Body

# Servers stop a text completion at 16 tokens unless told otherwise.
DEFAULT_MAX_TOKENS = 1024
DEFAULT_CONCURRENCY = 16

_LIMITS = ("max_tokens", "max_completion_tokens")


class BatchOptions(Options):
    concurrency: Concurrency | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    stop: list[str] = Field(default_factory=list)
    id_column: str | None = None
    batch_size: int = Field(32, ge=1, le=2048)
    limit: int | None = Field(None, ge=1)
    dry_run: bool = False
    keep_going: bool = False
    openai_batch: bool = False
    price_per_million: list[Annotated[float, Field(ge=0)]] | None = Field(None, min_length=1, max_length=2)

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("price_per_million", mode="before")
    @classmethod
    def _prices(cls, value: Any) -> Any:
        return as_list(value)

    def reading(self) -> Reading:
        return dataclasses.replace(super().reading(), id_column=self.id_column)

    def in_flight(self, slots: int | None) -> int:
        """With a few more requests than slots, the next is already there when a slot comes free."""
        if self.concurrency:
            return self.concurrency
        return min(slots + max(2, slots // 4), MAX_CONCURRENCY) if slots else DEFAULT_CONCURRENCY

    def cost_of_tokens(self, prompt_tokens: int, completion_tokens: int) -> float | None:
        if not self.price_per_million:
            return None
        input_price = self.price_per_million[0]
        output_price = self.price_per_million[-1]  # the same, if only one is given
        return (input_price * prompt_tokens + output_price * completion_tokens) / 1e6

    def defaults(self, *, with_limit: bool = True) -> Body:
        """What goes into the request of a row that does not say otherwise."""
        given = {
            "n": self.n if self.n > 1 else None,
            "max_tokens": self.max_tokens if with_limit else None,
            "temperature": self.temperature,
            "stop": self.stop or None,
            "response_format": self.answer_format.response_format,
        }
        return {**{name: value for name, value in given.items() if value is not None}, **self.extra_body}

    def request(self, row: Row) -> tuple[Body, int | None]:
        """The row's request, and the `max_tokens` to add to it: None if it needs none or has its own."""
        body = row.body(self.defaults(with_limit=False), self.chat, self.system)
        if self.model:  # a file made for OpenAI's batch API names OpenAI's models
            body["model"] = self.model
        if row.embeds or any(name in body for name in _LIMITS):
            return body, None
        default_limit = DEFAULT_MAX_TOKENS if "prompt" in body else None
        return body, self.max_tokens or default_limit

    def digest(self, rows_name_models: bool, *, with_limit: bool = True) -> str:
        """A hash of the options that shape requests. It is stored, so an option counts only when set."""
        decisive = {
            "body": self.defaults(with_limit=with_limit),
            "chat": self.chat,
            "system": self.system,
            "template": self.template,
            "system_column": self.system_column,
            "embed": self.embed,
            # The hash sorts keys, but the model writes a schema's fields in their order.
            "order": json.dumps(self.answer_schema) if self.answer_schema else None,
            "format": self.format,
            "column": self.column,
            "encoding": self.encoding,
            "overrules_rows": self.model if rows_name_models else None,
        }
        return short_hash({name: value for name, value in decisive.items() if value})

    def digests_by_option(self, rows_name_models: bool) -> dict[str, str]:
        """A short hash of each option in `digest` that is set, by which a refusal names what has changed."""
        given = {
            "template": self.template,
            "schema": json.dumps(self.answer_schema) if self.answer_schema else None,
            "choices": self.choices,
            "system": self.system,
            "system-column": self.system_column,
            "chat": self.chat or None,
            "embed": self.embed or None,
            "n": self.n if self.n > 1 else None,
            "temperature": self.temperature,
            "stop": self.stop or None,
            "extra-body": self.extra_body or None,
            "format": self.format,
            "column": self.column,
            "encoding": self.encoding,
            "model": self.model if rows_name_models else None,
        }
        return {name: short_hash(value, 6) for name, value in given.items() if value is not None}
