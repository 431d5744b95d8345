"""What a request's fields may look like, and how a mistake in one is named."""

import json

import pytest

from engine.backends.common import turns
from handler import handler
from stoker.testing import ScriptedEngine
from utils.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES

HI = {"role": "user", "content": "Hi"}


def error_of(job):
    return ScriptedEngine("Hello").run(handler, job).error


@pytest.mark.parametrize(
    ("route", "body", "item"),
    [
        (CHAT, {"messages": [HI, HI, {"content": "no role"}]}, "messages[2]"),
        (CHAT, {"messages": [HI], "stop": ["a", 7]}, "stop[1]"),
        (COMPLETIONS, {"prompt": ["a", None]}, "prompt[1]"),
        (MESSAGES, {"messages": [HI, {"role": "robot", "content": "a"}]}, "messages[1]"),
        (MESSAGES, {"messages": [HI], "tools": [{"name": "a", "input_schema": {}}, {}]}, "tools[1]"),
        (MESSAGES, {"messages": [HI], "stop_sequences": ["a", 7]}, "stop_sequences[1]"),
        (RESPONSES, {"input": [HI, {"type": "function_call"}, HI]}, "input[1]"),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "web_search"}, {"type": "function"}]}, "tools[1]"),
    ],
)
def test_a_mistake_in_a_list_names_the_item(route, body, item):
    error = error_of({"route": route, "body": body})
    assert error.message.startswith(f"`{item}` is not accepted")
    assert (error.status, error.param) == (400, item.partition("[")[0])


def test_a_turn_that_an_engine_could_not_parse_is_named():
    with pytest.raises(ValueError, match=r"`messages\[1\]` is not accepted: 'text' is missing"):
        turns.tidied([HI, {"role": "user", "content": [{"type": "text"}]}, HI], None)


@pytest.mark.parametrize(
    ("given", "meant"),
    [("maxTokens", "max_tokens"), ("TOP_P", "top_p"), ("top-k", "top_k"), ("Stop", "stop")],
)
def test_a_field_in_another_letter_case_is_not_ignored(given, meant):
    assert (
        error_of({"prompt": "Hi", given: 1}).message == f"`{given}` is not accepted: write it as `{meant}`."
    )


def test_a_null_in_the_body_leaves_the_parameter_beside_it():
    engine = ScriptedEngine("Hello")
    engine.run(handler, {"route": CHAT, "body": {"messages": [HI], "seed": None, "stop": None}, "seed": 7})
    assert engine.requests[0]["seed"] == 7 and "stop" not in engine.requests[0]


@pytest.mark.parametrize(
    ("job", "route"),
    [({"query": "a", "docs": ["b"]}, "/v1/rerank"), ({"model": "m", "input": "a"}, "/v1/embeddings")],
)
def test_a_job_for_runpods_embedding_worker_is_shown_a_job_that_works(job, route):
    message = error_of(job).message
    shown = json.loads(message[message.index("{") : -1])
    assert shown["openai_route"] == route
    assert error_of(shown) is None


def test_turns_of_one_role_are_joined_once_and_not_again_for_each(monkeypatch):
    copied = []
    joined = turns._joined

    def measured(*run):
        copied.append(sum(len(turn["content"]) for turn in run))
        return joined(*run)

    monkeypatch.setattr(turns, "_joined", measured)
    (turn,) = turns.merged([HI] * 8000)
    assert turn["content"] == "\n\n".join(["Hi"] * 8000)
    assert sum(copied) == 16_000
