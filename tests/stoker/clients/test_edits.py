"""Whatever someone changes in an output, and whenever, their version is still there afterwards."""

import asyncio
import json
import os
import signal
from pathlib import Path

import pytest

from stoker.clients import ClientError
from tests.stoker.clients.servers import prompt_of, refusal, results, stoker
from tests.stoker.clients.test_iterating import again
from tests.support.net import until

TABLES = [("out.csv", {}), ("out.xlsx", {}), ("out.parquet", {}), ("out.jsonl", {"openai_batch": True})]


def copies():
    return [path.read_bytes() for path in sorted(Path().glob("*.edited-*"))]


def correct(name):
    """Save a change that leaves the file's size and time as they were."""
    before = os.stat(name)
    edited = Path(name).read_bytes()[:-1] + b"!"
    Path(name).write_bytes(edited)
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    return edited


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
async def test_corrections_made_during_a_run_that_is_ended_outlast_the_resume(server, ending):
    async def hold_the_last(body, _):
        if prompt_of(body) == "d":
            await asyncio.Event().wait()

    async def correct_then_answer(body, request):
        if prompt_of(body) == "c":
            edited.append(correct("out.csv"))
        await hold_the_last(body, request)

    edited = []
    await again(server, "abcd", "out.csv", limit=2)
    server.script = correct_then_answer
    async with stoker("batch", "in.txt", "--url", server.url, "-o", "out.csv", "--model", "m") as process:
        await until(lambda: len(results("out.csv.results")) == 3)
        process.send_signal(ending)
        await process.wait()
    server.script = lambda *_: None
    assert await again(server, "abcd", "out.csv") == ["d"]
    assert copies() == edited
    assert "re: d" in Path("out.csv").read_text()


@pytest.mark.parametrize(("name", "options"), TABLES)
async def test_a_table_is_kept_if_and_only_if_it_was_changed(server, name, options):
    await again(server, "a", name, **options)
    os.utime(name, (4e9, 4e9))
    await again(server, "ab", name, **options)
    assert copies() == []

    between = correct(name)
    await again(server, "abc", name, **options)
    during = []
    server.script = lambda *_: during.append(correct(name))
    await again(server, "abcd", name, **options)
    assert copies() == [between, *during]

    last = correct(name)
    os.remove(f"{name}.results")
    with pytest.raises(ClientError, match="exists, with no out"):
        await again(server, "abcd", name, **options)
    assert Path(name).read_bytes() == last


async def test_a_table_with_no_record_of_what_was_written_is_kept(server):
    """As those of earlier releases are."""
    await again(server, "a", "out.csv")
    os.remove(".out.csv.sha256")
    edited = correct("out.csv")
    await again(server, "a", "out.csv")
    assert copies() == [edited]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('"text":"re: a"', '"text":"mine"'),
        ('"id":1', '"id":"mine"'),
        ('"error":', '"text":"mine","error":'),
        ('"message":"no"', '"message":"mine"'),
    ],
)
async def test_an_edited_line_of_the_results_is_kept(server, before, after):
    server.script = lambda body, _: refusal(400, "no") if prompt_of(body) == "b" else None
    await again(server, "ab")
    edited = Path("out.jsonl").read_text().replace(before, after, 1)
    Path("out.jsonl").write_text(edited)
    for _ in range(2):
        assert await again(server, "ab") == ["b"]
        assert copies() == [edited.encode()]
    assert results()[0]["text"] == json.loads(edited.splitlines()[0])["text"]


async def test_an_answer_typed_into_a_failed_line_of_an_earlier_release_is_kept(server):
    server.script = lambda *_: refusal(400, "no")
    await again(server, "a")
    [line] = results()
    del line["checksum"]
    Path("out.jsonl").write_text(json.dumps(line))
    await again(server, "a")
    assert copies() == []
    Path("out.jsonl").write_text(json.dumps(line | {"text": "mine"}))
    await again(server, "a")
    assert [json.loads(copy)["text"] for copy in copies()] == ["mine"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv.results"])
async def test_results_that_are_replaced_or_deleted_during_a_run_end_up_whole(server, name):
    def interfere(body, _):
        if prompt_of(body) == "b":
            os.remove(name)
        if prompt_of(body) == "d":
            Path(name).write_text(Path(name).read_text().replace("re: c", "my own words"))

    server.script = interfere
    await again(server, "abcd", name.removesuffix(".results"), concurrency=1)
    assert [line["text"] for line in results(name)] == ["re: a", "re: b", "re: c", "re: d"]
    [copy] = copies()
    assert b"my own words" in copy
