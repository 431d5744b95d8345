"""What is read from a payload before its signature is checked: cheap, and it never raises."""

from typing import Any

from engine.calls.request import COUNT_TOKENS, EMBEDDINGS, MODELS, RESPONSES, ROUTES, TOKENIZE
from stoker.dialects import spoken
from stoker.platforms.vast.settings import VastSettings

_OWN_CONTENT = ("prompt", "messages", "inputs", "query", "content")
_LIMITS = ("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens", "n_predict")
_NO_GENERATION = (MODELS, COUNT_TOKENS, TOKENIZE, spoken.INFO)


def unwrap(route: str, payload: dict[str, Any]) -> dict[str, Any]:
    """The body inside `{"input": {...}}`, joined by the keys beside it; else the payload as it is."""
    inner = payload.get("input")
    if not isinstance(inner, dict) or route not in (*ROUTES, *spoken.ROUTES):
        return payload
    takes_input = route in (EMBEDDINGS, RESPONSES)
    if any(name in payload for name in _OWN_CONTENT) or (takes_input and "input" not in inner):
        return payload
    return {name: value for name, value in payload.items() if name != "input"} | inner


def workload(route: str, body: dict[str, Any], settings: VastSettings) -> int:
    """The tokens asked for. Capped, or one request for a million would have everyone else refused."""
    if route in _NO_GENERATION:
        return 1
    parameters = body.get("parameters")
    fields = body | parameters if isinstance(parameters, dict) else body
    tokens = _first_count(fields, *_LIMITS) or settings.vast_default_workload
    answers = _first_count(fields, "n", "best_of") or 1
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):  # token ids are one prompt
        answers *= len(prompt)
    return min(tokens * answers, settings.vast_max_workload)


def _first_count(fields: dict[str, Any], *names: str) -> int | None:
    return next((value for name in names if type(value := fields.get(name)) is int and value > 0), None)
