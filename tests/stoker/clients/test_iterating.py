"""The same command again, after the input or the limit has changed, pays only for what is new."""

import os
import shutil
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoker.clients import BatchSummary, ClientError, arun_batch
from tests.stoker.clients.servers import answer, prompt_of, prompts_file, refusal, results, saying, stoker
from tests.stoker.clients.test_batch import SAMPLES
from tests.support.net import until


async def again(target, prompts, output="out.jsonl", **options):
    """The prompts that this run had to send."""
    Path("in.txt").write_text("\n".join(prompts))
    before = len(target.prompts)
    await arun_batch("in.txt", target.url, output, model="m", **options)
    return sorted(target.prompts[before:])


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.sampled_from("abcd"), min_size=1, max_size=5), min_size=2, max_size=4))
async def test_after_any_edits_no_answer_is_paid_for_twice_or_given_to_another_row(queue, versions):
    Path("out.jsonl").unlink(missing_ok=True)
    paid = []
    for prompts in versions:
        owed = [one for one in sorted(set(prompts)) for _ in range(prompts.count(one) - paid.count(one))]
        assert await again(queue, prompts) == owed
        assert [(one["id"], one["line"], one["text"]) for one in results()] == [
            (number, number, f"re: {prompt}") for number, prompt in enumerate(prompts, 1)
        ]
        paid += owed


async def test_a_higher_limit_redoes_only_the_cut_rows_and_a_lower_one_is_refused(server):
    server.script = lambda body, _: web.json_response(
        answer(body, "length" if len(body["prompt"]) > body["max_tokens"] else "stop")
    )
    prompts = ["a", "long", "much longer"]
    assert await again(server, prompts, max_tokens=2) == prompts
    assert await again(server, prompts, max_tokens=2) == []
    assert await again(server, prompts, max_tokens=5) == prompts[1:]
    assert await again(server, prompts) == prompts[2:]
    assert {one["finish_reason"] for one in results()} == {"stop"}
    for change in ({"max_tokens": 5}, {"template": "Say {prompt}"}, {"choices": "a,b"}):
        with pytest.raises(ClientError, match="other parameters"):
            await again(server, prompts, **change)


async def test_a_trial_of_a_few_rows_counts_towards_the_whole_and_drops_nothing(server):
    assert await again(server, "abc", "out.csv", limit=2) == ["a", "b"]
    assert len(Path("out.csv").read_text().splitlines()) == 3
    assert await again(server, "abc", "out.csv") == ["c"]
    assert await again(server, "abc", "out.csv", limit=1) == []
    assert len(Path("out.csv").read_text().splitlines()) == 4
    assert sorted(os.listdir()) == [".out.csv.sha256", "in.txt", "out.csv", "out.csv.results"]


async def test_a_queue_job_follows_its_row_through_an_edit(queue):
    Path("in.txt").write_text("a\nb")
    queue.held = {"a", "b"}
    async with stoker("batch", "in.txt", "--url", queue.url, "-o", "out.jsonl", "--model", "m") as process:
        await until(lambda: len(results("out.jsonl.jobs")) == 2)
        process.kill()
    queue.held = set()
    assert await again(queue, ["new", "edited", "a"]) == ["edited", "new"]
    assert [one["text"] for one in results()] == ["re: new", "re: edited", "re: a"]


async def test_a_first_release_file_under_a_tables_name_stays_what_it_is(queue):
    shutil.copy(SAMPLES / "batch-v1.jsonl", "answers.csv")
    options = {"model": "queued", "system": "Be brief.", "max_tokens": 20, "temperature": 0.5}
    # Its input was read as a table, whatever a file of that name is taken for now.
    shutil.copy(SAMPLES / "batch-v1-input.csv", "in.txt")
    assert await arun_batch("in.txt", queue.url, "answers.csv", **options) == BatchSummary(rows=4, resumed=1)
    assert [one["text"] for one in results("answers.csv")] == ["re: One", "re: Two", "re: Three", "re: Four"]
    Path("in.txt").write_bytes(Path("in.txt").read_bytes().replace(b"One", b"Uno"))
    with pytest.raises(ClientError, match="another input"):
        await arun_batch("in.txt", queue.url, "answers.csv", **options)


async def test_a_run_whose_first_rows_all_fail_alike_stops(server):
    prompts_file(200)
    server.script = lambda *_: refusal(400, "no such option")
    with pytest.raises(ClientError, match=r"first 10 rows all failed alike.*no such option"):
        await arun_batch("in.txt", server.url, "out.jsonl", concurrency=4)
    assert len(server.bodies) < 20
    assert (await arun_batch("in.txt", server.url, "out.jsonl", keep_going=True)).failed == 200


async def test_quick_failures_behind_a_slow_first_row_do_not_stop_the_run(server):
    async def first_row_last(body, _):
        if prompt_of(body) == "p0":
            await until(lambda: len(results()) == 29)
        return None if prompt_of(body) == "p0" else refusal(400, "too long")

    prompts_file(30)
    server.script = first_row_last
    assert await arun_batch("in.txt", server.url, "out.jsonl") == BatchSummary(rows=30, failed=29)


async def test_a_schema_with_its_fields_in_another_order_is_another_request(server):
    server.script = lambda *_: saying("{}")
    await again(server, "a", schema={"properties": {"mood": {}, "why": {}}})
    with pytest.raises(ClientError, match="other parameters"):
        await again(server, "a", schema={"properties": {"why": {}, "mood": {}}})


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"template": "Tell {prompt}"}, "--template has changed"),
        ({"template": None}, "--template is now left out"),
        ({"temperature": 0.5, "stop": "x"}, "--temperature has changed, --stop is new"),
        ({"temperature": None}, "--temperature is now left out"),
        ({"system": "Be brief."}, "--system is new"),
        ({"choices": "a,b"}, "--choices is new"),
        ({"schema": {"type": "object"}}, "--schema is new"),
        ({"chat": True}, "--chat is new"),
        ({"extra_body": {"seed": 1}, "n": 2}, "--n is new, --extra-body is new"),
        ({"max_tokens": 5}, "--max-tokens was higher than 5"),
    ],
)
async def test_a_refusal_names_the_option_and_its_advice_works(server, change, said):
    first = {"template": "Say {prompt}", "temperature": 0}
    rows = [{"prompt": "a"}]
    await arun_batch(rows, server.url, "out.csv", **first)
    with pytest.raises(ClientError) as refused:
        await arun_batch(rows, server.url, "out.csv", **first | change)
    assert f"other parameters ({said})." in str(refused.value)
    assert str(refused.value).endswith("choose another --output, or delete out.csv and out.csv.results.")
    os.remove("out.csv")
    os.remove("out.csv.results")
    assert (await arun_batch(rows, server.url, "out.csv", **first | change)).resumed == 0
