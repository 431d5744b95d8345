import json

import pytest

from stoker.platforms.runpod.result import Result
from tests.support.fake_queue import events
from utils import sse
from utils.errors import TooLarge


def shrunk(*frames):
    result = Result()
    for frame in frames:
        result.add(json.dumps(frame).encode())
    assert result.shrink()
    return json.loads(result.body())["output"]


def named(kind, **fields):
    return sse.frame({"type": kind, **fields}, kind)


def test_anthropic_deltas_join_within_a_block_only():
    def delta(index, text):
        return named("content_block_delta", index=index, delta={"type": "text_delta", "text": text})

    output = shrunk(delta(0, "a") + delta(0, "b"), delta(0, "c"), delta(1, "d"), named("message_stop"))
    assert output == [delta(0, "abc"), delta(1, "d"), named("message_stop")]


def test_responses_deltas_join():
    def delta(text):
        return named("response.output_text.delta", item_id="m", delta=text)

    assert shrunk(delta("a"), delta("b"), named("response.completed")) == [
        delta("ab"),
        named("response.completed"),
    ]


def test_chat_deltas_join_and_usage_and_the_end_marker_stay():
    def chunk(text, finish=None):
        return sse.frame({"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish}]})

    ending = [sse.frame({"choices": [], "usage": {"total_tokens": 2}}), "data: [DONE]\n\n"]
    output = shrunk(chunk("a"), chunk("b", "stop"), *ending)
    assert output == [chunk("ab", "stop"), *ending]
    assert len(events("".join(output))) == 2


def test_outputs_that_cannot_be_joined_fail_at_the_limit():
    result = Result()
    with pytest.raises(TooLarge, match="20 MB"):
        for _ in range(21):
            result.add(json.dumps({"blob": "x" * 1_000_000}).encode())
