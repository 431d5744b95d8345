"""A worker process of `stoker dev`: the queue worker of RunPod, with engines of its own."""

import sys
from pathlib import Path

from stoker.devqueue.own_worker import GAVE_UP
from stoker.platforms.runpod import worker
from stoker.project.handler import load_handler
from utils.errors import StokerError


def main() -> None:
    """Unlike `stoker worker`, this fails no job to report a failed start: the user is at the terminal."""
    try:
        handler = load_handler(Path(sys.argv.pop()) if sys.argv[1:] else None)
    except StokerError as error:  # the user may be editing it, so the next worker tries again
        sys.exit(f"Error: {error.message}")
    try:
        worker.run(handler)
    except StokerError as error:
        print(f"Error: {error.message}", file=sys.stderr)
        sys.exit(GAVE_UP)
