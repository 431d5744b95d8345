"""What is read from a payload before its signature is checked: cheap, and it never raises."""

from typing import Any

from engine.calls.request import LIMITS
from stoker.platforms.vast.settings import VastSettings
from utils.routes import OTHER, ROUTES

_OWN_CONTENT = ("prompt", "messages", "inputs", "query", "content")


def unwrap(route: str, payload: dict[str, Any]) -> dict[str, Any]:
    """The body inside `{"input": {...}}`, joined by the keys beside it; else the payload as it is."""
    inner = payload.get("input")
    if not isinstance(inner, dict) or route not in ROUTES:
        return payload
    if any(name in payload for name in _OWN_CONTENT) or (ROUTES[route].takes_input and "input" not in inner):
        return payload
    return {name: value for name, value in payload.items() if name != "input"} | inner


def workload(route: str, body: dict[str, Any], settings: VastSettings) -> int:
    """The tokens asked for. It is capped, or one huge request would get all others a 429."""
    if not ROUTES.get(route, OTHER).runs_model:
        return 1
    parameters = body.get("parameters")
    fields = body | parameters if isinstance(parameters, dict) else body
    tokens = _first_count(fields, *LIMITS, "max_new_tokens") or settings.vast_default_workload
    answers = _first_count(fields, "n", "best_of") or 1
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):  # token ids are one prompt
        answers *= len(prompt)
    return min(tokens * answers, settings.vast_max_workload)


def _first_count(fields: dict[str, Any], *names: str) -> int | None:
    for name in names:
        value = fields.get(name)
        if type(value) is int and value > 0:
            return value
    return None
