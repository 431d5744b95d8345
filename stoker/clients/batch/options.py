"""What to ask for each row, and how."""

import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from stoker.clients.batch.answers import AnswerFormat, read_schema
from stoker.clients.errors import ClientError
from stoker.clients.inputs.encoding import read_small
from stoker.clients.inputs.rows import MAX_N, Reading, Row
from stoker.clients.inputs.template import Template
from stoker.clients.options import Concurrency, Options
from stoker.clients.transport import Body

# Servers stop a text completion at 16 tokens unless told otherwise.
DEFAULT_MAX_TOKENS = 1024

_LIMITS = ("max_tokens", "max_completion_tokens")
_EXCLUSIVE_FLAGS = (("schema", "choices"), ("template", "column"), ("embed", "schema"), ("embed", "choices"))


class BatchOptions(Options):
    concurrency: Concurrency = 16
    system: str | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    stop: list[str] = Field(default_factory=list)
    template: str | None = None
    id_column: str | None = None
    system_column: str | None = None
    answer_schema: dict[str, Any] | None = Field(None, alias="schema")
    choices: list[str] | None = None
    batch_size: int = Field(32, ge=1, le=2048)
    limit: int | None = Field(None, ge=1)
    dry_run: bool = False
    keep_going: bool = False
    openai_batch: bool = False
    price_per_hour: float | None = Field(None, ge=0)
    price_per_million: list[Annotated[float, Field(ge=0)]] | None = Field(None, min_length=1, max_length=2)

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("choices", "price_per_million", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [part.strip() for part in value.split(",") if part.strip()]
        return [value] if isinstance(value, int | float) else value

    @field_validator("choices")
    @classmethod
    def _several(cls, choices: list[str]) -> list[str]:
        labels = list(dict.fromkeys(choices))
        if len(labels) < 2:
            raise ValueError("it must list two labels or more, with commas between")
        return labels

    @field_validator("template")
    @classmethod
    def _template_text(cls, given: str) -> str:
        text = read_small(Path(given[1:]), "--template").strip() if given.startswith("@") else given
        Template(text)
        return text

    @field_validator("answer_schema", mode="before")
    @classmethod
    def _schema_value(cls, given: Any) -> Any:
        if isinstance(given, str | os.PathLike):
            given = read_small(Path(given), "--schema")
        return read_schema(given)

    def model_post_init(self, _: Any) -> None:
        given = {
            "schema": self.answer_schema is not None,
            "choices": self.choices is not None,
            "template": self.template is not None,
            "column": self.column is not None,
            "embed": self.embed,
        }
        for one, other in _EXCLUSIVE_FLAGS:
            if given[one] and given[other]:
                raise ClientError(f"Give --{one} or --{other}, not both.")
        self.chat = self.chat or bool(self.system or self.answer_format.response_format)

    @functools.cached_property
    def answer_format(self) -> AnswerFormat:
        return AnswerFormat(self.answer_schema, self.choices)

    def reading(self) -> Reading:
        """With a template every column is data, so one that is called `system` has to be asked for."""
        system = self.system_column or ("none" if self.template else "system")
        return Reading(
            column=self.column,
            template=Template(self.template) if self.template else None,
            id_column=self.id_column,
            system_column=None if system.lower() == "none" else system,
            embeds=self.embed,
        )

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


def short_hash(value: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]
