"""One job, run to its end on this machine, with the result on stdout."""

import asyncio
import contextlib
import json
import re
import sys
from pathlib import Path
from typing import Any, TextIO

from engine.runtime.supervisor import Supervisor
from stoker import jobs as edge
from stoker import lifecycle
from stoker.jobs import Handler, Job
from utils import deltas, jsonio, sse, text
from utils.errors import InvalidRequest, StokerError, TooLarge

DEFAULT_JOB = "test_input.json"
MAX_JOB_BYTES = 20_000_000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_job(path: Path) -> Job:
    """The job in a file, or on standard input for `-`."""
    name = "Standard input" if str(path) == "-" else str(path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            raw = file.read(MAX_JOB_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"Cannot read the job in {name}: {error.strerror}.") from None
    if len(raw) > MAX_JOB_BYTES:
        raise TooLarge(f"{name} is over the limit of {MAX_JOB_BYTES:,} bytes for a job.")
    return parse_job(text.decode(raw, name), name)


def parse_job(source: str, name: str) -> Job:
    """`{"input": {...}}`, as RunPod takes it, or the input alone."""
    jsonio.refuse_too_wide(source, name)
    try:
        given = jsonio.loads(source)
    except ValueError as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise InvalidRequest(f'{name} must hold one object, such as {{"input": {{"prompt": "Hello"}}}}.')
    return {"id": "local_test", **(given if "input" in given else {"input": given})}


def run(handler: Handler, job: Job) -> int:
    """Print `{"id", "status", "output" | "error"}` and return the exit code."""
    stdout = sys.stdout
    terminal = next((stream for stream in (stdout, sys.stderr) if stream.isatty()), None)
    result: dict[str, Any]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a handler's prints must not spoil the JSON
            result = {"status": "COMPLETED", "output": lifecycle.run(_outputs(handler, job, terminal))}
    except StokerError as error:
        print(f"Error: {error.message}", file=sys.stderr)
        result = {"status": "FAILED", "error": edge.error_text(error)}
    except asyncio.CancelledError:
        result = {"status": "CANCELLED"}
    shown = json.dumps({"id": job["id"], **result}, ensure_ascii=False, indent=2 if stdout.isatty() else None)
    stdout.buffer.write(shown.encode(errors="backslashreplace") + b"\n")
    stdout.flush()
    return {"COMPLETED": 0, "FAILED": 1, "CANCELLED": 130}[result["status"]]


async def _outputs(handler: Handler, job: Job, terminal: TextIO | None) -> list[Any]:
    settings = lifecycle.prepare()
    task = asyncio.current_task()
    assert task
    lifecycle.on_signals(task.cancel)
    outputs = []
    # The handler starts while the engine loads, so a wrong job fails without waiting for it.
    async with (
        Supervisor(settings),
        contextlib.aclosing(edge.answer(handler, job, log_content=settings.log_content)) as items,
    ):
        async for item in items:
            outputs.append(jsonio.loads(edge.encoded(item)))
            if terminal and isinstance(item, str):
                _show(item, terminal)
    return outputs


def _show(item: str, terminal: TextIO) -> None:
    for event in sse.parse(item):
        with contextlib.suppress(ValueError):
            last = event.data == b"[DONE]" or event.name in ("message_stop", "response.completed")
            piece = "\n" if last else deltas.text_of(jsonio.loads(event.data))
            print(_CONTROL.sub("", piece), end="", file=terminal, flush=True)
