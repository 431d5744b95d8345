"""A job's life as callers and workers see it, at RunPod's real timings on a clock turned by hand."""

import asyncio
import re

import pytest

from tests.stoker.devqueue.rig import rigged
from tests.support.net import until


@pytest.mark.parametrize("prefix", ["", "/v2/abc123"])
async def test_status_gains_fields_as_they_apply(rig, prefix):
    receipt = await rig.post(f"{prefix}/run", {"input": {"prompt": "é"}, "s3Config": {"bucketName": "b"}})
    job_id, worker = receipt["id"], rig.worker()
    status = f"{prefix}/status/{job_id}"
    assert re.fullmatch(r"[0-9a-f-]{36}-u1", job_id)
    assert receipt == await rig.get(status) == {"id": job_id, "status": "IN_QUEUE"}

    rig.clock.advance(2)
    assert await worker.take() == {"id": job_id, "input": {"prompt": "é"}, "s3Config": {"bucketName": "b"}}
    running = {"id": job_id, "status": "IN_PROGRESS", "delayTime": 2000, "workerId": worker.id}
    assert await rig.post(status) == running

    rig.clock.advance(3)
    await worker.done(job_id, output=["ü"])
    assert await rig.get(status) == running | {"status": "COMPLETED", "executionTime": 3000, "output": ["ü"]}


async def test_runsync_answers_when_the_job_ends(rig):
    worker, call = rig.worker(), asyncio.create_task(rig.post("/runsync", {"input": {"n": 1}}))
    job_id = (await worker.take())["id"]
    await worker.done(job_id, output=False)
    assert job_id.startswith("sync-")
    assert (await call).items() >= {"status": "COMPLETED", "output": False}.items()


@pytest.mark.parametrize(("query", "seconds"), [("", 90), ("?wait=1000", 1)])
async def test_runsync_hands_over_an_unfinished_job_when_its_wait_ends(rig, query, seconds):
    call = asyncio.create_task(rig.post(f"/runsync{query}", {"input": {"n": 1}}))
    await rig.clock.awaited(seconds)
    rig.clock.advance(seconds)
    unfinished = await call
    assert unfinished["status"] == "IN_QUEUE"

    poll, worker = asyncio.create_task(rig.get(f"/status-sync/{unfinished['id']}?wait=7000")), rig.worker()
    await rig.clock.awaited(7)
    await worker.done((await worker.take())["id"], output=1)
    assert (await poll)["output"] == 1


async def test_stream_drains_and_the_last_chunks_come_with_completed(rig):
    job_id, worker = await rig.started()
    await worker.stream(job_id, "a", {"b": None})
    chunks = [{"output": "a"}, {"output": {"b": None}}]
    assert await rig.get(f"/stream/{job_id}") == {"status": "IN_PROGRESS", "stream": chunks}
    assert await rig.get(f"/stream/{job_id}") == {"status": "IN_PROGRESS", "stream": []}
    await worker.stream(job_id, "c")
    await worker.done(job_id, output=[])
    assert await rig.get(f"/stream/{job_id}") == {"status": "COMPLETED", "stream": [{"output": "c"}]}
    assert await rig.get(f"/stream/{job_id}") == {"status": "COMPLETED", "stream": []}


async def test_stream_holds_while_the_job_is_queued(rig):
    call = asyncio.create_task(rig.get(f"/stream/{await rig.submit()}"))
    await rig.clock.awaited(9)
    rig.clock.advance(9)
    assert await call == {"status": "IN_QUEUE", "stream": []}


async def test_text_over_a_megabyte_is_split_between_characters(rig):
    job_id, worker = await rig.started()
    await worker.stream(job_id, text := "€" * 700_000)
    parts = [chunk["output"] for chunk in (await rig.get(f"/stream/{job_id}"))["stream"]]
    assert [len(part.encode()) for part in parts] == [999_999, 999_999, 100_002]
    assert "".join(parts) == text


async def test_progress_shows_as_output_and_a_late_one_is_ignored(rig):
    job_id, worker = await rig.started()
    await worker.done(job_id, status="IN_PROGRESS", output="half")
    assert (await rig.status(job_id)).items() >= {"status": "IN_PROGRESS", "output": "half"}.items()
    await worker.done(job_id, output="all")
    await worker.done(job_id, status="IN_PROGRESS", output="late")
    assert (await rig.status(job_id)).items() >= {"status": "COMPLETED", "output": "all"}.items()


async def test_cancel_stops_a_running_job_and_its_late_result_changes_nothing(rig):
    job_id, worker = await rig.started()
    stops = asyncio.create_task(worker.stops())
    await rig.clock.awaited(60)
    assert await rig.post(f"/cancel/{job_id}") == {"id": job_id, "status": "CANCELLED"}
    assert await stops == [job_id]
    await worker.done(job_id, output="late")
    status = await rig.status(job_id)
    assert status["status"] == "CANCELLED" and "output" not in status


async def test_cancel_takes_a_job_out_of_the_queue_and_leaves_a_finished_one(rig):
    await rig.post(f"/cancel/{await rig.submit()}")
    job_id, worker = await rig.started()
    await worker.done(job_id, output=1)
    assert (await rig.post(f"/cancel/{job_id}"))["status"] == "COMPLETED"


async def test_retry_runs_a_failed_job_again_with_its_output_erased(rig):
    job_id, worker = await rig.started()
    await worker.stream(job_id, "old")
    await worker.done(job_id, error="boom \ud800", output="partial")
    failed = {"status": "FAILED", "error": "boom \ud800", "output": "partial"}
    assert (await rig.status(job_id)).items() >= failed.items()

    assert await rig.post(f"/retry/{job_id}") == {"id": job_id, "status": "IN_QUEUE"}
    assert await rig.status(job_id) == {"id": job_id, "status": "IN_QUEUE", "retries": 1}
    assert await worker.take() == {"id": job_id, "input": {"n": 1}}
    await worker.done(job_id, output="new")
    assert (await rig.get(f"/stream/{job_id}"))["stream"] == []
    assert "this one is COMPLETED" in (await rig.post(f"/retry/{job_id}", expect=400))["error"]["message"]


async def test_purge_spares_running_jobs_and_health_counts_everything(rig):
    for result in ({"output": 1}, {"error": "no"}):
        job_id, worker = await rig.started()
        await worker.done(job_id, **result)
    running, _ = await rig.started()
    rig.worker()
    queued = [await rig.submit() for _ in range(3)]
    assert await rig.get("/v2/x/health") == {
        "jobs": {"completed": 1, "failed": 1, "inProgress": 1, "inQueue": 3, "retried": 0},
        "workers": {"idle": 2, "initializing": 1, "ready": 2, "running": 1, "throttled": 0, "unhealthy": 0},
    }
    assert await rig.post("/purge-queue") == {"removed": 3, "status": "completed"}
    assert (await rig.status(queued[0]))["status"] == "CANCELLED"
    assert (await rig.status(running))["status"] == "IN_PROGRESS"


async def test_batches_come_in_order_and_an_empty_poll_is_held(rig):
    ids, worker = [await rig.submit() for _ in range(3)], rig.worker()
    assert [job["id"] for job in await worker.take_batch(2)] == ids[:2]
    assert [job["id"] for job in await worker.take_batch(2)] == ids[2:]
    for job_id in ids:
        await worker.done(job_id)
    poll = asyncio.create_task(worker.take_batch(2, expect=204))
    await rig.clock.awaited(60)
    rig.clock.advance(60)
    assert await poll is None
    await worker.take_batch(0, expect=400)


async def test_a_poll_whose_worker_hung_up_takes_no_job(rig):
    poll = asyncio.create_task(rig.worker().take())
    await rig.clock.awaited(60)
    poll.cancel()
    await until(lambda: not rig.clock.waits(60))
    assert (await rig.status(await rig.submit()))["status"] == "IN_QUEUE"


async def test_a_dead_workers_jobs_go_to_the_front_once_and_then_fail(rig):
    ids, worker = [await rig.submit() for _ in range(3)], rig.worker()
    await worker.take_batch(2)
    worker.die()
    assert await rig.status(ids[0]) == {"id": ids[0], "status": "IN_QUEUE", "retries": 1}

    worker = rig.worker()
    assert [job["id"] for job in await worker.take_batch(3)] == ids
    worker.die()
    failed = {"status": "FAILED", "error": "job timed out after 1 retries", "retries": 1}
    assert (await rig.status(ids[0])).items() >= failed.items()
    assert (await rig.status(ids[2]))["status"] == "IN_QUEUE"


async def test_a_job_missing_from_pings_for_45_seconds_is_lost(rig):
    job_id, first = await rig.started()
    await first.work_for(100, job_id)
    await first.work_for(44, "another-job")
    assert (await rig.status(job_id))["status"] == "IN_PROGRESS"
    rig.clock.advance(1)
    second = rig.worker()
    assert (await second.take())["id"] == job_id
    await first.done(job_id, output="stale")
    await second.done(job_id, output="fresh")
    assert (await rig.status(job_id))["output"] == "fresh"


async def test_a_ping_may_list_a_thousand_jobs(rig):
    job_id, worker = await rig.started()
    rig.clock.advance(40)
    await worker.ping(*["x" * 44] * 1000, job_id)
    rig.clock.advance(40)
    assert (await rig.status(job_id))["status"] == "IN_PROGRESS"


@pytest.mark.parametrize(("policy", "seconds"), [({}, 600), ({"executionTimeout": 5000}, 5)])
async def test_execution_timeout_counts_from_pickup(rig, policy, seconds):
    job_id, worker = await rig.submit(policy=policy), rig.worker()
    rig.clock.advance(1000)
    await worker.take()
    await worker.work_for(seconds - 1, job_id)
    assert (await rig.status(job_id))["status"] == "IN_PROGRESS"
    rig.clock.advance(1)
    assert (await rig.status(job_id)).items() >= {
        "status": "FAILED",
        "error": "executionTimeout exceeded",
    }.items()
    assert await worker.stops() == [job_id]


@pytest.mark.parametrize(("policy", "seconds"), [(None, 86_400), ({"ttl": 10_000, "lowPriority": True}, 10)])
async def test_ttl_times_out_a_queued_job_which_can_be_retried(rig, policy, seconds):
    job_id = await rig.submit(policy=policy)
    for _ in range(2):
        rig.clock.advance(seconds - 1)
        assert (await rig.status(job_id))["status"] == "IN_QUEUE"
        rig.clock.advance(1)
        assert (await rig.status(job_id))["status"] == "TIMED_OUT"
        await rig.post(f"/retry/{job_id}")


async def test_ttl_deletes_a_running_job(rig):
    job_id, worker = await rig.started(policy={"ttl": 10_000})
    rig.clock.advance(10)
    await rig.get(f"/status/{job_id}", 404)
    assert await worker.stops() == [job_id]
    assert rig.queue.store.used_bytes == 0


@pytest.mark.parametrize(
    ("route", "query", "seconds"), [("run", "", 1800), ("runsync", "", 60), ("run", "?ttl=6000", 6)]
)
async def test_results_expire(rig, route, query, seconds):
    worker, call = rig.worker(), asyncio.create_task(rig.post(f"/{route}", {"input": {"n": 1}}))
    job_id = (await worker.take())["id"]
    await worker.stream(job_id, "unread")
    await worker.done(job_id, output=1)
    await call
    await rig.get(f"/status/{job_id}{query}")
    rig.clock.advance(seconds - 1)
    assert (await rig.status(job_id))["output"] == 1
    rig.clock.advance(1)
    assert (await rig.get(f"/status/{job_id}", 404))["error"]["type"] == "job_not_found"
    assert rig.queue.store.used_bytes == 0


async def test_wart_an_empty_input_never_reaches_the_worker(rig):
    receipt = await rig.post("/run", {"input": {}})
    assert await rig.worker().take() == {"id": receipt["id"]}


async def test_wart_an_error_that_is_no_string_looks_like_success(rig):
    job_id, worker = await rig.started()
    await worker.done(job_id, error={"message": "no"}, output=1)
    status = await rig.status(job_id)
    assert status["status"] == "COMPLETED" and not {"output", "error"} & status.keys()


async def test_wart_a_refused_result_looks_like_success_unless_the_worker_says_otherwise(rig):
    (silent, first), (explained, second) = await rig.started(), await rig.started()
    await first.done(silent, expect=400, output="x" * 20_000_000)
    await second.done(explained, expect=400, output="x" * 20_000_000)
    await second.done(explained, error="too large")
    rig.clock.advance(45)
    status = await rig.status(silent)
    assert status["status"] == "COMPLETED" and "output" not in status
    assert (await rig.status(explained))["error"] == "too large"


async def test_latency_is_a_round_trip_on_workers_calls_only():
    async with rigged(latency_ms=500) as rig:
        job_id, poll = await rig.submit(), asyncio.create_task(rig.worker().take())
        for status in ("IN_QUEUE", "IN_PROGRESS"):
            await rig.clock.awaited(0.25)
            assert (await rig.status(job_id))["status"] == status and not poll.done()
            rig.clock.advance(0.25)
        assert (await poll)["id"] == job_id
