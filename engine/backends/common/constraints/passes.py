"""One choice of a constrained request, in one or two passes of the model.

An engine can hold the model to a schema, or let it call tools in the form that it was trained on, but not
both. So with tools the model first writes freely. If that gives what the request allows, it stands. If not,
the model is asked again under a schema, and the caller sees only the reasoning of the first pass.
"""

import contextlib
import json
from typing import Any

from engine.backends.base import Ask
from engine.backends.common import fields, loosening, reasoning, tools
from engine.backends.common.constraints import answers, rules
from engine.backends.common.constraints.rules import Form, Rule
from engine.calls.request import Request
from utils import aio, deltas
from utils.sse import Event, Events

_MAX_PREAMBLE_TOKENS = 64  # that a model may say before a call, when an answer would have to be JSON
_OUTPUT_COUNTS = (("usage", "completion_tokens"), ("usage", "total_tokens"), ("timings", "predicted_n"))


def answer(ask: Ask, body: dict[str, Any], request: Request, *, has_tool_grammars: bool) -> Events:
    """An engine that `has_tool_grammars` can force a call, and holds arguments to their names and types."""
    if tools.is_forced(body) and not has_tool_grammars:
        return _forced(ask, body, request)
    if tools.are_offered(body):
        return _FreePass(ask, body, request, has_tool_grammars).events()
    rule = request.schemas.get(None)
    if rule:
        return _under(rule.form(), ask, body)
    return ask(body)


def _under(form: Form, ask: Ask, body: dict[str, Any]) -> Events:
    body = {**body, "response_format": fields.schema_format(form.narrowed.whole())}
    if tools.is_forced(body):  # the schema forces the call now
        body["tool_choice"] = "auto"
    return answers.finished(ask(body), form)


def _tool_rules(request: Request) -> dict[str, Rule]:
    return {name: rule for name, rule in request.schemas.items() if name is not None}


async def _forced(ask: Ask, body: dict[str, Any], request: Request) -> Events:
    call = tools.ForcedCall()
    async with contextlib.aclosing(_under(rules.one_call(_tool_rules(request)), ask, body)) as events:
        async for event in events:
            for choice in event.data["choices"]:
                _as_calls(choice, call.feed(deltas.choice_text(choice), choice["finish_reason"]))
            yield event


def _as_calls(choice: dict[str, Any], calls: list[dict[str, Any]]) -> None:
    choice["delta"].pop("content", None)
    if calls:
        choice["delta"]["tool_calls"] = calls
    if choice["finish_reason"] == "stop":
        choice["finish_reason"] = "tool_calls"


class _FreePass:
    """Watches the pass in which the model may call tools, and starts a second one if that goes wrong."""

    def __init__(self, ask: Ask, body: dict[str, Any], request: Request, has_tool_grammars: bool) -> None:
        self._ask = ask
        self._body = body
        self._request = request
        self._has_tool_grammars = has_tool_grammars
        self._rules = _tool_rules(request)
        self._is_forced = tools.is_forced(body)
        self._answer: Rule | None = request.schemas.get(None)
        self._calls: dict[int, dict[str, Any]] = {}  # by index, each joined from its pieces
        self._first_held: int | None = None  # the index from which calls wait to be checked
        self._reasoning_tokens = 0
        self._hidden_tokens = 0

    async def events(self) -> Events:
        second = None
        async with contextlib.aclosing(self._ask(self._body)) as events:
            async for event in events:
                if not event.data["choices"]:
                    yield event
                    continue
                choice = event.data["choices"][0]
                self._filter(choice)
                second = await self._second_pass(choice["finish_reason"])
                if second:
                    break
                if choice["finish_reason"] and self._held_calls():
                    choice["delta"].setdefault("tool_calls", []).extend(self._held_calls())
                yield event
        if not second:
            return

        head = deltas.head_of(event.data)
        last_of_first_pass = {"index": 0, "delta": choice["delta"], "finish_reason": None}
        yield Event(None, {**head, "choices": [last_of_first_pass]})
        async with contextlib.aclosing(second) as events:
            async for event in events:
                yield Event(None, self._continuing(event.data) | head)

    def _filter(self, choice: dict[str, Any]) -> None:
        """Takes out of the chunk the text that the caller must not see, and the calls that must wait."""
        delta = choice["delta"]
        if delta.get("reasoning_content") or delta.get("reasoning"):
            self._reasoning_tokens += 1
        if (self._is_forced or self._answer) and delta.get("content"):
            choice["logprobs"] = None
            if delta.pop("content").strip():
                self._hidden_tokens += 1
        pieces = [piece for piece in delta.pop("tool_calls", None) or () if not self._holds(piece)]
        if pieces:
            delta["tool_calls"] = pieces

    async def _second_pass(self, reason: str | None) -> Events | None:
        """None for as long as the first pass may stand. `reason` is the last chunk's finish reason."""
        if self._is_forced and self._needs_forcing(reason):
            return _forced(self._ask, self._again(), self._request)
        if self._answer and not self._calls and self._is_answering(reason):
            return _under(self._answer.form(), self._ask, self._again())
        if reason not in (None, "length") and self._held_calls():
            form = await aio.in_thread(self._form_of_faulty_calls)
            if form:
                return self._rewritten_calls(form)
        return None

    def _held_calls(self) -> list[dict[str, Any]]:
        if self._first_held is None:
            return []
        return [call for index, call in self._calls.items() if index >= self._first_held]

    def _holds(self, piece: dict[str, Any]) -> bool:
        """Notes a piece of a call. True if it must wait until the call has been checked."""
        index = piece.get("index", 0)
        is_new = index not in self._calls
        call = self._calls.setdefault(index, {})
        deltas.add(call, {**piece, "function": dict(piece.get("function") or {})})
        if is_new and self._first_held is None and self._needs_check(call["function"].get("name")):
            self._first_held = index
        return self._first_held is not None and index >= self._first_held

    def _needs_check(self, name: str) -> bool:
        rule = self._rules.get(name)
        if self._is_forced or not self._has_tool_grammars:
            return True
        return bool(rule and (rule.is_strict or loosening.limits_values(rule.schema)))

    def _needs_forcing(self, reason: str | None) -> bool:
        """The server's `required` lets a model talk for as long as it likes before it calls."""
        if self._calls:
            return self._request.exact_call
        return bool(self._hidden_tokens) or reason == "stop"

    def _is_answering(self, reason: str | None) -> bool:
        """Whether the model has chosen to answer, and not to call a tool."""
        if reason == "length":
            return bool(self._hidden_tokens)
        return bool(reason) or self._hidden_tokens > _MAX_PREAMBLE_TOKENS

    def _form_of_faulty_calls(self) -> Form | None:
        """The held calls, with the arguments that break their schema left open. None if there are none."""
        calls: list[tuple[str, Any]] = []
        for call in self._held_calls():
            name = call["function"].get("name")
            text = call["function"].get("arguments") or "{}"
            if name in self._rules:
                arguments = json.loads(text) if self._rules[name].is_met_by(text) else None
                calls.append((name, arguments))
        if all(arguments is not None for _, arguments in calls):
            return None
        return rules.these_calls(calls, self._rules)

    async def _rewritten_calls(self, form: Form) -> Events:
        text = ""
        async with contextlib.aclosing(_under(form, self._ask, self._again())) as events:
            async for event in events:
                for choice in event.data["choices"]:
                    text += deltas.choice_text(choice)
                    made = json.loads(text) if choice["finish_reason"] == "stop" else []
                    _as_calls(choice, [self._as_delta(place, call) for place, call in enumerate(made)])
                yield event

    def _as_delta(self, place: int, call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["arguments"], ensure_ascii=False)
        index = (self._first_held or 0) + place
        return {"index": index, **fields.tool_call(tools.call_id(), call["name"], arguments)}

    def _again(self) -> dict[str, Any]:
        """The body of the second pass. The reasoning of the first counts towards the limit."""
        body = reasoning.turned_off(self._body)
        if "max_tokens" in body:
            body["max_tokens"] = max(body["max_tokens"] - self._reasoning_tokens, 1)
        return body

    def _continuing(self, chunk: dict[str, Any]) -> dict[str, Any]:
        """A chunk of the second pass, as a further one of the first."""
        for choice in chunk["choices"]:
            delta = choice["delta"]
            choice["delta"] = {name: delta[name] for name in ("content", "tool_calls") if delta.get(name)}
        for holder, name in _OUTPUT_COUNTS:
            if chunk.get(holder):
                chunk[holder][name] += self._reasoning_tokens
        return chunk
