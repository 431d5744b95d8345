"""Checks that what an engine sends is whole and well formed, and gives it the model's public name."""

import contextlib
from collections.abc import Iterator
from typing import Any

from engine.calls.request import Request
from utils import deltas
from utils.errors import EngineError, IncompleteStream, StokerError
from utils.routes import ENGINE_ROUTES, OTHER
from utils.sse import Event


class StreamCheck:
    """Follows a stream, to tell a finished answer from one that merely stopped."""

    def __init__(self, request: Request) -> None:
        self.events = 0
        self.usage: Any = None
        self._request = request
        self._has_choices = request.generates
        self._begun: set[int] = set()
        self._finished: set[int] = set()
        self._last_type: Any = None

    def see(self, event: Event) -> None:
        self.events += 1
        data = event.data
        if not isinstance(data, dict):
            if self._request.path in ENGINE_ROUTES:
                raise EngineError("The engine sent an event that is not a JSON object.", status=502)
            return
        if self._request.model:
            _rename_model(data, self._request.model)
        if not self._has_choices:
            self._see_typed(event)
            return
        self.usage = data.get("usage") or self.usage
        data["choices"] = data.get("choices") or []
        _check_choices(data["choices"])
        for choice in data["choices"]:
            seen = self._finished if choice.get("finish_reason") else self._begun
            seen.add(choice.get("index", 0))

    def _see_typed(self, event: Event) -> None:
        """An event of Messages or Responses, from an engine that serves those itself."""
        data = event.data
        self._last_type = data.get("type") or event.name
        for holder in (data.get("message"), data.get("response"), data):  # Messages count in two events
            if isinstance(holder, dict) and isinstance(holder.get("usage"), dict):
                self.usage = {**(self.usage or {}), **holder["usage"]}
        if self._last_type == "response.failed":
            failure = (data.get("response") or {}).get("error") or {}
            raise EngineError(str(failure.get("message") or "The response failed."))

    def require_end(self) -> None:
        if self._has_choices:
            is_whole = bool(self._finished) and self._begun <= self._finished
        else:
            last_events = ENGINE_ROUTES.get(self._request.path, OTHER).last_events
            is_whole = self._last_type in last_events if last_events else self.events > 0
        if not is_whole:
            raise IncompleteStream(
                f"The engine's stream ended early, after {self.events} events and with no finish reason."
            )


def check_reply(request: Request, reply: Any) -> None:
    if request.generates:
        _check_choices(reply["choices"])
        for choice in reply["choices"]:
            deltas.choice_text(choice)  # raises if the text cannot be read
    if request.model and isinstance(reply, dict):
        _rename_model(reply, request.model)


@contextlib.contextmanager
def blaming_the_engine(request: Request) -> Iterator[None]:
    """Around code that takes an answer apart. Python's own error is not quoted: it may hold the answer."""
    try:
        yield
    except StokerError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        message = f"The engine's answer on {request.path} has the wrong form ({type(error).__name__})."
        raise EngineError(message, status=502) from error


def _check_choices(choices: Any) -> None:
    """The stages above rely on this much of their form."""
    for choice in choices if isinstance(choices, list) else [None]:
        if type(choice) is not dict or type(choice.get("logprobs") or choice.get("delta") or {}) is not dict:
            raise EngineError("The engine sent `choices` that are not in OpenAI's form.", status=502)
        if choice.get("finish_reason") in ("error", "abort"):
            raise EngineError(f"The engine gave up on the answer (finish reason {choice['finish_reason']}).")


def _rename_model(data: dict[str, Any], model: str) -> None:
    for holder in (data, data.get("response") or data.get("message")):
        if isinstance(holder, dict) and "model" in holder:
            holder["model"] = model
