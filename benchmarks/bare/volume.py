"""From starting the process to the first answer, with the model on a simulated network volume.

The volume is a FUSE mount on which every read waits 25 ms. Run as a module, this file serves it.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from benchmarks.bare import sides
from tests.support import models
from tests.support.worker import ROOT, Child

ROUNDS = 3
READ_DELAY_S = 0.025
CASES = {"A mount that keeps the page cache": "keep", "A mount that drops it": "drop", "The local disk": ""}


@contextlib.asynccontextmanager
async def _mounted(cache: str) -> AsyncIterator[Path]:
    model = models.demo_gguf()
    if not cache:
        yield model
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        Child([sys.executable, "-m", __name__, str(model), folder, cache], cwd=ROOT) as server,
    ):
        await server.until(Path(folder, model.name).exists)
        try:
            yield Path(folder, model.name)
        finally:
            subprocess.run(["fusermount3", "-u", "-z", folder], check=True)


async def _first_answer_s(side: Any, cache: str) -> float:
    async with _mounted(cache) as model:
        began = time.perf_counter()
        async with side(model) as ask:
            await ask(sides.chat("Be brief.", "Hi", 1))
            return time.perf_counter() - began


async def rows() -> sides.Rows:
    yield "The model is on", "Bare, s", "Stoker, s", "Speed, over bare"
    for name, cache in CASES.items():
        pairs = [
            [await _first_answer_s(side, cache) for side in (sides.bare, sides.stoker)] for _ in range(ROUNDS)
        ]
        times_s = map(statistics.median, zip(*pairs, strict=True))
        yield name, *times_s, statistics.median(bare / own for bare, own in pairs)


def _serve(model: Path, folder: str, cache: str) -> None:
    import fuse

    class Volume(fuse.Operations):  # type: ignore[misc]
        def getattr(self, path: str, fh: object = None) -> dict[str, int]:
            facts = os.stat(model.parent / path.lstrip("/"))
            return {"st_mode": facts.st_mode, "st_size": facts.st_size, "st_nlink": 1}

        def read(self, path: str, size: int, offset: int, fh: object) -> bytes:
            time.sleep(READ_DELAY_S)
            return os.pread(file.fileno(), size, offset)

        def readdir(self, path: str, fh: object) -> list[str]:
            return [model.name]

    with model.open("rb") as file:
        fuse.FUSE(Volume(), folder, foreground=True, ro=True, kernel_cache=cache == "keep")


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), *sys.argv[2:])
