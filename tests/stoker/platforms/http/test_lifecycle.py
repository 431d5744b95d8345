"""The server as a program: starting, the load balancer's checks, failing and stopping."""

import asyncio
import signal
import sys

import pytest

from tests.support.fake_engine import words
from tests.support.fake_queue import events, text
from tests.support.net import free_port
from tests.support.serving import calling, program
from tests.support.worker import FAKE_ENGINE, HANDLER, STOKER, alive, run

pytestmark = pytest.mark.processes

COMPLETIONS = "/v1/completions"
OWN_ENGINE = {"ENGINE_COMMAND": FAKE_ENGINE, "ENGINE_ARGS": "-m fake.gguf"}


async def ping_until(server, status, route="/ping", **options):
    for _ in range(6000):
        if (response := await server.call(route, **options)).status == status:
            return response
        await asyncio.sleep(0.02)
    raise AssertionError(server.child.log())


async def test_the_load_balancer_contract_from_handler_py(fake, tmp_path):
    fake.ready_at, port = float("inf"), free_port()
    (tmp_path / ".env").write_text("ENDPOINT_TYPE=LB\n")
    env = {"ENGINE_URL": fake.url, "PORT_HEALTH": port, "HEALTH_CHECK_PATH": "/up", "RUNPOD_POD_ID": "w1"}
    env["RUNPOD_ENDPOINT_ID"] = "abc"
    # RunPod may set the queue's variables on any worker.
    env["RUNPOD_WEBHOOK_GET_JOB"] = f"{fake.url}/job-take/$ID"
    async with program(env, HANDLER) as server, calling(f"http://127.0.0.1:{port}") as health:
        assert [(await health.call(route)).status for route in ("/ping", "/up")] == [204, 204]
        fake.ready_at = 0
        await ping_until(health, 200)
        gateway = {"Host": "abc.api.runpod.ai", "Origin": "https://app.example", "Authorization": "Bearer rp"}
        assert (await server.call(COMPLETIONS, {"prompt": "Hi"}, headers=gateway)).status == 200
        assert (await health.call(COMPLETIONS, {"prompt": "Hi"})).status == 404
        assert set(fake.other_calls) == {"/v1/models"}


async def test_ping_shows_why_the_engine_failed_and_then_the_exit_is_non_zero():
    crash = f"{sys.executable} -c 'raise SystemExit(\"CUDA out of memory\")'"
    env = {**OWN_ENGINE, "ENGINE_COMMAND": crash, "ENDPOINT_TYPE": "lb", "API_KEY": "k", "ERROR_LINGER": 600}
    async with program(env, [*STOKER, "worker"]) as server:
        await server.child.until(lambda: "ERROR_LINGER" in server.child.log())
        anonymous, keyed = [await server.call("/ping", headers=h) for h in ({}, {"x-api-key": "k"})]
        assert anonymous.status == keyed.status >= 500
        assert "CUDA out of memory" in keyed.said["error"]["message"] and "CUDA" not in str(anonymous.said)
        assert (await server.call(COMPLETIONS, {"prompt": "Hi"}, headers={"x-api-key": "k"})).status == 503
        server.child.process.terminate()
        assert await server.child.exited() == 1


async def test_a_dead_engine_is_restarted_and_in_the_end_the_server_exits(tmp_path):
    dies = {"prompt": "Hi", "stream": True, "fake": {"fault": "exit", "gap": 0.01}}
    env = {**OWN_ENGINE, "MAX_RESTARTS": 1, "ERROR_LINGER": 0.5, "FAKE_ENGINE_DIES_IF": tmp_path / "broken"}
    async with program(env) as server:
        assert events((await server.call(COMPLETIONS, dies)).said)[-1]["error"]["status"] == 400
        assert (await server.call(COMPLETIONS, dies)).status == 400
        assert (await server.call(COMPLETIONS, {"prompt": "Hi"})).status == 200
        assert (await server.metrics())["stoker_engine_restarts_total"] == 2
        (tmp_path / "broken").touch()
        assert (await server.call(COMPLETIONS, {"prompt": "Hi"})).status == 503
        assert await server.child.exited() == 1
        assert "MAX_RESTARTS" in server.child.log() and "Traceback" not in server.child.log()


async def test_sigterm_lets_requests_finish_and_leaves_no_engine():
    stuck = {"prompt": "Hi", "stream": True, "fake": {"fault": "stall"}}
    paced = {"prompt": "Hi", "stream": True, "max_tokens": 20, "fake": {"gap": 0.05}}
    async with (
        program({**OWN_ENGINE, "SHUTDOWN_TIMEOUT": 600}) as server,
        server.open(COMPLETIONS, stuck) as cut,
        server.open(COMPLETIONS, paced) as finishes,
    ):
        children = server.child.descendants()
        server.child.process.terminate()
        assert (await ping_until(server, 503)).said == {"status": "stopping"}
        assert (await server.call(COMPLETIONS, paced)).status == 503
        assert text(await finishes.text()) == words(20)
        server.child.process.send_signal(signal.SIGINT)  # a second signal ends the wait
        assert "shutting down" in events(await cut.text())[-1]["error"]["message"]
        assert await server.child.exited() == 0
        await server.child.until(lambda: not alive(children))
        assert children and "Traceback" not in server.child.log()


async def test_the_drain_ends_at_its_deadline(fake):
    async with program({"ENGINE_URL": fake.url, "SHUTDOWN_TIMEOUT": 0.2}) as server:
        stuck = asyncio.create_task(server.call(COMPLETIONS, {"prompt": "Hi", "fake": {"fault": "silent"}}))
        await server.child.until(lambda: fake.inside)
        server.child.process.terminate()
        assert (await stuck).status == 503
        assert await server.child.exited() == 0


async def test_what_stops_the_start_is_one_sentence(fake):
    port = fake.url.rpartition(":")[2]
    queue = {"RUNPOD_WEBHOOK_GET_JOB": f"{fake.url}/job-take/$ID"}
    cases = [
        ([*STOKER, "serve", "--port", port], {}, f"Port {port} is in use"),
        ([*STOKER, "serve", "--port", port], {"GENERATE_DELIMITER": "tab"}, "'newline' or 'nul'"),
        (HANDLER, {**queue, "ENDPOINT_TYPE": "http"}, "'queue' or 'load-balancer'"),
    ]
    results = await asyncio.gather(
        *(run(command, {"ENGINE_URL": fake.url, **env}) for command, env, _ in cases)
    )
    for result, (*_, cause) in zip(results, cases, strict=True):
        assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr


async def test_the_queue_worker_imports_no_server_and_no_translator():
    code = "import sys, stoker.entry, stoker.platforms.runpod.worker; print(*sys.modules)"
    loaded = (await run([sys.executable, "-c", code])).stdout.split()
    assert "stoker.jobs" in loaded
    heavy = ("aiohttp", "prometheus", "stoker.platforms.http", "stoker.dialects.tgi", "stoker.dialects.vllm")
    assert [name for name in loaded if name.startswith(heavy)] == []
