"""Requests that the queue refuses, and its bound on memory."""

import gzip
import io
import json

import pytest

from tests.stoker.devqueue.rig import pieces, rigged

INPUT = {"input": {"n": 1}}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"prompt": "Hi"}, "input"),
        ({"input": "Hi"}, "input"),
        (INPUT | {"policy": []}, "policy"),
        (INPUT | {"policy": {"ttl": 9999}}, "policy.ttl"),
        (INPUT | {"policy": {"ttl": "60000"}}, "policy.ttl"),
        (INPUT | {"policy": {"ttl": True}}, "policy.ttl"),
        (INPUT | {"policy": {"executionTimeout": 604_800_001}}, "policy.executionTimeout"),
        (INPUT | {"policy": {"lowPriority": "yes"}}, "policy.lowPriority"),
        (INPUT | {"s3Config": "bucket"}, "s3Config"),
        *[
            (INPUT | {"webhook": url}, "webhook")
            for url in (1, "hook", "ftp://127.0.0.1", "http://", "http://[")
        ],
    ],
)
async def test_a_wrong_field_is_named(rig, body, param):
    error = (await rig.post("/run", body, 400))["error"]
    assert error["param"] == param and param in error["message"]
    assert not rig.queue.waiting


@pytest.mark.parametrize("wait", ["999", "300001", "soon", "", "-1", "9" * 5000])
async def test_a_wrong_wait_queues_nothing(rig, wait):
    assert (await rig.post(f"/runsync?wait={wait}", INPUT, 400))["error"]["param"] == "wait"
    assert not rig.queue.waiting


@pytest.mark.parametrize("route", ["/run", "/openai/v1/completions"])
@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (b"", "is empty"),
        (b'{"input": ', "not JSON"),
        (b'{"input": {"max_tokens": NaN}}', "NaN or Infinity"),
        (b"[1]", "must be a JSON object"),
        (b'{"input": {"a": "\xe9"}}', "not UTF-8"),
        (b'{"input": {"a": ' + b"[" * 150 + b"]" * 150 + b"}}", "100 levels"),
        (b"[" * 100_000, "100 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_malformed_body_is_explained(rig, route, raw, words):
    assert words in (await rig.call("POST", route, 400, data=raw))["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
async def test_a_body_as_windows_saves_it_reads_the_same(rig, encoding):
    await rig.call("POST", "/run", data='{"input":\r\n {"prompt": "é NaN"}}\r\n'.encode(encoding))
    assert (await rig.worker().take())["input"] == {"prompt": "é NaN"}


def body_of(size):
    return b'{"input": {"a": "' + b"x" * (size - 20) + b'"}}'


async def test_size_limits_hold_however_the_body_is_sent(rig):
    await rig.call("POST", "/run", data=io.BytesIO(body_of(10_000_000)))
    over = body_of(10_000_001)
    for options in (
        {"data": io.BytesIO(over)},
        {"data": pieces(over)},
        {"data": gzip.compress(over, 1), "headers": {"Content-Encoding": "gzip"}},
    ):
        assert "10,000,000 bytes" in (await rig.call("POST", "/run", 413, **options))["error"]["message"]
    refusal = await rig.call("POST", "/runsync", 413, data=io.BytesIO(body_of(20_000_001)))
    assert "20,000,000 bytes" in refusal["error"]["message"]


async def test_a_body_that_is_not_what_its_header_says_is_a_400(rig):
    await rig.call("POST", "/run", 400, data=json.dumps(INPUT), headers={"Content-Encoding": "gzip"})


async def test_wrong_routes_methods_and_ids_get_json(rig):
    assert (await rig.get("/v2/x/nothing", 404))["error"]["type"] == "route_not_found"
    assert "takes POST" in (await rig.get("/run", 405))["error"]["message"]
    for route in ("status", "status-sync", "stream", "cancel", "retry"):
        assert (await rig.post(f"/{route}/unknown", expect=404))["error"]["type"] == "job_not_found"


async def test_the_key_is_needed_on_every_route():
    async with rigged(api_key="sésame") as rig:
        for headers in (
            {"Authorization": "bearer sésame"},
            {"Authorization": "sésame"},
            {"x-api-key": "sésame"},
        ):
            await rig.get("/health", headers=headers)
        for route in ("/health", "/v2/x/status/y", "/openai/v1/models"):
            assert "missing" in (await rig.get(route, 401))["error"]["message"]
        assert (
            "wrong"
            in (await rig.post("/run", INPUT, 401, headers={"x-api-key": "sésam"}))["error"]["message"]
        )


async def test_without_a_key_only_local_pages_may_call(rig):
    await rig.post("/run", INPUT, 403, headers={"Origin": "https://pages.example"})
    await rig.post("/run", INPUT, headers={"Origin": "http://localhost:3000"})


async def test_jobs_go_only_to_workers_that_hold_the_token(rig):
    await rig.submit()
    url = rig.worker().url("GET_JOB").partition("?")[0]
    await rig.get(url, 401)
    await rig.get(url[url.index("/v2") :], 404)
    assert len(rig.queue.waiting) == 1


async def test_a_full_queue_refuses_new_jobs_and_keeps_the_old():
    async with rigged(budget_bytes=100_000) as rig:
        ids = [await rig.submit({"a": "x" * 10_000}) for _ in range(4)]
        refusal = await rig.post("/run", {"input": {"a": "x" * 10_000}}, 429)
        assert "50,000 bytes" in refusal["error"]["message"]
        assert [job["id"] for job in await rig.worker().take_batch(9)] == ids


async def test_the_oldest_results_make_room():
    async with rigged(budget_bytes=100_000) as rig:
        ids = []
        for _ in range(4):
            job_id, worker = await rig.started()
            await worker.done(job_id, output="x" * 30_000)
            ids.append(job_id)
        await rig.get(f"/status/{ids[0]}", 404)
        assert [len((await rig.status(job_id))["output"]) for job_id in ids[1:]] == [30_000] * 3


async def test_an_endless_stream_runs_while_it_is_read_and_fails_when_it_is_not():
    async with rigged(budget_bytes=100_000) as rig:
        job_id, worker = await rig.started()
        for _ in range(5):
            await worker.stream(job_id, "x" * 40_000)
            assert (await rig.get(f"/stream/{job_id}"))["status"] == "IN_PROGRESS"
        await worker.stream(job_id, *["x" * 40_000] * 3)
        assert "100,000 bytes of unread output" in (await rig.status(job_id))["error"]
        assert await worker.stops() == [job_id]
