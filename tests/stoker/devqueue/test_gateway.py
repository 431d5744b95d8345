"""The /openai routes, with the worker played by hand."""

import asyncio

import aiohttp
import pytest

CHAT = "/v2/x/openai/v1/chat/completions"


async def asked(rig, body):
    """The pending response, its job's id and the worker that has the job."""
    call, worker = asyncio.ensure_future(rig.session.post(rig.url + CHAT, json=body)), rig.worker()
    job = await worker.take()
    assert job["input"] == {"openai_route": "/v1/chat/completions", "openai_input": body}
    return call, job["id"], worker


async def test_a_get_carries_only_its_route(rig):
    call, worker = asyncio.create_task(rig.get("/openai/v1/models/org/name?x=1")), rig.worker()
    job = await worker.take()
    assert job["input"] == {"openai_route": "/v1/models/org/name"}
    await worker.done(job["id"], output=[{"id": "org/name"}])
    assert await call == {"id": "org/name"}


@pytest.mark.parametrize(
    ("output", "body"),
    [
        ([{"a": 1}], {"a": 1}),
        ({"a": 1}, {"a": 1}),
        (['{"a": 1}'], {"a": 1}),
        ([1, 2], [1, 2]),
        ([{"object": "error", "code": 400}], {"object": "error", "code": 400}),
    ],
)
async def test_a_completed_job_is_a_200_whatever_it_says(rig, output, body):
    call, job_id, worker = await asked(rig, {"model": "m"})
    await worker.done(job_id, output=output)
    async with await call as response:
        assert (response.status, await response.json()) == (200, body)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failed_job_is_a_500_even_if_the_caller_is_at_fault(rig, stream):
    call, job_id, worker = await asked(rig, {"stream": stream})
    await worker.done(job_id, error='{"status": 400}')
    async with await call as response:
        assert response.status == 500
        assert (await response.json())["error"]["message"].endswith('FAILED: {"status": 400}')


@pytest.mark.parametrize("result", [{"output": []}, {"error": "the engine died"}])
async def test_yields_are_joined_live_and_nothing_is_added(rig, result):
    call, job_id, worker = await asked(rig, {"stream": True})
    await worker.stream(job_id, "data: é\n\nda")
    async with await call as response:
        assert response.content_type == "text/event-stream"
        assert await response.content.readexactly(12) == "data: é\n\nda".encode()
        await worker.stream(job_id, "ta: 2\n\n", {"not": "framed"})
        await worker.done(job_id, **result)
        assert await response.content.read() == b'ta: 2\n\n{"not":"framed"}'


async def test_a_stream_breaks_when_its_job_starts_over(rig):
    call, job_id, worker = await asked(rig, {"stream": True})
    await worker.stream(job_id, "data: 1\n\n")
    async with await call as response:
        worker.die()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_hanging_up_does_not_cancel_the_job(rig):
    call, job_id, worker = await asked(rig, {"stream": True})
    await worker.stream(job_id, "data: 1\n\n")
    (await call).close()

    async def unread():
        await worker.stream(job_id, "data: 2\n\n")
        return (await rig.get(f"/stream/{job_id}"))["stream"]

    while not await unread():  # until the gateway has noticed, and stopped reading
        pass
    assert (await rig.status(job_id))["status"] == "IN_PROGRESS"
