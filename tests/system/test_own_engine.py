"""An engine of the user's own, in a file beside the handler, with no edit to Stoker."""

import json
import shutil

import pytest

from tests.support import acme, entry_points
from tests.support.fake_queue import events
from tests.support.serving import program
from tests.support.worker import STOKER, run

pytestmark = pytest.mark.processes

ENV = {"ENGINE": "my_acme:Acme", "MODEL_NAME": "anvil"}
# It refuses any answer but the engine's true one, so a job that succeeds has carried that answer.
HANDLER = """
from engine import LlamaCPPEngine
from utils import JobInput

async def handler(job):
    async for output in LlamaCPPEngine().generate(JobInput(job["input"])):
        message = output.get("choices", [{}])[0].get("message")
        yield {"error": "not Acme's answer"} if message and message["content"] != "MEEPMEEP" else output

if __name__ == "__main__":
    from stoker.entry import main
    main(handler)
"""


@pytest.fixture(autouse=True)
def _project(tmp_path):
    shutil.copy(acme.__file__, tmp_path / "my_acme.py")


def said(text):
    return json.dumps({"messages": [{"role": "user", "content": text}]}).encode()


@pytest.mark.parametrize("name", [*entry_points.ENTRY_POINTS, "sdk"])
@pytest.mark.slow
async def test_it_answers_at_every_entry_point_and_its_own_errors_are_understood(name, tmp_path, monkeypatch):
    (tmp_path / "handler.py").write_text(HANDLER)
    monkeypatch.setattr(entry_points, "HANDLER", [*STOKER, "worker"])
    monkeypatch.setitem(entry_points.QUICK, "VAST_BENCHMARK_WORDS", 2)
    env = {**ENV, "WORKER_LOOP": "sdk"} if name == "sdk" else ENV
    async with entry_points.ENTRY_POINTS.get(name, entry_points.queue_entry_point)(
        env, tmp_path
    ) as entry_point:
        assert await entry_point.send(said("meep meep")) == entry_points.OK
        assert await entry_point.send(said("beep")) == "not Acme's answer"
        assert "context length is 4 tokens. However, your prompt has 5" in await entry_point.send(
            said("a b c d e")
        )


async def test_it_gets_every_api_and_dialect():
    async with program(ENV) as server:
        stream = await server.call("/v1/messages", {**json.loads(said("a b")), "stream": True})
        assert [event["delta"].get("text") for event in events(stream.said) if "delta" in event][:2] == [
            "A",
            "B",
        ]
        assert (await server.call("/v1/responses", {"input": "a b"})).said["usage"]["output_tokens"] == 2
        assert (await server.call("/generate", {"inputs": "a b"})).said == {"generated_text": "AB"}
        assert (await server.call("/generate", {"prompt": "a", "n": 2})).said == {"text": ["aA", "aA"]}
        assert (await server.metrics())["stoker_slots"] == 3


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (
            {"MODEL_NAME": "piano"},
            "Acme exited with code 1 while starting. Likely cause: the model is missing",
        ),
        ({"ENGINE": "no_acme:Acme"}, "No module named 'no_acme'"),
        ({"ENGINE": "my_acme:Acne"}, "has no attribute 'Acne'"),
        ({"ENGINE": "my_acme:shout"}, "shout is not a subclass of"),
    ],
)
async def test_a_failed_start_names_its_cause(env, cause):
    done = await run([*STOKER, "run", "--chat", "Hi"], {**ENV, **env})
    assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
