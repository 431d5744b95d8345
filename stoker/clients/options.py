"""The options that `bench` and `batch` share, checked once for the commands and the Python APIs alike."""

import codecs
import functools
import hashlib
import json
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from stoker.clients.answer_format import AnswerFormat, read_schema
from stoker.clients.client import DEFAULT_RETRIES, DEFAULT_TIMEOUT_S
from stoker.clients.errors import ClientError
from stoker.clients.inputs.encoding import read_small
from stoker.clients.inputs.fields import with_known_keys
from stoker.clients.inputs.rows import Reading
from stoker.clients.inputs.source import Input, Source, open_source
from stoker.clients.inputs.template import Template
from stoker.clients.inputs.text_file import Format, TextFile
from stoker.clients.labels import Labels
from stoker.clients.target import Dialect

MAX_CONCURRENCY = 4096

_EXCLUSIVE_FLAGS = (("schema", "choices"), ("template", "column"), ("embed", "schema"), ("embed", "choices"))

Concurrency = Annotated[int, Field(ge=1, le=MAX_CONCURRENCY)]

T = TypeVar("T", bound="Options")


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    api_key: str | None = Field(None, exclude=True, repr=False)
    model: str | None = None
    dialect: Dialect | None = None
    timeout: float = Field(DEFAULT_TIMEOUT_S, gt=0)
    retries: int = Field(DEFAULT_RETRIES, ge=0, le=100)
    chat: bool = False
    extra_body: dict[str, Any] = {}
    format: Format | None = None
    column: str | None = None
    encoding: str | None = None
    embed: bool = False
    sheet: str | None = None
    system_column: str | None = None
    price_per_hour: float | None = Field(None, ge=0)
    progress: bool = Field(True, exclude=True)
    # A benchmark's report holds the options, but no part of a prompt.
    template: str | None = Field(None, exclude=True)
    system: str | None = Field(None, exclude=True)
    answer_schema: dict[str, Any] | None = Field(None, alias="schema", exclude=True)
    choices: list[str] | None = Field(None, exclude=True)

    @field_validator("extra_body", mode="before")
    @classmethod
    def _json_object(cls, value: Any) -> Any:
        try:
            value = orjson.loads(value if isinstance(value, str) else orjson.dumps(value))
        except (ValueError, TypeError):
            value = None
        if not isinstance(value, dict):
            raise ValueError('it must be a JSON object, such as {"top_p": 0.9}')
        value = with_known_keys(value)
        for key in ("messages", "prompt", "stream"):
            if key in value:
                raise ValueError(f"it cannot set `{key}`")
        return value

    @field_validator("dialect", "format", mode="before")
    @classmethod
    def _in_lower_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("sheet", mode="before")
    @classmethod
    def _number_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, int) else value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError("it must name a text encoding, such as cp1251 or shift_jis") from None
        return codecs.lookup(name).name if name else name

    @field_validator("choices", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        return as_list(value)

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

    @classmethod
    def read(cls: type[T], given: dict[str, Any]) -> T:
        """None stands for an option that was not given."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as failure:
            error = failure.errors()[0]
            reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
            if error["type"] == "extra_forbidden":
                reason = "there is no such option"
            name, *place = error["loc"]
            subject = f"--{name}".replace("_", "-")
            if place and isinstance(place[0], int):
                subject = f"Item {place[0] + 1} of {subject}, {str(error['input'])[:40]!r},"
            raise ClientError(f"{subject} is not accepted: {reason}.") from None

    @functools.cached_property
    def answer_format(self) -> AnswerFormat:
        return AnswerFormat(self.answer_schema, self.choices)

    @functools.cached_property
    def labels(self) -> Labels | None:
        in_object = self.answer_format.response_format
        return Labels(self.choices, in_object) if self.choices and in_object else None

    def reading(self) -> Reading:
        """With a template every column is data, so one that is called `system` has to be asked for."""
        system = self.system_column or ("none" if self.template else "system")
        return Reading(
            column=self.column,
            template=Template(self.template) if self.template else None,
            system_column=None if system.lower() == "none" else system,
            embeds=self.embed,
            sheet=self.sheet,
        )

    def open(self, given: Input, text_reader: type[TextFile] = TextFile) -> AbstractContextManager[Source]:
        return open_source(given, self.reading(), self.format, self.encoding, text_reader)


def as_list(value: Any) -> Any:
    """The items of a text with commas, or a lone number in a list."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def short_hash(value: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]
