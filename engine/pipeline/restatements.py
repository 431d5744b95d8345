"""Says a request in another way, where the engine has refused it before generating anything."""

import dataclasses
from typing import Any

from engine.backends.common import tools, turns
from engine.calls.profile import Profile
from engine.calls.request import Request
from utils.errors import ContextOverflow, StokerError, TemplateRefusal, ToolSchemaRefusal
from utils.routes import CHAT, ENGINE_ROUTES


class Restatements:
    """For one request. No way is tried twice, so the attempts come to an end."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._ways_with_turns = iter(turns.RESTATEMENTS)
        self._has_lowered_limit = False
        self._has_loosened_tools = False

    def after(self, error: StokerError, request: Request) -> Request | None:
        """None if the refusal stands."""
        changes = self._changes(error, request)
        return dataclasses.replace(request, body=request.fields | changes) if changes else None

    def _changes(self, error: StokerError, request: Request) -> dict[str, Any] | None:
        body = request.fields
        if isinstance(error, ContextOverflow) and request.default_limit:
            return self._lower_limit(error)
        if error.status == 404 and request.path in ENGINE_ROUTES:
            return self._name_the_only_model(body)
        if request.path != CHAT:
            return None
        if isinstance(error, TemplateRefusal):  # a template may trip over a tool's schema too
            return _drop_effort(error, body) or self._restate_turns(body) or self._loosen_tools(body)
        if isinstance(error, ToolSchemaRefusal):
            return _drop_effort(error, body) or self._loosen_tools(body)
        return None

    def _lower_limit(self, error: ContextOverflow) -> dict[str, Any] | None:
        """Stoker chose this limit, so it must not be what fails the request."""
        if self._has_lowered_limit or (error.room is not None and error.room <= 0):
            return None
        self._has_lowered_limit = True
        return {"max_tokens": error.room}

    def _name_the_only_model(self, body: dict[str, Any]) -> dict[str, Any] | None:
        names = list(self._profile.models.values())
        return {"model": names[0]} if len(names) == 1 and body.get("model") != names[0] else None

    def _restate_turns(self, body: dict[str, Any]) -> dict[str, Any] | None:
        for restate in self._ways_with_turns:
            messages = restate(turns.tidied(body["messages"], None))
            if messages != body["messages"]:
                return {"messages": messages}
        return None

    def _loosen_tools(self, body: dict[str, Any]) -> dict[str, Any] | None:
        if self._has_loosened_tools or not body.get("tools"):
            return None
        self._has_loosened_tools = True
        return {"tools": tools.loosened(body["tools"])}


def _drop_effort(error: StokerError, body: dict[str, Any]) -> dict[str, Any] | None:
    """For a template that has other levels of reasoning effort than OpenAI's."""
    variables = dict(body.get("chat_template_kwargs") or {})
    if "effort" not in error.message or "reasoning_effort" not in variables:
        return None
    del variables["reasoning_effort"]
    return {"chat_template_kwargs": variables}
