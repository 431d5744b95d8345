"""The project in the working folder: its keys, its models, and a server for it that lasts for one run.

Reading a project takes `utils`, so a child process does it: `stoker/commands/_project_child.py`.
"""

import asyncio
import contextlib
import os
import re
import secrets
import subprocess
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from stoker.child import python_command
from stoker.clients import codec
from stoker.clients.client import log
from stoker.clients.errors import ClientError

_POLL_S = 0.05
_ASK_TIMEOUT_S = 60
_STOP_TIMEOUT_S = 30

# The server has one client, which sets its own limits on how many requests wait, and for how long.
_SERVER_VARIABLES = {
    "ENDPOINT_TYPE": "queue",
    "ERROR_LINGER": "0",
    "MAX_WAITING": "1000000",
    "WAIT_TIMEOUT": "1000000",
    "SHUTDOWN_TIMEOUT": "0",
}


@dataclass(frozen=True)
class Models:
    """Where the project's weights come from."""

    main: str
    embedding: str
    named: dict[str, str]  # adapters and further models, by the name that a request gives
    loads_on_demand: bool  # a request may name an adapter that is not listed

    def weights(self, model: str | None, embeds: bool) -> str:
        return self.named.get(model or "", self.embedding if embeds else self.main)


@dataclass(frozen=True)
class Server:
    url: str
    key: str
    slots: int


def read_models() -> Models:
    return Models(**_ask("models"))


def keys_in_dotenv() -> dict[str, str]:
    """A .env that cannot be read may be another program's, so it stops no run."""
    if not Path(".env").is_file():
        return {}
    try:
        return {name: value for name, value in _ask("keys").items() if value}
    except ClientError as error:
        log.warning("%s No key is taken from it.", error)
        return {}


@contextlib.asynccontextmanager
async def serving() -> AsyncIterator[Server]:
    """Yield once the model is loaded. The server ends with the block, or with this process."""
    key = secrets.token_urlsafe()
    process = _start("serve", {**_SERVER_VARIABLES, "API_KEY": key})
    assert process.stdin and process.stdout
    try:
        url = _answer_in(await asyncio.to_thread(process.stdout.readline))["url"]
        server = Server(url, key, await _slots_once_ready(process, url, key))
        try:
            yield server
        except ClientError as error:
            if process.poll() is None:
                raise
            raise ClientError("The project's server has stopped. Anything it printed is above.") from error
    finally:
        process.stdin.close()  # which tells it to stop
        try:
            await asyncio.to_thread(process.wait, _STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        process.stdout.close()


async def _slots_once_ready(process: subprocess.Popen[bytes], url: str, key: str) -> int:
    """The server has the deadline, STARTUP_TIMEOUT, and exits when it gives up."""
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=5), raise_for_status=True
    ) as session:
        while process.poll() is None:
            with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError):
                async with session.get(f"{url}/health"):
                    pass
                async with session.get(f"{url}/metrics", headers={"Authorization": f"Bearer {key}"}) as reply:
                    slots = re.search(r"^stoker_slots (\d+)", await reply.text(), re.MULTILINE)
                return int(slots[1]) if slots else 0
            await asyncio.sleep(_POLL_S)
    raise ClientError(
        "The project did not start, for the reason above. For a running endpoint, give its URL."
    )


def _ask(task: str) -> dict[str, Any]:
    with _start(task, {}) as process:
        try:
            return _answer_in(process.communicate(timeout=_ASK_TIMEOUT_S)[0])
        except subprocess.TimeoutExpired:
            raise ClientError(f"The project's files were not read in {_ASK_TIMEOUT_S} s.") from None
        finally:
            process.kill()


def _start(task: str, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        python_command("stoker.commands._project_child", task),
        env={**os.environ, **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the client, which first ends its requests
    )


def _answer_in(line: bytes) -> dict[str, Any]:
    answer: dict[str, Any] = (
        codec.loads(line) if line else {"error": "The project cannot be read: see above."}
    )
    if "error" in answer:
        raise ClientError(answer["error"])
    return answer
