"""Reasoning switches and budgets. The conformance table shows them at work on real engines."""

import pytest

from engine.backends.common import fields, reasoning
from engine.backends.llamacpp import requests as llamacpp
from engine.backends.vllm import replies as vllm
from engine.calls.request import Budget, Request
from utils.errors import InvalidRequest, Unsupported
from utils.routes import CHAT, COMPLETIONS
from utils.sse import Event


def normalised(path=CHAT, **body):
    request = Request(path, body)
    fields.normalise(request, penalty="repeat_penalty")
    return request


@pytest.mark.parametrize(
    ("body", "variables"),
    [
        ({"reasoning": {"enabled": False, "effort": "high"}}, {"enable_thinking": False}),
        ({"thinking": {"type": "Disabled"}}, {"enable_thinking": False}),
        ({"enable_thinking": False}, {"enable_thinking": False}),
        ({"reasoning": {"max_tokens": 0}}, {"enable_thinking": False}),
        ({"reasoning": {"max_tokens": 5}}, {"enable_thinking": True}),
        ({"reasoning_effort": "None"}, {"enable_thinking": False}),
        ({"reasoning": {"effort": "XHigh"}}, {"enable_thinking": True, "reasoning_effort": "high"}),
        ({"thinking_token_budget": -1}, {}),
    ],
)
def test_each_spelling_reaches_the_template(body, variables):
    assert reasoning.template_variables(normalised(**body).fields) == variables


def test_the_lowest_budget_counts_unless_the_limit_keeps_it():
    both = {"thinking_token_budget": 9.0, "reasoning": {"max_tokens": 5}}
    assert normalised(**both).budget == Budget("reasoning.max_tokens", 5)
    claude_code = {"thinking": {"type": "enabled", "budget_tokens": 31_999}, "max_tokens": 32_000}
    assert normalised(**claude_code).budget is None


@pytest.mark.parametrize("tokens", ["9", -2, 1.5, True, float("nan")])
def test_a_budget_that_is_no_count_is_refused(tokens):
    with pytest.raises(InvalidRequest, match=r"`thinking\.budget_tokens` is not accepted"):
        normalised(thinking={"budget_tokens": tokens})


def test_a_budget_that_cannot_be_applied_is_refused_in_the_callers_spelling():
    with pytest.raises(Unsupported, match="`thinking_token_budget` is not supported on /v1/completions"):
        normalised(COMPLETIONS, thinking_token_budget=5)
    request = Request(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "reasoning": {"max_tokens": 5}})
    with pytest.raises(Unsupported, match=r"`reasoning\.max_tokens` is not supported by this build"):
        llamacpp.translate(request, llamacpp.Model(takes_budgets=False))
    request = normalised(thinking_budget=5)
    said = InvalidRequest("thinking_token_budget is set but reasoning_config is not configured.")
    assert (
        "`thinking_budget` is not supported by vLLM without REASONING_PARSER"
        in vllm.reworded(said, request).message
    )


async def test_reasoning_that_runs_past_its_budget_fails():
    async def endless():
        while True:
            yield Event(None, {"choices": [{"delta": {"reasoning_content": "hm"}}]})

    with pytest.raises(Unsupported, match="does not end this model's reasoning"):
        async for _ in reasoning.within_budget(endless(), Budget("thinking_budget", 5)):
            pass
