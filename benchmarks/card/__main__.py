"""`make bench-card`: a worker's speed over the bare llama-server's, on a simulated GPU or a real one.

No job says how long its answer will be, and every answer is checked word for word. It exits 1 if the worker
fails a job or misses a goal. The times mean something only on a quiet machine.
"""

import argparse
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import uvloop

from benchmarks.card import program, servers
from benchmarks.card.base import Card, Failed
from benchmarks.card.loads import LOADS, Caller, Load
from benchmarks.card.real import RealCard
from benchmarks.card.report import Report, Setup
from benchmarks.card.servers import BARE_FLAGS, WORKER
from benchmarks.card.simulated import SimulatedCard
from engine.models import find_gguf
from tests.support.worker import HANDLER
from utils import aio
from utils.errors import StokerError
from utils.settings import Settings

LOAD_LIMIT_S = 900
SIDES = {WORKER: [WORKER], "bare": list(BARE_FLAGS), **{name: [name] for name in BARE_FLAGS}}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    add = parser.add_argument
    add("--server", metavar="PATH", help="a llama-server; default: the one on PATH, else the pinned build")
    add("--loads", nargs="+", choices=LOADS, default=list(LOADS), metavar="LOAD", help=", ".join(LOADS))
    add("--only", nargs="*", choices=SIDES, default=[WORKER, "bare"], help="measure only these sides")
    add("--worker", type=shlex.split, default=HANDLER, metavar="COMMAND", help="default: this handler.py")
    add("--save", type=Path, metavar="FILE", help="write the times as JSON, after each measurement")
    add("--reuse", type=Path, nargs="+", default=[], metavar="FILE", help="saved times, for the other sides")
    add("--gpu", metavar="MODEL", help="run unsimulated, on this GGUF file or repository")
    add(
        "--scale",
        type=float,
        default=1,
        help="with --gpu: shrink prompts, answers and the pool by this factor",
    )
    flags = parser.parse_args()
    if not 0 < flags.scale <= 1:
        parser.error("--scale must be above 0, and at most 1")
    if flags.scale != 1 and not flags.gpu:
        parser.error("--scale needs --gpu")
    return flags


async def measure(card: Card, load: Load, side: str, worker_command: Sequence[str]) -> float:
    """Start a server, warm it up, and return the load's seconds."""
    if side == WORKER:
        running = servers.worker(card, load.shape, worker_command)
    else:
        running = servers.bare(card, load.shape, side)

    async def play(caller: Caller) -> float:
        await caller.warm_up()
        return await load.play(caller)

    async with running as server:
        too_slow = Failed(f"The load was not answered in {LOAD_LIMIT_S} s.")
        return await aio.within(LOAD_LIMIT_S, play(Caller(card, server, load.shape)), lambda: too_slow)


async def measure_all(card: Card, flags: argparse.Namespace, report: Report) -> None:
    sides = [side for name in flags.only for side in SIDES[name]]
    for name in flags.loads:
        load = LOADS[name]
        for side in sides:
            if load.goal is None and side != WORKER:
                continue
            seconds = None
            try:
                seconds = await measure(card, load, side, flags.worker)
                print(f"{name}, {side}: {seconds:.1f} s", file=sys.stderr)
            except Failed as error:
                print(f"{name}, {side}: failed. {error}", file=sys.stderr)
            report.add(name, side, seconds)
            if flags.save:
                report.save(flags.save)


async def main() -> int:
    flags = parse_flags()
    server = program.find(flags.server, needs_gpu=bool(flags.gpu))
    report = Report(Setup(program.version(server), program.has_kv_rows(server), flags.gpu, flags.scale))
    for path in flags.reuse:
        report.add_saved(path)
    with tempfile.TemporaryDirectory() as folder:
        card: Card
        if flags.gpu:
            card = RealCard(server, find_gguf(flags.gpu, Settings.load()).path, flags.scale)
        else:
            card = SimulatedCard(server, Path(folder))
        await measure_all(card, flags, report)
    report.print()
    return 1 if report.missed() else 0


if __name__ == "__main__":
    try:
        sys.exit(uvloop.run(main()))
    except StokerError as error:
        sys.exit(f"Error: {error.message}")
