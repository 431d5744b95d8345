"""A changed request, where the engine refused what Stoker chose, or what can be said another way."""

import dataclasses
from typing import Any

from engine.backends.common import tools, turns
from engine.calls.profile import Profile
from engine.calls.request import Request
from utils.errors import ContextOverflow, StokerError, TemplateRefusal, ToolSchemaRefusal
from utils.routes import CHAT, ENGINE_ROUTES


def second_try(request: Request, error: StokerError, profile: Profile) -> Request | None:
    """None if the refusal stands. No token has been generated yet, so a try costs the engine little."""
    body = request.fields

    def changed(**fields: Any) -> Request:
        return dataclasses.replace(request, body={**body, **fields})

    if (
        isinstance(error, ContextOverflow)
        and request.default_limit
        and (error.room is None or error.room > 0)
    ):
        return dataclasses.replace(changed(max_tokens=error.room), default_limit=False)
    if error.status == 404 and request.path in ENGINE_ROUTES and len(profile.models) == 1:
        (only,) = profile.models.values()
        return changed(model=only) if body.get("model") != only else None
    if request.path != CHAT or not isinstance(error, TemplateRefusal | ToolSchemaRefusal):
        return None
    variables = body.get("chat_template_kwargs") or {}
    if "effort" in error.message and "reasoning_effort" in variables:  # the template has other levels
        return changed(chat_template_kwargs={k: v for k, v in variables.items() if k != "reasoning_effort"})
    if isinstance(error, TemplateRefusal):
        for step, restate in list(enumerate(turns.RESTATEMENTS, 1))[request.restated :]:
            if (messages := restate(turns.tidied(body["messages"], None))) != body["messages"]:
                return dataclasses.replace(changed(messages=messages), restated=step)
    if body.get("tools") and not request.is_loosened:  # templates trip over schemas too
        return dataclasses.replace(changed(tools=tools.loosened(body["tools"])), is_loosened=True)
    return None
