"""`stoker dev --reload` and `stoker serve --reload`."""

import asyncio
import signal
from pathlib import Path

import aiohttp
import pytest

from tests.support.net import free_port, until
from tests.support.worker import STOKER, Child, alive

pytestmark = pytest.mark.processes

HANDLER = """
import asyncio, os, pathlib

async def handler(job):
    pathlib.Path("started.log").touch()
    while pathlib.Path("hold").exists():
        await asyncio.sleep(0.01)
    yield {{"said": "{} " + os.environ["WHO"]}}
"""


@pytest.mark.parametrize(
    ("command", "route", "ready"),
    [("dev", "/openai/v1/completions", "taking jobs after"), ("serve", "/v1/completions", "Ready at")],
)
async def test_an_edit_takes_effect_and_loses_no_job(fake, command, route, ready):
    port = free_port()
    handler, settings = Path("handler.py"), Path("stoker.toml")
    handler.write_text(HANDLER.format("hello"))
    settings.write_text("[settings]\nwho = 'you'")

    async def said():
        async with aiohttp.request("POST", f"http://127.0.0.1:{port}{route}", json={"prompt": "Hi"}) as reply:
            return (await reply.json())["said"]

    with Child([*STOKER, command, "--reload", "--port", str(port)], {"ENGINE_URL": fake.url}) as child:
        await child.until(lambda: ready in child.log())
        Path("hold").touch()
        running = asyncio.create_task(said())
        await child.until(Path("started.log").exists)
        handler.write_text("def (")
        await child.until(lambda: "Reloading after an edit of handler.py" in child.log())
        Path("hold").unlink()
        assert await running == "hello you"

        await child.until(lambda: "SyntaxError" in child.log())
        settings.write_text("[settings]\nwho = 'me'\nmax_concurrency = 0")
        handler.write_text(HANDLER.format("bye"))
        await child.until(lambda: "MAX_CONCURRENCY" in child.log())
        settings.write_text("[settings]\nwho = 'me'")
        await child.until(lambda: child.log().count(ready) == 2)
        assert await said() == "bye me"

        children = child.descendants()
        child.process.send_signal(signal.SIGINT)
        assert await child.exited() == 0 and "Traceback" not in child.log(), child.log()
    await until(lambda: not alive(children))
