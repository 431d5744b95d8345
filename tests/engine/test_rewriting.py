"""Replacing a pattern in an answer, however it is cut and in whatever form it comes."""

import itertools
import json
import random
import re

import pytest

from engine import Engine, rewrite
from engine.rewriting.partial import Partial
from engine.rewriting.text import Pieces, Substitution
from examples import redact
from stoker.testing import ScriptedEngine
from tests.support.fake_queue import events
from tests.support.forms import FORMS, jobs
from utils import JobInput, deltas, sse
from utils.errors import ContextOverflow, EngineError, InvalidRequest, Unsupported

ATOMS = [
    *("a", "b", "s", ".", "", "[^a]", "(?!)", "^", "$"),
    *(r"\w", r"\W", r"\s", r"\d", r"\b", r"\B", r"\A", r"\Z", r"\n", r"\1"),
]
FORMS_OF_PATTERN = [
    *("{0}{1}", "{0}{1}", "{0}{1}", "(?:{0}|{1})", "({0})", "({0}){1}", "(?(1){0}|{1})"),
    *(f"(?:{{0}}){repeat}" for repeat in ("*", "+", "?", "*?", "+?", "??", "{{2}}", "{{1,2}}?", "*+")),
    *(f"(?{kind}{{0}})" for kind in ("=", "!", "<=", "<!", ">", "m:", "s:", "i:", "a:")),
]
# With characters on which libraries disagree: a variation selector, an accent, a superscript, and so on.
LETTERS = "aaabb  \n1\ufe0f\u0301\x1c\u00b2\u017f\u0130"


def random_pattern(chance, depth):
    if depth == 0 or chance.random() < 0.25:
        return chance.choice(ATOMS)
    parts = [random_pattern(chance, depth - 1) for _ in range(2)]
    return chance.choice(FORMS_OF_PATTERN).format(*parts)


def streamed(pattern, replacement, pieces):
    stream = Pieces(Substitution(pattern, replacement))
    return "".join(map(stream.feed, pieces)) + stream.feed("", last=True)


def test_any_pattern_and_any_cut_give_what_re_sub_gives():
    def describe(match):
        assert isinstance(match, re.Match)
        return f"<{match.span()}{match[0]}>"

    chance = random.Random(20)
    compared = 0
    while compared < 8000:
        try:
            pattern = re.compile(random_pattern(chance, 4))
        except re.error:
            continue
        for replacement in (describe, r"<\g<0>>") * 4:
            pieces = ["".join(chance.choices(LETTERS, k=chance.randint(0, 2))) for _ in range(7)]
            expected = pattern.sub(replacement, "".join(pieces))
            assert streamed(pattern, replacement, pieces) == expected, (pattern, pieces)
            compared += 1


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (r"\b\d{3}-\d{4}\b", "Call \u260e\ufe0f555-0199.", "Call \u260e\ufe0f#."),
        (r"(?<=PIN.{300})\d+", f"PIN{' ' * 300}1234.", f"PIN{' ' * 300}#."),
        (re.compile("A  b # spaced", re.VERBOSE | re.IGNORECASE), "a b ab", "a b #"),
        (r"(?<=a(?=bcd))b", "abcd abc", "a#cd abc"),
    ],
)
def test_known_hard_cases_cut_at_every_character(pattern, text, expected):
    assert streamed(pattern, "#", text) == Substitution(pattern, "#")(text) == expected


def test_only_what_may_be_a_match_is_held_back():
    stream = Pieces(Substitution(r"\d{3}-\d{4}", lambda match: "#" * len(match[0])))
    pieces = ["Call ", "us on 55", " or 555-", "0199 now"]
    assert list(map(stream.feed, pieces)) == ["Call ", "us on ", "55 or ", "######## now"]


def test_the_stream_goes_on_once_a_lazy_match_has_ended():
    stream = Pieces(Substitution("(?s)<x>.*?</x>", ""))
    assert list(map(stream.feed, ["a<x>", "b", "</x>c", "d"])) == ["a", "", "c", "d"]


async def rewritten(*outputs, pattern="se+cret|1234", replacement='a "x"'):
    async def source():
        for output in outputs:
            yield output

    return [output async for output in rewrite(source(), pattern, replacement)]


def rewriting(pattern, replacement):
    return lambda job: rewrite(Engine().generate(JobInput(job["input"])), pattern, replacement)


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
        {"choices": [{"text": "", "stop_reason": "secret", "novel": {"deep": ["secret"]}}]},
        {"choices": [{"message": {"tool_calls": [{"id": "f.secret:0", "function": {"name": "secret"}}]}}]},
        {"choices": [{"message": {"annotations": [{"title": "secret"}], "audio": {"data": "sec"}}}]},
        {"type": "message", "stop_sequence": "secret", "content": [{"type": "tool_use", "name": "secret"}]},
        {"object": "response", "instructions": "secret", "output": [{"action": {"command": ["secret"]}}]},
        {"answer": "secret", "pieces": ["sec", "ret"], "context": [1234], "a secret": 1, "type": "A secret"},
        {"data": [{"id": "a secret", "text": "secret"}], "results": ["secret"], "usage": {"note": "secret"}},
        {"error": "No parse of: s\\u0065cret", "status": 500, "param": "a secret"},
        {"error": {"message": "Failed to parse input at pos 3: secre", "more": "secret"}},
    ],
)
async def test_a_reply_of_any_form_is_rewritten_and_left_as_it_was(reply):
    before = json.dumps(reply)
    (changed,) = await rewritten(reply)
    assert json.dumps(reply) == before and not re.search("sec|cret|1234", json.dumps(changed))


@pytest.mark.parametrize(
    "reply",
    [
        {"tokens": [1234], "count": 1},
        {"object": "list", "data": [{"id": "a/b 1", "object": "model", "owned_by": "me"}]},
        {"model": "a b", "data": [{"object": "embedding", "embedding": "AAB+/w=="}, {"embedding": [0, 1]}]},
        {"id": "0123456789abcdef" * 2, "results": [{"relevance_score": 0.5, "document": {"text": "Hi"}}]},
        {
            "id": "chatcmpl-123-4567",
            "choices": [
                {"finish_reason": "stop", "message": {"tool_calls": [{"id": "call_a1", "function": {}}]}}
            ],
            "usage": {"prompt_tokens": 3, "prompt_tokens_details": {"cached_tokens": 1}},
        },
    ],
)
async def test_what_is_no_answer_passes_whatever_the_pattern(reply):
    assert await rewritten(reply, pattern="(?s).+") == [reply]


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


def test_each_character_is_searched_a_bounded_number_of_times(monkeypatch):
    searched = []
    settled = Partial.settled

    def counting(self, text, start):
        searched.append(len(text) - start)
        return settled(self, text, start)

    monkeypatch.setattr(Partial, "settled", counting)
    for pattern in ("(?s).+", r"\w+"):
        searched.clear()
        streamed(pattern, "x", ["word "] * 10_000)
        assert sum(searched) < 10 * 50_000


@pytest.mark.parametrize("arguments", ['{"secret": 1}', '{"a": "secret", "a": 1}', '{"a": "s\\u0065cret and'])
async def test_keys_and_cut_arguments_are_rewritten_too(arguments):
    (changed,) = await rewritten({"output": [{"arguments": arguments}]})
    assert "cret" not in json.dumps(changed)


async def test_two_keys_that_become_one_keep_both_values():
    (changed,) = await rewritten({"input": {"secret": 1, "seecret": 2}}, replacement="x")
    assert changed == {"input": {"x": 1, "x (2)": 2}}
    (changed,) = await rewritten({"input": {"secret": 1, "x": 2}}, replacement="x")
    assert changed == {"input": {"x": 1, "x (2)": 2}}


@pytest.mark.parametrize(("form", "stream"), FORMS)
@pytest.mark.parametrize("kind", [EngineError, InvalidRequest])
def test_an_error_that_quotes_the_answer_is_rewritten(form, stream, kind):
    error = ScriptedEngine(kind("Cannot parse 555-0199.")).run(redact.handler, jobs("Hi", stream)[form]).error
    assert (error.message, error.status, type(error)) == ("Cannot parse [number].", kind.status, kind)


def test_an_error_that_is_raised_is_rewritten_too():
    async def answers():
        yield await Engine().chat("Hi")

    engine = ScriptedEngine(EngineError("Failed to parse input at pos 9: 5-0199"))
    error = engine.run(lambda _: rewrite(answers(), r"\d{3}-\d{4}", "#"), {}).error
    assert error.message == "Failed to parse input at pos 9: (left out)"


def test_clients_can_still_read_the_numbers_of_an_overflow():
    overflow = ContextOverflow.of(1024, 2000)
    error = ScriptedEngine(overflow).run(rewriting(r"\d+", "#"), {"prompt": "Hi"}).error
    assert error.message == overflow.message


@pytest.mark.parametrize(
    "sent",
    [
        [{"error": {"message": "secret"}}],
        [{"type": "error", "message": "secret"}],
        [{"type": "response.failed", "response": {"error": {"message": "secret"}, "output": ["secre"]}}],
        [{"type": "message_delta", "delta": {"stop_reason": "stop_sequence", "stop_sequence": "secret"}}],
        [
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "sec"}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "ret"}},
            {"type": "content_block_stop", "index": 0},
        ],
        [
            {"type": "response.novel.delta", "output_index": 0, "delta": {"out": "sec"}, "copy": "sec"},
            {"type": "response.other.done", "output_index": 0, "content_index": 1},
            {"type": "response.novel.delta", "output_index": 0, "delta": {"out": "ret"}},
            {"type": "response.completed"},
        ],
        [
            {"choices": [{"delta": {"novel": "sec", "details": [{"text": "sec"}]}}]},
            {"choices": [{"delta": {"novel": "ret"}, "finish_reason": "stop", "stop_reason": "secret"}]},
        ],
        [
            {"choices": [{"delta": {"function_call": {"name": "sec"}}}]},
            {"choices": [{"delta": {"function_call": {"name": "ret", "arguments": '{"a": "sec'}}}]},
            {"choices": [{"delta": {"function_call": {"arguments": 'ret"}'}}, "finish_reason": "stop"}]},
        ],
    ],
)
async def test_no_field_of_an_event_goes_round(sent):
    text = "".join(await rewritten(*map(sse.frame, sent), replacement="hidden"))
    assert "hidden" in text and "sec" not in text


async def test_a_complete_stream_with_no_finish_reason_loses_nothing():
    outputs = await rewritten(chunk(content="my se"), sse.DONE)
    assert "".join(map(deltas.text_of, events("".join(outputs[:-1])))) == "my se"


@pytest.mark.parametrize("finish_reason", ["stop", None])
async def test_a_completions_stream_that_the_handler_has_parsed_is_one_text(finish_reason):
    pieces = [("my sec", None), ("ret is se", finish_reason)]
    outputs = await rewritten(*({"choices": [{"text": text, "finish_reason": why}]} for text, why in pieces))
    assert "".join(map(deltas.text_of, outputs)) == 'my a "x" is se'


async def test_plain_strings_are_pieces_of_one_text():
    assert "".join(await rewritten("my sec", "ret is se")) == 'my a "x" is se'


@pytest.mark.parametrize(("form", "stream"), FORMS)
def test_a_function_gets_the_whole_answer_once_and_structure_stays(form, stream):
    calls = itertools.count(1)
    handler = rewriting("(?s).+", lambda match: f"{match[0].upper()} {next(calls)}")
    result = ScriptedEngine("Good day.").run(handler, jobs("Hi", stream)[form])
    assert result.text.removeprefix("Hi") == "GOOD DAY. 1"
    assert next(calls) == 2


@pytest.mark.parametrize(("form", "stream"), FORMS)
def test_an_empty_match_is_replaced_once(form, stream):
    result = ScriptedEngine("Good day.").run(rewriting("^", "Ada: "), jobs("Hi", stream)[form])
    assert result.text.removeprefix("Hi") == "Ada: Good day."
    assert "Ada: Ada" not in str(result.outputs) and '"text":"Ada: "' not in str(result.outputs)
