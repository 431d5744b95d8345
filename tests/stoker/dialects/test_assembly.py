"""Streams, however the engine cuts them, against the plainest statement of the right answer."""

import itertools
import json
import os
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from stoker.dialects import merging
from stoker.platforms.runpod.result import Result
from tests.stoker.dialects.rig import Scripted, answer
from tests.support.fake_queue import events
from utils import jsonio

LETTERS = 'ab\n\0é😀"'
pieces = st.lists(st.text(LETTERS, max_size=4), max_size=12)
stops = st.lists(st.text(LETTERS, max_size=3), max_size=3)
interleaved = st.lists(st.tuples(st.integers(0, 2), st.text(LETTERS, max_size=4)), max_size=12)


def first_stop(text, stops):
    """The text up to the end of the first stop string, and that string."""
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            return text[:end], max(ending, key=len)
    return text, ""


def shrunk(outputs):
    result = Result()
    for output in outputs:
        result.add(jsonio.dumps(output))
    result.shrink()
    return json.loads(result.body())["output"]


@given(pieces, stops, st.sampled_from(["length", "stop"]), st.booleans())
def test_tgi_keeps_the_first_stop_string_and_nothing_after_it(pieces, stops, reason, full):
    expected, stop = first_stop("".join(pieces), stops)
    body = {"inputs": "ab", "parameters": {"stop": stops, "details": True, "return_full_text": full}}
    handler = Scripted(pieces, reason)
    outputs = answer(handler, {"route": "/generate_stream", "body": body})
    (plain,) = answer(Scripted(pieces, reason), {"route": "/generate", "body": body})

    for *middle, last in (events("".join(outputs)), events("".join(shrunk(outputs)))):
        assert "".join(event["token"]["text"] for event in (*middle, last)) == expected
        assert all(event["generated_text"] is event["details"] is None for event in middle)
        assert last["generated_text"] == plain["generated_text"] == "ab" * full + expected
    assert [event["index"] for event in events("".join(outputs))] == list(range(1, len(outputs) + 1))
    assert len(shrunk(outputs)) <= 2
    ended = "stop_sequence" if stop else {"stop": "eos_token"}.get(reason, reason)
    assert last["details"]["finish_reason"] == plain["details"]["finish_reason"] == ended
    assert "".join(token["text"] for token in plain["details"]["tokens"]) == expected
    if stop:  # not one piece more was read
        assert len("".join(pieces[: handler.yielded - 1])) < len(expected)


@given(pieces, stops, st.booleans())
def test_vllm_never_shows_a_part_of_a_stop_string_that_it_takes_back(pieces, stops, keep):
    text, stop = first_stop("".join(pieces), stops)
    expected = "ab" + (text if keep else text.removesuffix(stop))
    body = {"prompt": "ab", "stop": stops, "include_stop_str_in_output": keep}
    outputs = answer(Scripted(pieces), {"route": "/generate", "body": {**body, "stream": True}}, "llama.cpp")
    shown = [json.loads(output)["text"][0] for output in outputs]
    assert shown[-1] == expected
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(shown))
    assert answer(Scripted(pieces), {"route": "/generate", "body": body}, "llama.cpp") == [
        {"text": [expected]}
    ]


@given(interleaved)
def test_each_vllm_object_holds_every_choice_so_far(pieces):
    body = {"prompt": "P", "n": 3, "stream": 1}
    outputs = answer(Scripted([*pieces, (1, ""), (2, "")]), {"route": "/generate", "body": body})
    said = [piece for piece in pieces if piece[1]]
    so_far = [
        ["P" + "".join(text for index, text in said[:count] if index == i) for i in range(3)]
        for count in range(bool(said), len(said) + 1)
    ]
    assert [json.loads(line)["text"] for line in "".join(outputs).split("\n")[:-1]] == so_far
    assert shrunk(outputs) == [merging.merged(outputs)] == outputs[-1:]


@given(interleaved)
def test_tokens_add_up_to_the_reply_however_they_are_merged(pieces):
    with mock.patch.dict(os.environ, OUTPUT_FORMAT="tokens"):
        (plain,) = answer(Scripted(pieces), {"prompt": "P", "sampling_params": {"n": 3}})
        outputs = answer(Scripted(pieces), {"prompt": "P", "sampling_params": {"n": 3}, "stream": True})
    texts = ["".join(text for index, text in pieces if index == i) for i in range(3)]
    assert plain == {
        "choices": [{"tokens": [t]} for t in texts],
        "usage": {"input": 3, "output": len(pieces)},
    }
    for items in (outputs, [merging.merged(outputs)], shrunk(outputs)):
        assert ["".join(t for item in items for t in item["choices"][i]["tokens"]) for i in range(3)] == texts
        assert items[-1]["usage"] == plain["usage"]
    assert len(shrunk(outputs)) == 1


def test_a_handlers_own_outputs_that_look_alike_are_not_merged():
    own = ['{"text":["one"]}\n', '{"text":["two"]}\n', '{"text":[3', {"choices": [{"tokens": 1}]}] * 2
    assert shrunk(own) == own
