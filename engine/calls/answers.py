"""Checks what an engine sends back, fills in what clients expect of it, and counts its tokens."""

from typing import Any

from engine.calls.profile import Profile
from engine.calls.request import Request
from utils.errors import EngineError, IncompleteStream
from utils.routes import ENGINE_ROUTES, OTHER
from utils.sse import Event


class Progress:
    """Follows a stream to tell a finished answer from one that merely stopped."""

    def __init__(self, request: Request) -> None:
        self.events = 0
        self.usage: Any = None
        self._request, self._generates = request, request.generates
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
        if self._generates:
            self.usage = data.get("usage") or self.usage
            data["choices"] = data.get("choices") or []
            for choice in checked_choices(data["choices"]):
                (self._finished if choice.get("finish_reason") else self._begun).add(choice.get("index", 0))
            return
        self._last_type = data.get("type") or event.name
        for holder in (data.get("message"), data.get("response"), data):  # Messages count in two events
            if isinstance(holder, dict) and isinstance(holder.get("usage"), dict):
                self.usage = {**(self.usage or {}), **holder["usage"]}
        if self._last_type == "response.failed":
            failure = (data.get("response") or {}).get("error") or {}
            raise EngineError(str(failure.get("message") or "The response failed."))

    def check(self) -> None:
        if self._generates:
            complete = bool(self._finished) and self._begun <= self._finished
        else:
            last = ENGINE_ROUTES.get(self._request.path, OTHER).last_events
            complete = self._last_type in last if last else self.events > 0
        if not complete:
            raise IncompleteStream(
                f"The engine's stream ended early, after {self.events} events and with no finish reason."
            )


def checked_choices(choices: Any) -> Any:
    """The choices, if the layers above can rely on their form."""
    for choice in choices if isinstance(choices, list) else [None]:
        if type(choice) is not dict or type(choice.get("logprobs") or choice.get("delta") or {}) is not dict:
            raise EngineError("The engine sent `choices` that are not in OpenAI's form.", status=502)
        if choice.get("finish_reason") in ("error", "abort"):
            raise EngineError(f"The engine gave up on the answer (finish reason {choice['finish_reason']}).")
    return choices


def rename_model(data: Any, model: str | None) -> None:
    if model and isinstance(data, dict):
        inner = data.get("response") or data.get("message")
        for holder in (data, inner):
            if isinstance(holder, dict) and "model" in holder:
                holder["model"] = model


def count_tokens(request: Request, profile: Profile, usage: Any, events: int) -> None:
    """Add to the job's token counts. With no usage, events are the best estimate there is."""
    counts = usage if isinstance(usage, dict) else {}
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    prompt = counts.get("prompt_tokens") or sum(counts.get(name) or 0 for name in names)
    completion = counts.get("completion_tokens", counts.get("output_tokens"))
    request.scope.estimated |= bool(events) and completion is None
    model = request.model or profile.served or ""
    request.scope.count(
        model, 0 if request.repeats_prompt else prompt, events if completion is None else completion
    )


def completed(reply: Any) -> Any:
    """With the fields that OpenAI always sends, and strict clients require."""
    for choice in reply["choices"]:
        choice.setdefault("logprobs", None)
        choice["message"].setdefault("refusal", None)
        name_thoughts_twice(choice["message"])
    return reply


def name_thoughts_twice(said: dict[str, Any]) -> None:
    """Clients read one name or the other, by the engine that they were written for."""
    if thought := said.get("reasoning_content") or said.get("reasoning"):
        said["reasoning"] = said["reasoning_content"] = thought
