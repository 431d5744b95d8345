import pytest
from aiohttp import web

from stoker.devqueue import webhooks
from tests.support.net import serve, until


class Receiver:
    def __init__(self):
        self.bodies, self.statuses = [], []

    async def handle(self, request):
        assert request.content_type == "application/json"
        self.bodies.append(await request.json())
        return web.Response(
            status=self.statuses.pop(0) if self.statuses else 200, headers={"Location": "/hook"}
        )


@pytest.fixture
async def receiver():
    hook = Receiver()
    async with serve([web.post("/hook", hook.handle)]) as url:
        hook.url = f"{url}/hook?key=hush"
        yield hook


async def test_the_status_object_is_posted_with_input_and_webhook(rig, receiver):
    job_id, worker = await rig.started(webhook=receiver.url)
    await worker.done(job_id, output=[1])
    await until(lambda: receiver.bodies)
    assert receiver.bodies == [await rig.status(job_id) | {"input": {"n": 1}, "webhook": receiver.url}]


async def test_three_attempts_follow_no_redirect_and_leave_the_job_alone(rig, receiver, caplog):
    receiver.statuses = [500, 307, 404]
    job_id, worker = await rig.started(webhook=receiver.url)
    await worker.done(job_id, output=[1])
    for attempts, gap in ((1, 5), (2, 15)):
        await rig.clock.awaited(gap)
        assert len(receiver.bodies) == attempts
        rig.clock.advance(gap)
    await until(lambda: "failed 3 times; last: HTTP 404" in caplog.text)
    assert len(receiver.bodies) == 3 and "hush" not in caplog.text
    assert (await rig.status(job_id))["status"] == "COMPLETED"


async def test_undelivered_webhooks_have_a_budget(rig, receiver, caplog):
    job = rig.queue.store.get(await rig.submit(webhook=receiver.url))
    sender = webhooks.Webhooks(rig.clock, budget_bytes=2 * webhooks.TASK_OVERHEAD_BYTES)
    sender.send(job)
    sender.send(job)
    assert caplog.text.count("is dropped") == 1
    await until(lambda: sender.send(job) or len(receiver.bodies) >= 2)
    await sender.aclose()
