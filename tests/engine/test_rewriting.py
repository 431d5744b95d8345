"""Replacing a pattern in an answer, however it is cut and in whatever form it comes."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import rewrite
from engine.rewriting.text import Pieces, Substitution
from tests.support.fake_queue import events
from utils import deltas, sse
from utils.errors import Unsupported

PATTERNS = [
    *(
        "ab",
        "a+",
        "a+?b",
        "abc|a",
        "a|abc",
        "(a)(b)?",
        "a.{2}c",
        "[^ ]+@[^ ]+",
        "(?s).+",
        "(?i)A B",
        "a{2,3}",
    ),
    *(
        r"\bab\b",
        r"\Ba",
        "a(?=bc)",
        "a(?!b)",
        "(?<=ab)c",
        "(?<!a)b",
        "^a",
        "a$",
        "(?m)^b|c$",
        r"a\Z",
        r"(.)\1",
    ),
    *(
        "b*",
        r"a\B",
        r"a \b",
        r"[\b]a",
        r"a\nb",
        re.compile("a  b # spaced", re.VERBOSE),
        re.compile("A.", re.I | re.S),
    ),
]


@settings(max_examples=150)
@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
@given(st.lists(st.text("abc @\n", max_size=3), max_size=8))
def test_any_cut_gives_what_re_sub_gives(pattern, pieces):
    stream = Pieces(Substitution(pattern, r"<\g<0>>"))
    joined = "".join(map(stream.feed, pieces)) + stream.feed("", last=True)
    assert joined == re.sub(pattern, r"<\g<0>>", "".join(pieces))


def test_only_what_may_be_a_match_is_held_back():
    stream = Pieces(Substitution(r"\d{3}-\d{4}", lambda match: "#" * len(match[0])))
    pieces = ["Call ", "us on 55", " or 555-", "0199 now"]
    assert list(map(stream.feed, pieces)) == ["Call ", "us on ", "55 or ", "######## now"]


async def rewritten(*outputs):
    async def source():
        for output in outputs:
            yield output

    return [output async for output in rewrite(source(), "se+cret|1234", 'a "x"')]


def chunk(finish_reason=None, index=0, **delta):
    spelt = {"logprobs": {"content": [{"token": "secret"}]}, "token_ids": [1234]}
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason, **spelt}
    return sse.frame({"id": "c", "choices": [choice], "__verbose": {"content": "secret"}})


async def test_choices_thoughts_and_tool_calls_are_each_rewritten_and_nothing_spells_the_original():
    def call(arguments, **more):
        return chunk(tool_calls=[{"index": 0, "function": {"arguments": arguments, **more}}])

    outputs = await rewritten(
        *(chunk(reasoning_content="sec"), chunk(content="sec", index=1), chunk(reasoning_content="ret")),
        *(chunk(content="my se"), call('{"a": ["s\\u0065', name="f"), call('cret", 1234, 5]}')),
        *(chunk("tool_calls"), chunk("length", 1, content="ret"), sse.DONE),
    )
    whole = {}
    for event in events("".join(outputs[:-1])):
        deltas.add(whole, event)
    first, second = (choice["message"] for choice in deltas.as_reply(whole)["choices"])
    assert (first["reasoning_content"], first["content"], second["content"]) == ('a "x"', "my se", 'a "x"')
    assert json.loads(first["tool_calls"][0]["function"]["arguments"]) == {"a": ['a "x"', 'a "x"', 5]}
    assert outputs[-1] == sse.DONE and not re.search("secret|1234", "".join(outputs))


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"text": "secret", "logprobs": {"tokens": ["sec", "ret"]}}], "__verbose": "secret"},
        {"choices": [{"message": {"tool_calls": [{"function": {"arguments": '{"a": "secret'}}]}}]},
        {"type": "message", "content": [{"thinking": "secret"}, {"input": {"a": {"b": "secret"}}}]},
        {"output": [{"summary": [{"text": "secret"}]}, {"arguments": '["secret"]'}]},
        [{"generated_text": "secret", "details": {"tokens": [{"text": "sec"}]}}],
        {"content": "secret", "tokens": [1234]},
    ],
)
async def test_a_reply_of_any_form_is_rewritten_and_left_as_it_was(reply):
    before = json.dumps(reply)
    (changed,) = await rewritten(reply)
    assert json.dumps(reply) == before and not re.search("sec|1234", json.dumps(changed))


@pytest.mark.parametrize(
    "reply",
    [{"tokens": [1234]}, {"data": [{"id": "secret"}]}, {"error": "secret", "status": 400}],
)
async def test_what_is_no_answer_passes(reply):
    assert await rewritten(reply) == [reply]


async def test_what_is_held_when_an_error_comes_is_dropped():
    outputs = await rewritten(chunk(content="my secre"), {"error": "It broke."})
    assert "secre" not in outputs[0] and outputs[1:] == [{"error": "It broke."}]


async def test_tgis_own_stream_is_rewritten():
    tokens = [{"token": {"id": 7, "text": text}, "generated_text": None} for text in ("a sec", "ret")]
    tokens[-1]["generated_text"] = "a secret"
    sent = events("".join(await rewritten(*map(sse.frame, tokens))))
    assert "".join(event["token"]["text"] for event in sent) == sent[-1]["generated_text"] == 'a a "x"'


async def test_a_stream_of_an_unknown_form_is_refused():
    with pytest.raises(Unsupported):
        await rewritten(sse.frame({"content": "sec"}))


def test_a_long_text_that_is_held_is_searched_a_bounded_number_of_times(monkeypatch):
    stream, looks = Pieces(Substitution("(?s).+", "all")), []
    settled = stream._settled
    monkeypatch.setattr(stream, "_settled", lambda *where: looks.append(where) or settled(*where))
    assert "".join(stream.feed("word ") for _ in range(20_000)) + stream.feed("", last=True) == "all"
    assert len(looks) < 120


@pytest.mark.parametrize("arguments", ['{"secret": 1}', '{"a": "secret", "a": 1}', '{"a": "s\\u0065cret and'])
async def test_keys_and_cut_arguments_are_rewritten_too(arguments):
    (changed,) = await rewritten({"output": [{"arguments": arguments}]})
    assert "cret" not in json.dumps(changed)
