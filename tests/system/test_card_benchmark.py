"""`make bench-card` notices a wrong answer and a missed goal."""

import json
from pathlib import Path

import pytest

from benchmarks.card.base import Failed, Shape
from benchmarks.card.real import RealCard
from benchmarks.card.report import Report, Setup

BARE = {"default": 23, "pool-64": None, "pool-12": 12, "split-12": 15}


@pytest.mark.parametrize(
    ("has_kv_rows", "times", "is_missed"),
    [
        (True, {"worker": 9, **BARE}, False),
        (True, {"worker": 11, **BARE}, True),
        (True, {"worker": 9, **BARE, "split-12": 8}, True),
        (True, {"worker": None}, True),
        (True, BARE, False),
        (False, {"worker": 24, **BARE}, False),
        (False, {"worker": 25, **BARE}, True),
    ],
)
def test_saved_times_are_held_to_the_goals_of_their_build(has_kv_rows, times, is_missed):
    setup = Setup("1", has_kv_rows, None, 1)
    Report(setup, {"backlog": times}).save(Path("saved.json"))
    report = Report(setup)
    report.add_saved(Path("saved.json"))
    assert report.missed() == (["backlog"] if is_missed else [])


def test_times_of_another_build_are_refused():
    Report(Setup("1", False, None, 1)).save(Path("saved.json"))
    with pytest.raises(SystemExit, match="without kv_rows"):
        Report(Setup("1", True, None, 1)).add_saved(Path("saved.json"))


@pytest.mark.parametrize("spoil", [lambda n: n[1:], lambda n: n[:-1], lambda n: [n[0], *n]])
async def test_a_count_with_a_number_lost_or_doubled_is_a_failure(spoil):
    async def answer(change):
        async def post(route, body):
            numbers = change(list(range(1101, int(body["stop"][0]))))
            event = {"choices": [{"text": str(numbers)}], "usage": {"completion_tokens": len(numbers)}}
            return f"data: {json.dumps(event)}\n\n"

        card = RealCard(Path("llama-server"), Path("model.gguf"), scale=1)
        return await card.answer(post, [{"role": "user", "content": "Hi"}], Shape(), seed=0)

    assert await answer(list)
    with pytest.raises(Failed, match="does not count"):
        await answer(spoil)
