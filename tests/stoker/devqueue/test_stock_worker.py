"""`stoker dev --command`, with a worker on the stock SDK and the official client."""

import shlex
import signal
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from stoker.commands.dev import command
from tests.stoker.devqueue.process import started, wait_for
from tests.support.net import free_port
from tests.support.worker import alive

pytestmark = pytest.mark.processes

WORKER = shlex.join([sys.executable, str(Path(__file__).with_name("sdk_worker.py"))])
# The least that counts as a worker: it asks for a job, and exits when it gets one.
ONE_POLL = """import os, urllib.request as web
web.urlopen(os.environ["RUNPOD_WEBHOOK_GET_JOB"].replace("$ID", os.environ["RUNPOD_POD_ID"]))"""


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / ".runpod").mkdir()
    (home / ".runpod/config.toml").write_text('[default]\napi_key = "the-users-own"\n')
    (home / ".env").write_text("FROM_DOTENV=yes\n")
    with started(home, "--command", WORKER, HOME=str(home), RUNPOD_SKIP_GPU_CHECK="") as running:
        yield running.ready()


def final_status(endpoint, job):
    return endpoint.rp_client.get(f"any-id/status-sync/{job.job_id}", timeout=100)


def test_a_job_runs_and_its_text_stays_out_of_the_log(dev):
    assert dev.endpoint().run_sync({"yield": ["confidential", {"é": 2}]}) == ["confidential", {"é": 2}]
    assert "confidential" not in dev.log()


def test_the_worker_gets_dotenv_and_never_dials_out(dev):
    expected = {"FROM_DOTENV": "yes", "RUNPOD_ENDPOINT_ID": "dev", "RUNPOD_SKIP_GPU_CHECK": "true"}
    assert dev.endpoint().run_sync({"variables": list(expected)}) == [expected]


def test_an_exception_fails_the_job(dev):
    endpoint = dev.endpoint()
    status = final_status(endpoint, endpoint.run({"raise": "no such voice"}))
    assert status["status"] == "FAILED" and "no such voice" in status["error"]


def test_chunks_arrive_while_the_job_runs_and_cancel_reaches_the_handler(dev, tmp_path):
    job = dev.endpoint().run({"yield": ["first"], "hang": str(tmp_path / "stopped")})
    assert next(job.stream()) == "first"
    assert job.cancel()["status"] == "CANCELLED"
    wait_for((tmp_path / "stopped").exists, dev.log)


def test_a_worker_that_dies_is_replaced_and_its_job_runs_again(dev, tmp_path):
    endpoint, before = dev.endpoint(), dev.descendants()
    old = [process for process in before if any("sdk_worker" in word for word in process.cmdline())]
    status = final_status(endpoint, endpoint.run({"die_unless": str(tmp_path / "died"), "yield": ["again"]}))
    assert (status["status"], status["retries"], status["output"]) == ("COMPLETED", 1, ["again"])
    assert "was killed by signal 9" in dev.log()
    assert old and not alive(old)


@pytest.mark.slow
def test_a_worker_that_asks_to_be_replaced_is_and_ctrl_c_ends_one_that_is_stuck(tmp_path):
    with started(tmp_path, "--command", WORKER, REFRESH="1") as dev:
        endpoint = dev.ready().endpoint()
        first = final_status(endpoint, endpoint.run({"yield": [1]}))
        stuck = endpoint.run({"yield": ["started"], "block": True})
        assert next(stuck.stream()) == "started"
        second = endpoint.rp_client.get(f"any-id/status/{stuck.job_id}")
        assert first["workerId"] != second["workerId"] and "retries" not in second

        assert dev.stop() == 0
        assert "Traceback" not in dev.log()


def test_a_worker_that_keeps_crashing_waits_longer_and_shows_as_unhealthy(tmp_path):
    with started(tmp_path, "--command", shlex.join([sys.executable, "-c", ONE_POLL])) as dev:
        endpoint = dev.ready().endpoint()
        assert final_status(endpoint, endpoint.run({"n": 1}))["error"] == "job timed out after 1 retries"
        endpoint.run({"n": 2})
        wait_for(lambda: "Starting another in 1 s" in dev.log(), dev.log)
        wait_for(lambda: endpoint.health()["workers"]["unhealthy"], dev.log, 10)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_worker_outlives_the_queue(tmp_path, number):
    forks = shlex.join(["sh", "-c", 'sleep 600 & "$0" -c "$1"; wait', sys.executable, ONE_POLL])
    with started(tmp_path, "--command", forks) as dev:
        assert dev.ready().stop(number) == (-number if number == signal.SIGKILL else 0)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("no-such-program", "Cannot start the worker 'no-such-program'"),
        ("sh -c 'echo bad import; exit 3'", "exited with code 3 before it asked for a job"),
    ],
)
def test_a_worker_that_cannot_start_ends_the_command(tmp_path, program, words):
    port = free_port()
    with started(tmp_path, "--command", program, "--workers", "2", "--port", str(port)) as dev:
        assert dev.process.wait(60) == 1
        assert words in dev.log() and f":{port}" in dev.log()
        assert "Traceback" not in dev.log() and "Ready" not in dev.log()


@pytest.mark.parametrize(
    "options",
    [
        ["--command", ""],
        ["--command", "'open"],
        ["--command", "x", "--handler", __file__],
        ["--workers", "0"],
        ["--latency-ms", "nan"],
    ],
)
def test_wrong_options_are_named(options):
    result = CliRunner().invoke(command, options)
    assert result.exit_code == 2 and options[0] in result.stderr
