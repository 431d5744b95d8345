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
        if len(choices := list(dict.fromkeys(choices))) < 2:
            raise ValueError("it must list two labels or more, with commas between")
        return choices

    @field_validator("template")
    @classmethod
    def _template_text(cls, given: str) -> str:
        text = read_small(Path(given[1:]), "--template").strip() if given.startswith("@") else given
        Template(text)
        return text

    @field_validator("answer_schema", mode="before")
    @classmethod
    def _schema_value(cls, given: Any) -> Any:
        return read_schema(
            read_small(Path(given), "--schema") if isinstance(given, str | os.PathLike) else given
        )

    def model_post_init(self, _: Any) -> None:
        for one, other in (
            ("answer_schema", "choices"),
            ("template", "column"),
            ("embed", "answer_schema"),
            ("embed", "choices"),
        ):
            if getattr(self, one) not in (None, False) and getattr(self, other) is not None:
                raise ClientError(f"Give --{one} or --{other}, not both.".replace("answer_", ""))
        self.chat = self.chat or bool(self.system or self.answer_format.response_format)

    @functools.cached_property
    def answer_format(self) -> AnswerFormat:
        return AnswerFormat(self.answer_schema, self.choices)

    def reading(self) -> Reading:
        """With a template every column is data, so one that is called `system` has to be asked for."""
        system = self.system_column or ("none" if self.template else "system")
        template = Template(self.template) if self.template else None
        return Reading(
            self.column, template, self.id_column, None if system.lower() == "none" else system, self.embed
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
        """The row's request, and apart from it the limit on its tokens that this run adds, if it adds one."""
        body = row.body(self.defaults(with_limit=False), self.chat, self.system)
        if self.model:  # a file made for OpenAI's batch API names OpenAI's models
            body["model"] = self.model
        if row.embeds or any(name in body for name in _LIMITS):
            return body, None
        return body, self.max_tokens or (DEFAULT_MAX_TOKENS if "prompt" in body else None)

    def digest(self, rows_name_models: bool, *, with_limit: bool = True) -> str:
        """Part of the stored format: an option added later may count only when it is set."""
        reading = {"format": self.format, "column": self.column, "encoding": self.encoding}
        decisive = {"body": self.defaults(with_limit=with_limit), "chat": self.chat, "system": self.system}
        decisive |= {"template": self.template, "system_column": self.system_column, "embed": self.embed}
        decisive["order"] = self.answer_schema and json.dumps(self.answer_schema)  # fields are written in it
        decisive |= {**reading, "overrules_rows": rows_name_models and self.model}
        return short_hash({name: value for name, value in decisive.items() if value})


def short_hash(value: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]
