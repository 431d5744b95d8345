"""A download from a hub on loopback that caps each connection, against what 32 connections would allow."""

import os
import random
import tempfile
import time
from pathlib import Path

from benchmarks.bare import sides
from engine.models import find_gguf
from tests.support.hub import Hub
from utils.settings import Settings

CASES = ((256, 1), (1024, 4), (256, 4))  # megabytes, and megabytes a second for each connection


async def rows() -> sides.Rows:
    yield (
        "File",
        "Each connection",
        "Seconds",
        "Speed, over 32 connections' limit",
        "Requests",
        "To the Hub itself",
    )
    for size_mb, cap_mb in CASES:
        with Hub() as hub, tempfile.TemporaryDirectory() as cache:
            hub.add("o/r", {"m.gguf": b"GGUF" + random.randbytes(1_000_000) * size_mb})
            hub.bytes_per_s = cap_mb * 1e6
            os.environ["HF_ENDPOINT"] = hub.url
            began = time.perf_counter()
            find_gguf("o/r", Settings(stoker_cache=Path(cache)))
            seconds = time.perf_counter() - began
            del os.environ["HF_ENDPOINT"]
        counts = len(hub.requests), sum(not path.startswith("/cdn") for path in hub.requests)
        yield f"{size_mb} MB", f"{cap_mb} MB/s", seconds, size_mb / (32 * cap_mb) / seconds, *map(str, counts)
