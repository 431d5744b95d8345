"""The options that `bench` and `batch` share, checked once for the commands and the Python APIs alike."""

import codecs
from contextlib import AbstractContextManager
from typing import Annotated, Any, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from stoker.clients.client import DEFAULT_RETRIES, DEFAULT_TIMEOUT_S, Client
from stoker.clients.dialects.generate import NO_CHAT
from stoker.clients.errors import ClientError
from stoker.clients.inputs.fields import with_known_keys
from stoker.clients.inputs.rows import Reading
from stoker.clients.inputs.source import Input, Source, open_source
from stoker.clients.inputs.text_file import Format, TextFile
from stoker.clients.target import Dialect

MAX_CONCURRENCY = 4096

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
    progress: bool = Field(True, exclude=True)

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

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError("it must name a text encoding, such as cp1251 or shift_jis") from None
        return codecs.lookup(name).name if name else name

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

    def reading(self) -> Reading:
        return Reading(self.column, embeds=self.embed)

    def open(self, given: Input, text_reader: type[TextFile] = TextFile) -> AbstractContextManager[Source]:
        return open_source(given, self.reading(), self.format, self.encoding, text_reader)

    def client(self, url: str, *, keep_jobs: bool = False) -> Client:
        """A client for these options. A URL that ends in the route of `chat` or `embed` turns that on."""
        client = Client(
            url,
            api_key=self.api_key,
            model=self.model or self.extra_body.get("model"),
            dialect=self.dialect,
            timeout=self.timeout,
            retries=self.retries,
            keep_jobs=keep_jobs,
        )
        self.chat = self.chat or client.target.chat
        self.embed = self.embed or client.target.embeds
        if self.chat and not client.takes_chat:
            raise ClientError(NO_CHAT)
        if self.embed and (self.chat or not client.takes_chat):
            raise ClientError(
                "--embed goes with neither chat nor a /generate endpoint: use the server's /v1 URL."
            )
        return client
