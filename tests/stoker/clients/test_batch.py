import asyncio
import gc
import json
import os
import pty
import shutil
import signal
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoker.clients import BatchSummary, ClientError, arun_batch
from tests.stoker.clients.servers import answer, prompt_of, prompts_file, refusal, results, run_stoker, stoker
from tests.support.net import free_port, until
from utils.errors import ContextOverflow

SAMPLES = Path(__file__).with_name("samples")
OUT = Path("out.jsonl")


def batch(url, input="in.txt", **options):
    return arun_batch(input, url, OUT, **options)


def command(url, *more):
    return ("batch", "in.txt", "--url", url, "--output", str(OUT), *more)


def assert_complete(prompts):
    assert [(r["id"], r["text"]) for r in results()] == [(i, f"re: {p}") for i, p in enumerate(prompts, 1)]
    assert sorted(os.listdir()) == ["in.txt", "out.jsonl"]


async def test_rows_end_in_input_order_however_they_finish(server):
    async def first_row_last(body, _):
        if body["prompt"] == "p0":
            await until(lambda: len(results()) == 19)

    prompts, server.script = prompts_file(20), first_row_last
    assert await batch(server.url, concurrency=4) == BatchSummary(rows=20)
    assert_complete(prompts)
    first = results()[0]
    assert first["response"] == answer({"prompt": "p0"})
    assert (first["finish_reason"], first["usage"]) == ("stop", first["response"]["usage"])
    assert server.bodies[0] == {"model": "paced", "prompt": "p0", "max_tokens": 1024}


async def test_the_command_sends_its_flags_and_sums_up(server):
    Path("in.txt").write_text('{"prompt": "a"}\nnot json\n{"prompt": "long", "id": "x"}\n')
    server.script = lambda body, _: web.json_response(
        answer(body, "length" if prompt_of(body) == "long" else "stop")
    )
    flags = (
        "--system Brief --n 2 --max-tokens 9 --temperature 0 --stop a --stop b --api-key k --concurrency 1"
    )
    code, out, err = await run_stoker(*command(server.url, *flags.split(), "--extra-body", '{"top_k": 3}'))
    spent, counted = out.splitlines()
    assert (code, counted) == (1, "3 rows: 2 answered, 1 failed, 1 cut by length.")
    assert spent.startswith("This run: 6 tokens in, 4 out, ")
    guess, failure = err.splitlines()
    assert "is read as JSON" in guess and failure.startswith("in.txt, line 2: ")
    messages = [{"role": "system", "content": "Brief"}, {"role": "user", "content": "a"}]
    sampling = {"n": 2, "max_tokens": 9, "temperature": 0, "stop": ["a", "b"], "top_k": 3}
    assert server.bodies[0] == {"model": "paced", "messages": messages, **sampling}
    assert server.headers[0]["Authorization"] == "Bearer k"
    good, bad, cut = results()
    assert good["text"] == ["re: a", "re: a!"]
    assert (bad["line"], bad["error"]["type"], "text" in bad) == (2, "bad_row", False)
    assert (cut["id"], cut["finish_reason"]) == ("x", ["length", "length"])


async def test_only_failed_rows_are_tried_again(server):
    prompts = prompts_file(5)
    server.script = lambda body, _: refusal(400, "not now") if body["prompt"] in ("p1", "p3") else None
    assert await batch(server.url) == BatchSummary(rows=5, failed=2)
    assert results()[1]["error"] == {"message": "not now", "type": "http_400", "status": 400}
    server.script, server.bodies = lambda *_: None, []
    assert await batch(server.url, concurrency=1, api_key="new") == BatchSummary(rows=5, resumed=3)
    assert server.prompts == ["p1", "p3"]
    assert_complete(prompts)
    assert await batch(f"127.0.0.1:{free_port()}") == BatchSummary(rows=5, resumed=5)


async def test_a_file_cut_at_any_point_resumes(queue):
    prompts = prompts_file(3)
    await batch(queue.url, model="m")
    whole = OUT.read_bytes()
    line = whole.index(b"\n")
    for size in (0, 1, 6, 40, line - 1, line, line + 1, line + 4, len(whole) - 2):
        OUT.write_bytes(whole[:size])
        queue.jobs.clear()
        await batch(queue.url, model="m")
        assert OUT.read_bytes() == whole
        assert sorted(queue.prompts) == prompts[whole[: size + 1].count(b"\n") :]


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(max_size=5), min_size=1, max_size=5), st.data())
async def test_any_order_of_answers_and_failures_cut_at_any_byte_resumes(queue, texts, data):
    prompts = [f"{row}:{text}" for row, text in enumerate(texts)]
    Path("in.txt").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    failing = data.draw(st.sets(st.sampled_from(prompts)))
    OUT.unlink(missing_ok=True)
    queue.script = lambda body: {"status": "FAILED", "error": "no"} if body["prompt"] in failing else None
    await batch(queue.url, model="m")

    shuffled = b"".join(data.draw(st.permutations(OUT.read_bytes().splitlines(keepends=True))))
    cut = data.draw(st.integers(0, len(shuffled)))
    OUT.write_bytes(shuffled[:cut])
    # A line that lacks only its newline is whole.
    whole = map(json.loads, shuffled[: cut + 1].split(b"\n")[:-1])
    paid = {prompts[line["id"] - 1] for line in whole if "error" not in line}

    queue.jobs.clear()
    queue.script = lambda body: None
    assert await batch(queue.url, model="m") == BatchSummary(rows=len(prompts), resumed=len(paid))
    assert sorted(queue.prompts) == [prompt for prompt in prompts if prompt not in paid]
    assert_complete(prompts)


async def test_a_killed_run_resumes_without_paying_twice(server):
    async def hold_some(body, _):
        if body["prompt"] in ("p2", "p9", "p30"):
            await asyncio.Event().wait()

    prompts, server.script = prompts_file(60), hold_some
    async with stoker(*command(server.url, "--concurrency", "3")) as process:
        await until(lambda: "p30" in server.prompts and len(results()) == 28)
        with pytest.raises(ClientError, match="Another `stoker batch`"):
            await batch(server.url)
        process.kill()
    server.script, server.bodies = lambda *_: None, []
    assert (await batch(server.url)).resumed == 28
    assert sorted(server.prompts) == sorted(["p2", "p9", *prompts[30:]])
    assert_complete(prompts)


async def test_a_killed_run_picks_up_its_queue_jobs(queue):
    prompts, queue.held = prompts_file(8), {"p1", "p2", "p4"}
    async with stoker(*command(queue.url, "--concurrency", "3")) as process:
        await until(lambda: len(results("out.jsonl.jobs")) == 5 and len(results()) == 2)
        process.kill()
    with pytest.raises(ClientError, match="another model"):
        await batch(queue.url, model="other")
    expired = next(job for job, sent in queue.jobs.items() if "p4" in str(sent))
    queue.jobs["gone"], queue.held = queue.jobs.pop(expired), set()
    await batch(queue.url)
    assert (sorted(queue.prompts), queue.cancelled) == (sorted([*prompts, "p4"]), [])
    assert_complete(prompts)


async def test_ctrl_c_cancels_outstanding_jobs(queue):
    prompts, queue.held = prompts_file(6), {"p1", "p2"}
    async with stoker(*command(queue.url, "--concurrency", "2")) as process:
        await until(lambda: "p2" in queue.prompts)
        process.send_signal(signal.SIGINT)
        _, err = await process.communicate()
    assert (process.returncode, err) == (130, b"Interrupted. The same command resumes.\n")
    assert sorted(queue.jobs[job]["openai_input"]["prompt"] for job in queue.cancelled) == ["p1", "p2"]
    queue.held = set()
    await batch(queue.url)
    assert_complete(prompts)


async def test_a_job_still_being_submitted_is_cancelled_too(queue):
    prompts_file(1)
    gate = asyncio.Event()
    queue.submitting = lambda _: gate.wait()
    run = asyncio.create_task(batch(queue.url, model="m"))
    await until(lambda: queue.headers)
    run.cancel()
    gate.set()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert queue.cancelled == ["job-0"]


async def test_a_run_that_stops_keeps_the_ids_of_jobs_still_being_submitted(queue, caplog):
    async def run_out_of_credit(prompt):
        if prompt == "p0":
            await until(lambda: len(queue.headers) == 3)
        else:
            await until(lambda: refused)
            await asyncio.sleep(0.1)  # a slow answer, well after the first refusal
        if prompt != "p1":
            refused.append(prompt)
            raise web.HTTPPaymentRequired(text="no credit")

    prompts, refused, queue.submitting = prompts_file(3), [], run_out_of_credit
    with pytest.raises(ClientError, match="no credit"):
        await batch(queue.url, model="m")
    queue.submitting = None
    await batch(queue.url, model="m")
    assert_complete(prompts)
    assert queue.prompts.count("p1") == 1
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_a_job_that_could_not_be_polled_is_kept_for_the_next_run(queue):
    prompts, queue.poll_faults = prompts_file(1), [503, 503]
    assert (await batch(queue.url, model="m", retries=1)).failed == 1
    await batch(queue.url, model="m")
    assert (queue.prompts, queue.cancelled) == (prompts, [])
    assert_complete(prompts)


async def test_an_overflowing_job_is_sent_again_with_what_fits(queue):
    failed = {"status": "FAILED", "error": json.dumps(ContextOverflow.of(1000, 700, 500).details())}
    queue.script = lambda body: failed if body["max_tokens"] > 300 else None
    prompts_file(1)
    assert await batch(queue.url, max_tokens=500) == BatchSummary(rows=1, lowered=1)
    assert (results()[0]["lowered_max_tokens"], len(queue.prompts)) == (300, 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input": "other.txt"}, "another input"),
        ({"temperature": 0}, "other parameters"),
        ({"chat": True}, "other parameters"),
        ({"extra_body": {"seed": 1}}, "other parameters"),
        ({"model": "other"}, r"another model \(mine, not other\)"),
        ({"model": None}, r"another model \(mine, not paced\)"),
    ],
)
async def test_results_of_another_run_are_left_alone(server, change, cause):
    prompts_file(2)
    Path("other.txt").write_text("q0\nq1")
    server.script = lambda body, _: refusal(400, "no") if body["prompt"] == "p1" else None
    await batch(server.url, model="mine")
    before = OUT.read_bytes()
    with pytest.raises(ClientError, match=cause):
        await batch(server.url, **{"model": "mine", **change})
    assert (OUT.read_bytes(), len(server.bodies)) == (before, 2)


async def test_a_rows_model_counts_unless_one_is_given(server):
    Path("in.txt").write_text('{"prompt": "a", "model": "theirs"}')
    await batch(server.url)
    with pytest.raises(ClientError, match="other parameters"):
        await batch(server.url, model="paced")
    OUT.unlink()
    await batch(server.url, model="paced")
    assert [body["model"] for body in server.bodies] == ["theirs", "paced"]


async def test_a_resumed_run_keeps_its_model_when_another_is_listed_first(server):
    Path("in.txt").write_text('{"prompt": "a", "model": "theirs"}\n{"prompt": "b"}')
    server.script = lambda body, _: refusal(400, "not now") if body["prompt"] == "b" else None
    await batch(server.url)
    server.script, server.listed = lambda *_: None, ["newer", "paced"]
    assert await batch(server.url) == BatchSummary(rows=2, resumed=1)
    assert server.bodies[-1]["model"] == "paced"


async def test_a_run_in_which_every_row_failed_can_be_corrected(server):
    prompts = prompts_file(2)
    server.script = lambda body, _: refusal(404, "no such model") if body["model"] == "typo" else None
    assert (await batch(server.url, model="typo")).failed == 2
    await batch(server.url)
    assert_complete(prompts)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"my notes", "line 1, is not a line"),
        (b'{"id": 1, "prompt": "x"}', "line 1, is not a line"),
        (b'{"id": 1, "batch": {"version": 2}}\n', "newer Stoker"),
    ],
)
async def test_a_file_that_is_not_ours_is_not_overwritten(server, content, cause):
    prompts_file(1)
    OUT.write_bytes(content)
    with pytest.raises(ClientError, match=cause):
        await batch(server.url)
    assert OUT.read_bytes() == content


@pytest.mark.parametrize(
    ("input", "output", "options", "cause"),
    [
        ("none.txt", OUT, {}, "Cannot read none.txt"),
        ("empty.txt", OUT, {}, "no rows"),
        ("in.txt", "in.txt", {}, "is the input file"),
        ("in.txt", "no/out.jsonl", {}, "folder does not exist"),
        ("in.txt", ".", {}, "not a regular file"),
        ("in.txt", OUT, {"concurrency": 5000}, "--concurrency .* 4096"),
        ("in.txt", OUT, {"extra_body": "[1]"}, "--extra-body .* JSON object"),
        ("in.txt", OUT, {"max_token": 1}, "no such option"),
        ("in.txt", OUT, {"dialect": "tgi", "chat": True}, "not chat messages"),
    ],
)
async def test_mistakes_are_refused_before_any_request(server, input, output, options, cause):
    prompts_file(1)
    Path("empty.txt").write_text("\n")
    with pytest.raises(ClientError, match=cause):
        await arun_batch(input, server.url, output, **options)
    assert (server.bodies, server.other_calls, OUT.exists()) == ([], [], False)


async def test_a_refused_key_stops_the_run(server):
    prompts_file(500)
    server.script = lambda *_: refusal(401, "wrong key")
    with pytest.raises(ClientError, match="wrong key"):
        await batch(server.url, concurrency=2)
    assert len(server.bodies) <= 2


async def test_version_1_results_and_jobs_still_resume(queue):
    """The sample is of a killed run: a answered, b failed, c submitted as job-3, d not started."""
    shutil.copy(SAMPLES / "batch-v1-input.csv", "in.csv")
    shutil.copy(SAMPLES / "batch-v1.jsonl", OUT)
    jobs = (SAMPLES / "batch-v1.jsonl.jobs").read_text()
    Path("out.jsonl.jobs").write_text(jobs.replace(json.loads(jobs.splitlines()[0])["url"], queue.url))
    queue.jobs["job-3"] = {"openai_input": {"prompt": "from the earlier run"}}
    kept = results()[0]
    summary = await batch(
        queue.url, "in.csv", model="queued", system="Be brief.", max_tokens=20, temperature=0.5
    )
    assert summary == BatchSummary(rows=4, resumed=1)
    assert results()[0] == kept
    assert [r["text"] for r in results()] == ["re: One", "re: Two", "re: from the earlier run", "re: Four"]


async def test_a_terminal_gets_a_progress_bar(queue):
    prompts_file(3)
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}
    try:
        async with stoker(*command(queue.url), stderr=terminal, env=environment) as process:
            assert await process.wait() == 0
        os.set_blocking(screen, False)
        assert b"/3" in os.read(screen, 1 << 16)
    finally:
        os.close(screen)
        os.close(terminal)
