"""A request to one of the engine's routes."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from utils.errors import InvalidRequest, Unsupported
from utils.routes import CHAT, COMPLETIONS
from utils.scope import Scope

MAX_CHOICES = 128
LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict")


class Budget(NamedTuple):
    """The most tokens that a model may spend on reasoning."""

    field: str  # as the caller spelt it
    tokens: int

    def refusal(self, reason: str) -> Unsupported:
        return Unsupported(f"`{self.field}` is not supported {reason}", param=self.field.partition(".")[0])


@dataclass
class Request:
    path: str
    body: dict[str, Any] | None  # None for a GET
    stream: bool = False  # what the caller asked for
    model: str | None = None  # the name that the caller will see in the reply
    adapter: str | None = None  # the engine's name for one that is loaded on demand
    counted_model: str = ""  # the name under which its tokens are counted
    default_limit: bool = False  # `max_tokens` may be lowered to what fits the context
    scope: Scope = field(default_factory=Scope)  # of the job that is charged for it
    repeats_prompt: bool = False  # it is a further choice, whose prompt has been charged already
    names_stop: bool = False  # the last chunk must give the stop string that was hit, as `stop_reason`
    counts_only: bool = False  # only the number of the prompt's tokens is wanted
    exact_call: bool = False  # exactly one tool call is forced, and it must hold to its schema
    budget: Budget | None = None
    prompt_index: int | None = None  # its place in the caller's list of prompts
    schemas: dict[str | None, Any] = field(default_factory=dict)  # of strict tools by name, and the answer's

    @property
    def generates(self) -> bool:
        """True for chat and completions, whose replies have `choices`."""
        return self.path in (CHAT, COMPLETIONS)

    @property
    def fields(self) -> dict[str, Any]:
        return {} if self.body is None else self.body

    def copy(self) -> "Request":
        """With a body of its own. Nested values are shared, so replace them and never change them."""
        return replace(self, body=None if self.body is None else dict(self.body))


def require(name: str, holds: bool, rule: str) -> None:
    """`name` is a field, or one of its items, such as `messages[2]`."""
    if not holds:
        raise InvalidRequest(f"`{name}` is not accepted: it must be {rule}.", param=name.partition("[")[0])
