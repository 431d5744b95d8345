"""`make bench`: prints Markdown tables. Every comparison is between figures of the same run."""

import argparse
import os
import platform
import shlex
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import uvloop

from benchmarks.tables import header, row
from benchmarks.worker import paced, plot, real, rig, start
from benchmarks.worker.rig import Worker

PARTS = ("paced", "real", "latency", "start")
Shares = dict[str, dict[str, float]]


def names(workers: Iterable[Worker]) -> list[str]:
    return [worker.name for worker in workers]


async def run_paced(workers: Sequence[Worker], shares: Shares) -> None:
    header("Paced engine: slots busy, over direct", "Case", "Direct (absolute)", *names(workers))
    costs = {}
    for case in paced.CASES:
        limit = (await paced.direct(case))["busy"]
        costs[case] = [await paced.through(worker, case) for worker in workers]
        shares[case.name] = {w.name: got["busy"] / limit for w, got in zip(workers, costs[case], strict=True)}
        row(case.name, limit, *shares[case.name].values())
    header("Paced engine: CPU per token (µs) and memory (MB)", "Case", *names(workers))
    for case in (case for case in paced.CASES if case.slots > 1 and case.rtt_ms == 30):
        row(case.name, *(f"{got['cpu_us_per_token']:.0f} µs, {got['rss_mb']:.0f} MB" for got in costs[case]))


async def run_real(workers: Sequence[Worker], shares: Shares) -> None:
    header("llama.cpp: tokens per second, over direct", "Case", "Direct (tokens/s, range)", *names(workers))
    for case in real.CASES:
        rates = await real.tokens_per_s(workers, case)
        shares[case.name] = {name: real.share_of_direct(rates, name) for name in names(workers)}
        own = rates[rig.DIRECT]
        row(
            case.name,
            f"{statistics.median(own):.0f} ({min(own):.0f}-{max(own):.0f})",
            *shares[case.name].values(),
        )


async def run_latency(workers: Sequence[Worker]) -> None:
    header("An idle worker", "Figure", *names(workers))
    got = [await paced.latency(worker) for worker in workers]
    row("Job received to engine called, ms", *(f"{each['pickup_ms']:.1f}" for each in got))
    row("The same for the first job, ms", *(f"{each['first_pickup_ms']:.1f}" for each in got))
    row("Time of a 256-token stream, over the limit", *(each["stream_x"] for each in got))


async def run_start(workers: Sequence[Worker]) -> None:
    header("Start to first poll", "Figure", *names(workers))
    bare_s = await start.attached_s(start.BARE_SDK)
    times_s = [await start.attached_s(worker) for worker in workers]
    row(
        f"Engine already up, over a bare SDK worker's {bare_s:.2f} s", *(f"{s / bare_s:.2f}" for s in times_s)
    )
    own, others = workers[:2], ["not measured"] * len(workers[2:])  # they would start an engine of their own
    row("Less the load time of a 3 s engine, s", *[f"{await start.overhead_s(w):.2f}" for w in own], *others)
    row("With llama.cpp and the demo model, s", *[f"{await start.demo_s(w):.2f}" for w in own], *others)


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.worker", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part alone; repeatable")
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    parser.add_argument(
        "--worker",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="another worker; it gets RunPod's variables and MAX_CONCURRENCY, and {url} becomes the engine's",
    )
    flags = parser.parse_args()
    workers = [
        rig.STOKER,
        rig.SDK_LOOP,
        *(Worker(name, shlex.split(command)) for name, command in flags.worker),
    ]
    parts = flags.only or PARTS
    shares = Shares()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}", end=", ")
    print(f"load average {os.getloadavg()[0]:.1f} at the start")
    if "paced" in parts:
        await run_paced(workers, shares)
    if "real" in parts:
        await run_real(workers, shares)
    if "latency" in parts:
        await run_latency(workers)
    if "start" in parts:
        await run_start(workers)
    if flags.plot and shares:
        plot.draw(shares, flags.plot)


if __name__ == "__main__":
    uvloop.run(main())
