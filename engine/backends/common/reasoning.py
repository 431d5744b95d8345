"""How much a model may reason, in the spellings of OpenAI, Anthropic, OpenRouter, vLLM and llama.cpp."""

import contextlib
from typing import Any

from engine.calls.request import Budget, Request, require
from utils.errors import InvalidRequest
from utils.routes import CHAT
from utils.sse import Events

_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # templates know three levels
_BUDGETS = (
    "thinking_token_budget",  # vLLM
    "thinking_budget_tokens",  # llama.cpp
    "reasoning_budget_tokens",  # llama.cpp
    "reasoning_budget",  # llama.cpp's flag
    "thinking_budget",  # Qwen
    "reasoning.max_tokens",  # OpenRouter
    "thinking.budget_tokens",  # Anthropic
)
_NO_LIMIT = -1
_SPARE_TOKENS = 16  # an engine finishes a character, and may add a few words, before it closes the reasoning


def normalise(request: Request) -> None:
    """Leave `reasoning_effort`, the template's `enable_thinking` and `request.budget` as the only spellings.

    Call it once `max_tokens` is the only limit. A budget that this limit already keeps is dropped.
    """
    body = request.fields
    for name in ("reasoning", "thinking", "chat_template_kwargs"):
        require(name, isinstance(body.get(name, {}), dict), "an object")
    budget = _take_budget(body)
    reasoning = body.pop("reasoning", {})
    thinking = body.pop("thinking", {})
    if request.path != CHAT:
        if budget:
            raise budget.refusal(f"on {request.path}, which has no chat template. Use {CHAT}.")
        return

    effort = body.pop("reasoning_effort", None) or reasoning.get("effort")
    require("reasoning_effort", isinstance(effort, str | None), "a word such as low, medium or high")
    if effort:
        effort = _EFFORTS.get(effort.lower(), effort.lower())
    is_on = _switch(body.pop("enable_thinking", None), reasoning, thinking)
    if is_on is None and budget:
        is_on = budget.tokens > 0
    if effort and is_on is not False:
        body["reasoning_effort"] = effort
    if is_on is not None:
        variables = {"enable_thinking": is_on and effort != "none"}
        body["chat_template_kwargs"] = variables | body.get("chat_template_kwargs", {})

    # The tag that closes the reasoning takes a token too.
    is_kept_by_the_limit = budget and 0 < body.get("max_tokens", 0) - 1 <= budget.tokens
    request.budget = None if is_kept_by_the_limit else budget


def _take_budget(body: dict[str, Any]) -> Budget | None:
    budgets = []
    for field in _BUDGETS:
        outer, _, inner = field.partition(".")
        tokens = body.get(outer, {}).get(inner) if inner else body.pop(outer, None)
        if tokens is None or tokens == _NO_LIMIT:
            continue
        if type(tokens) not in (int, float) or not 0 <= tokens < 2**31 or tokens % 1:
            message = f"`{field}` is not accepted: it must be a whole number of tokens, or -1 for no limit."
            raise InvalidRequest(message, param=outer)
        budgets.append(Budget(field, int(tokens)))
    return min(budgets, key=lambda budget: budget.tokens, default=None)


def _switch(enable_thinking: Any, reasoning: dict[str, Any], thinking: dict[str, Any]) -> bool | None:
    """Whether the caller has turned reasoning on or off, or None."""
    if thinking.get("type") is not None:
        return str(thinking["type"]).lower() != "disabled"
    for name, value in (("enable_thinking", enable_thinking), ("reasoning", reasoning.get("enabled"))):
        if value is not None:
            require(name, isinstance(value, bool), "switched with true or false")
            return bool(value)
    return None


def template_variables(body: dict[str, Any]) -> dict[str, Any]:
    """The chat template's variables, with those that `reasoning_effort` stands for."""
    variables: dict[str, Any] = {}
    effort = body.get("reasoning_effort")
    if effort:
        variables["enable_thinking"] = effort != "none"
    if effort and effort != "none":
        variables["reasoning_effort"] = effort
    return variables | dict(body.get("chat_template_kwargs", {}))


def turned_off(body: dict[str, Any]) -> dict[str, Any]:
    variables = {**body.get("chat_template_kwargs", {}), "enable_thinking": False}
    return {**body, "chat_template_kwargs": variables}


async def within_budget(events: Events, budget: Budget) -> Events:
    """Fail an answer whose reasoning the engine does not end, as with a template whose tags it lacks."""
    tokens = 0
    async with contextlib.aclosing(events):
        async for event in events:
            choices = event.data.get("choices") or ()
            if any(choice.get("delta", {}).get("reasoning_content") for choice in choices):
                tokens += 1
            if tokens > budget.tokens + _SPARE_TOKENS:
                raise budget.refusal("here: the engine does not end this model's reasoning at a budget.")
            yield event
