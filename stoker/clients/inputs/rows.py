"""One row of an input file, and the request that it stands for."""

from dataclasses import dataclass, field
from typing import Any

from stoker.clients.inputs.cells import root_of
from stoker.clients.inputs.template import Template

MAX_N = 1024
MAX_ROW_CHARS = 10_000_000
TOO_LONG = f"it is longer than {MAX_ROW_CHARS:,} characters"

CONVERSATION_COLUMNS = ("messages", "conversations")
WHOLE_NUMBERS = ("n", "max_tokens", "max_completion_tokens", "seed", "top_k")
REAL_NUMBERS = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)

_NOT_FOR_EMBEDDINGS = {*WHOLE_NUMBERS, *REAL_NUMBERS, "stop", "response_format"}


@dataclass(frozen=True)
class Reading:
    """Which of a row's columns or keys mean what."""

    column: str | None = None
    template: Template | None = None
    id_column: str | None = None
    system_column: str | None = "system"
    embeds: bool = False
    sheet: str | None = None  # a workbook's, by its name or its number from 1

    @property
    def wanted(self) -> list[str]:
        """A table's header must have one of these, the first being the best."""
        if self.template:
            first = self.template.fields[0]
            return [first, root_of(first)]
        if self.column:
            return [self.column]
        return ["prompt", "prompts", "input", "text"] if self.embeds else ["prompt", "prompts"]

    @property
    def prompt_columns(self) -> list[str]:
        """With no template, a row's prompt is in the first of these that its table has."""
        return self.wanted if self.column else [*self.wanted, *CONVERSATION_COLUMNS]

    @property
    def known_columns(self) -> list[str]:
        """The names that mean something to this run. A line that has two of them is a header."""
        prompts = self.template.fields if self.template else self.wanted[:1]
        others = (self.id_column or "id", "custom_id", self.system_column)
        return [*prompts, *filter(None, others)]


@dataclass
class Row:
    index: int  # the place among the file's rows, from 0. Blank lines are not rows
    line: int
    id: str | int | float
    problem: str | None = None
    content: str | list[Any] = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    system: str | None = None
    chat: bool | None = None  # whether the row itself asks for chat; None leaves that to the options
    embeds: bool = False
    record: dict[str, Any] = field(default_factory=dict)  # the row as the file has it

    def body(self, defaults: dict[str, Any], chat: bool, system: str | None = None) -> dict[str, Any]:
        """The OpenAI request. What the row says wins over the arguments."""
        body = {**defaults, **self.parameters}
        if self.embeds:
            body = {name: value for name, value in body.items() if name not in _NOT_FOR_EMBEDDINGS}
            return {**body, "input": self.content}
        if "max_completion_tokens" in body and "max_tokens" not in self.parameters:
            body.pop("max_tokens", None)
        system = self.system or system
        is_chat = self.chat
        if is_chat is None:
            is_chat = chat or bool(system)
        if is_chat:
            return {**body, "messages": self._messages(system)}
        return {**body, "prompt": self.content}

    def _messages(self, system: str | None) -> list[Any]:
        messages = self.content
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if system and not any(message.get("role") in ("system", "developer") for message in messages):
            return [{"role": "system", "content": system}, *messages]
        return messages
