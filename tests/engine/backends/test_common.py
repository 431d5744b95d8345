"""Stop strings, forced calls and restated conversations, on any input."""

import asyncio
import copy
import itertools
import json

import jsonschema
from hypothesis import given
from hypothesis import strategies as st

from engine.backends.common import loosening, stops, tools, turns
from engine.backends.common.constraints.narrowing import narrowed
from engine.calls.request import Request
from tests.system.conformance.agents import ODD_SCHEMAS
from utils.routes import COMPLETIONS
from utils.sse import Event

PIECES = st.lists(st.text("ab", max_size=3), max_size=8)


@given(PIECES, st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3))
def test_a_stream_ends_before_the_first_stop_string_however_it_is_cut(pieces, strings):
    async def source():
        for piece, reason in [*((piece, None) for piece in pieces), ("", "length")]:
            yield Event(None, {"choices": [{"text": piece, "finish_reason": reason}]})

    async def read():
        request = Request(COMPLETIONS, {"stop": strings}, names_stop=True)
        return [event.data["choices"][0] async for event in stops.cut(source(), request)]

    choices, whole = asyncio.run(read()), "".join(pieces)
    hits = sorted((whole.find(stop) + len(stop), whole.find(stop), stop) for stop in strings if stop in whole)
    assert "".join(choice["text"] for choice in choices) == (whole[: hits[0][1]] if hits else whole)
    assert [choice["finish_reason"] for choice in choices] == [
        *[None] * (len(choices) - 1),
        "stop" if hits else "length",
    ]
    assert choices[-1].get("stop_reason") == (hits[0][2] if hits else None)


@given(
    st.dictionaries(st.text('a}"'), st.text("} ") | st.just({})),
    st.integers(1, 9),
    st.sampled_from([None, 1]),
)
def test_a_forced_calls_arguments_are_streamed_whole(arguments, step, indent):
    said, call = (
        json.dumps({"name": 'a"b', "arguments": arguments}, indent=indent) + " \n",
        tools.ForcedCall(),
    )
    made = [one for at in range(0, len(said), step) for one in call.feed(said[at : at + step], None)]
    made += call.feed("", "length")
    assert made[0]["function"]["name"] == 'a"b'
    assert json.loads("".join(one["function"]["arguments"] for one in made)) == arguments


def test_a_loosened_schema_compiles_and_says_what_it_lost():
    tree = {
        "type": "object",
        "properties": {"left": {"$ref": "#"}, "right": {"$ref": "#"}, **dict(enumerate(ODD_SCHEMAS))},
    }
    tree = json.loads(json.dumps({**tree, "properties": {**tree["properties"], "value": {"type": "null"}}}))
    loose = loosening.loosened(tree, "tools")
    assert narrowed(loose, "tools") and "$ref" not in json.dumps(loose)
    assert "^https://" in loose["properties"]["0"]["description"]
    jsonschema.validate({"left": {"right": {"0": "https://a", "2": 2**40}}}, loose)


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TURNS = st.lists(
    st.sampled_from(
        [
            *(
                {"role": role, "content": role.upper()}
                for role in ("system", "developer", "user", "assistant")
            ),
            {"role": "assistant", "content": "", "tool_calls": [CALL, {**CALL, "id": "d"}]},
            {"role": "tool", "tool_call_id": "c", "content": "TOOL"},
        ]
    ),
    min_size=1,
    max_size=7,
)


@given(TURNS)
def test_a_restated_conversation_loses_no_words_and_ends_up_alternating(messages):
    before = copy.deepcopy(messages)
    for restate in turns.RESTATEMENTS:
        restated = restate(messages)
        assert all(turn["role"] != "system" for turn in restated[1:]) and messages == before
        for word in ("SYSTEM", "DEVELOPER", "USER", "ASSISTANT", "TOOL"):
            assert str(restated).count(word) == str(messages).count(word), restate
    assert all(turn["role"] == role for turn, role in zip(restated, itertools.cycle(["user", "assistant"])))


@given(TURNS, TURNS)
def test_a_merged_conversation_keeps_its_beginning_as_it_grows(earlier, later):
    earlier = [*earlier, {"role": "user", "content": "Hi"}]
    start = turns.merged(earlier)
    assert turns.merged([*earlier, {"role": "assistant", "content": "Hello"}, *later])[: len(start)] == start
