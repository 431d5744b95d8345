"""Under `stoker dev`, a worker owns its engine, as on RunPod."""

import pytest

from stoker.devqueue import own_worker
from tests.stoker.devqueue.process import started, wait_for
from tests.support import gpus
from utils.settings import Settings

pytestmark = pytest.mark.real

SYSTEM = "Understanding internationalization responsibilities requires extraordinary communication. " * 7
STORY = {"prompt": "Once upon a time", "max_tokens": 40, "ignore_eos": True, "temperature": 0}


def finished(job):
    wait_for(lambda: job.status() not in ("IN_QUEUE", "IN_PROGRESS"))
    return job.rp_client.get(f"any-id/status/{job.job_id}")


def kill_engine(dev):
    (engine,) = [process for process in dev.descendants() if process.name() == "llama-server"]
    engine.kill()


def test_a_prefix_is_computed_once_and_a_job_outlives_the_engine_until_the_worker_gives_up(tmp_path):
    with started(tmp_path, MAX_RESTARTS=1, MAX_MODEL_LEN=512) as dev:
        endpoint = dev.ready().endpoint()
        # As one job, so that both arrive together. Each gets a slot of its own.
        body = {"prompt": [f"{SYSTEM} Why?", f"{SYSTEM} How?"], "max_tokens": 1}
        usage = finished(endpoint.run({"route": "/v1/completions", "body": body}))["output"][0]["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 0.4 * usage["prompt_tokens"]

        job = endpoint.run(STORY)
        wait_for(lambda: job.status() != "IN_QUEUE")
        kill_engine(dev)
        assert job.status() == "IN_PROGRESS"
        status = finished(job)
        assert status["output"][0]["usage"]["completion_tokens"] == 40
        assert "retries" not in status

        kill_engine(dev)
        assert dev.process.wait(60) == 1
        assert "MAX_RESTARTS" in dev.log() and "has given up" in dev.log()


@pytest.mark.parametrize(
    ("stated", "workers", "share"),
    [(None, 1, None), (None, 2, "10.000,4.000"), ("24", 3, "8.000")],
)
def test_several_workers_divide_the_gpus(monkeypatch, stated, workers, share):
    monkeypatch.setenv("PATH", gpus.driver((20 << 10, 24 << 10), (8 << 10, 8 << 10))["PATH"])
    settings = Settings.load({"GPU_MEMORY_GB": stated} if stated else {})
    assert own_worker.variables(settings, workers).get("GPU_MEMORY_GB") == share
