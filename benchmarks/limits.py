"""What oversize, deep and wide input costs at each entry point: `python -m benchmarks.limits [NAME...]`.

Each entry point is a real process under a data limit, in front of the paced engine. Goals are judged on its
CPU time, which is also the longest that it can have kept other callers waiting. A server's peak
includes what it has kept from the row before. It runs on Linux only.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support.entry_points import CAP_MB, ENTRY_POINTS, MB, MESSAGE, OK, VALID, WRONG, EntryPoint, chat
from tests.support.fake_engine import FakeEngine
from tests.support.net import serve

MOST_CPU_S = 2
MOST_RATIO = 15


async def refusals(name: str, entry_point: EntryPoint) -> bool:
    bodies = {kind: (make, entry_point.limit_bytes - 10_000) for kind, make in WRONG.items()}
    if entry_point.has_own_limit:
        bodies["oversize"] = VALID["source code"], 3 * entry_point.limit_bytes
    met = True
    for kind, (make, size) in bodies.items():
        body = make(size)
        began = time.perf_counter()
        cpu_before = entry_point.cpu_s()
        said = await entry_point.send(body)
        took_s = time.perf_counter() - began
        used_s = entry_point.cpu_s() - cpu_before
        met &= (good := said != OK and used_s <= MOST_CPU_S)
        peak_mb = entry_point.peak_mb()
        figures = f"{len(body) / MB:3.0f} MB {took_s:5.2f} s {used_s:5.2f} s CPU {peak_mb:5.0f} MB peak"
        print(f"{name:6}{kind:23}{figures}  {'ok  ' if good else 'MISS'}  {said[:60]}", flush=True)
    return met


async def growth(name: str, entry_point: EntryPoint) -> bool:
    async def cost_s(body: bytes) -> float:
        before = entry_point.cpu_s()
        assert (said := await entry_point.send(body)) == OK, said
        return entry_point.cpu_s() - before

    met = True
    for kind, make in VALID.items():
        small = make(MB)
        large = make(10 * MB)
        pairs = [(await cost_s(small), await cost_s(large)) for _ in range(1 if name == "run" else 3)]
        small_s, large_s = map(statistics.median, zip(*pairs, strict=True))
        ratio = large_s / small_s
        met &= (good := ratio <= MOST_RATIO)
        figures = f"10 MB cost {ratio:4.1f} times the {small_s * 1000:3.0f} ms of 1 MB"
        print(f"{name:6}{'valid ' + kind:23}{figures:42}{'ok' if good else 'MISS'}", flush=True)
    return met


async def main(names: list[str]) -> bool:
    print(
        f"Goals, under {CAP_MB} MB: a refusal in {MOST_CPU_S} s of CPU; {MOST_RATIO} times the cost at most."
    )
    engine = FakeEngine()
    met = True
    async with serve(engine.routes()) as url:
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                async with ENTRY_POINTS[name]({"ENGINE_URL": url}, Path(folder)) as entry_point:
                    assert await entry_point.send(chat(MESSAGE)) == OK
                    met &= await refusals(name, entry_point) & await growth(name, entry_point)
            engine.calls.clear()
    return met


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(ENTRY_POINTS):
        sys.exit(f"Name any of these entry points, or none for all: {', '.join(ENTRY_POINTS)}.")
    sys.exit(0 if asyncio.run(main(sys.argv[1:] or list(ENTRY_POINTS))) else 1)
