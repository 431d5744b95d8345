"""A cold start of vLLM's CPU build that has to download its model: with its imports meanwhile, and after."""

import shlex
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.bare import sides
from engine.backends.vllm import flags
from engine.models import find_folder
from tests.support import models
from tests.support.hub import Hub
from tests.support.vllm import vllm_command, vllm_env
from tests.support.worker import queue_worker
from utils.settings import DEMO_MODEL, Settings

ROUNDS, BYTES_PER_S = 3, 250_000  # for each connection


async def _ready_s(command: str, hub: Hub) -> float:
    with tempfile.TemporaryDirectory() as cache:
        Path(cache, "vllm").mkdir()
        for table in (models.CACHE / "vllm").glob("flags-*.json"):  # as an image has them
            shutil.copy(table, Path(cache, "vllm"))
        own = {"MODEL_NAME": "o/r", "STOKER_CACHE": cache, "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": None}
        began = time.perf_counter()
        async with queue_worker({**vllm_env(), **own, "ENGINE_COMMAND": command}, wait=False) as worker:
            await worker.until(lambda: worker.queue.first_poll, 600)
            return float(worker.queue.first_poll - began)


async def rows() -> sides.Rows:
    python, *module = shlex.split(vllm_command())
    flags.installed([python], models.CACHE, derive=True)
    # Stoker starts early only a command that it recognises, and an option of Python's hides this one.
    commands = shlex.join([python, "-s", *module]), vllm_command()
    folder = find_folder(DEMO_MODEL, Settings(stoker_cache=models.CACHE)).path
    with Hub() as hub:
        hub.add("o/r", {file.name: file for file in folder.iterdir() if file.is_file()})
        hub.bytes_per_s = BYTES_PER_S
        pairs = [[await _ready_s(command, hub) for command in commands] for _ in range(ROUNDS)]
    yield "Imports after the download, s", "During it, s", "Speed"
    yield *map(statistics.median, zip(*pairs, strict=True)), statistics.median(a / b for a, b in pairs)
