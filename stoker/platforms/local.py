"""One job, run to its end on this machine, with the result on stdout."""

import asyncio
import contextlib
import json
import re
import sys
from pathlib import Path
from typing import Any, TextIO

from stoker import lifecycle
from stoker.jobs import Handler, Job, encoded, error_text
from stoker.lifecycle import Lifecycle
from utils import aio, deltas, jsonio, logs, sse, text
from utils.errors import InvalidRequest, StokerError, TooLarge

DEFAULT_JOB = "test_input.json"
MAX_JOB_BYTES = 20_000_000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_job(path: Path) -> dict[str, Any]:
    """The job in a file, or on standard input for `-`."""
    is_stdin = str(path) == "-"
    name = "Standard input" if is_stdin else str(path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as file:
            raw = file.read(MAX_JOB_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"Cannot read the job in {name}: {error.strerror}.") from None
    if len(raw) > MAX_JOB_BYTES:
        raise TooLarge(f"{name} is over the limit of {MAX_JOB_BYTES:,} bytes for a job.")
    return parse_job(text.decode(raw, name), name)


def parse_job(source: str, name: str) -> dict[str, Any]:
    """`{"input": {...}}`, as RunPod takes it, or the input alone."""
    hint = ' Give one object, such as {"input": {"prompt": "Hi"}}.'
    try:
        given = jsonio.read_object(source, name, hint)
    except TooLarge:
        raise
    except InvalidRequest:
        given = _as_typed(source)
        if not given:
            raise
    if "input" not in given:
        given = {"input": given}
    return {"id": "local_test", **given}


def _as_typed(source: str) -> dict[str, Any]:
    """An object with comments, trailing commas or a code fence, as `stoker batch` reads it; else nothing."""
    from stoker.clients.inputs.json_rows import read_one

    with contextlib.suppress(ValueError):
        value = None if source.lstrip().startswith("[") else read_one(source)
        if isinstance(value, dict):
            return value
    return {}


def run(handler: Handler, job: dict[str, Any], *, prefers_text: bool = False) -> int:
    """Print `{"id", "status", "output" | "error"}` and return the exit code.

    With `prefers_text` and a quiet log, a terminal gets only the text of an answer that has one.
    """
    stdout = sys.stdout
    terminal = next((stream for stream in (stdout, sys.stderr) if stream.isatty()), None)
    result: dict[str, Any]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a handler's prints must not spoil the JSON
            result = {"status": "COMPLETED", "output": lifecycle.run(_outputs(handler, job, terminal))}
    except StokerError as error:
        print(f"Error: {error.message}", file=sys.stderr)
        result = {"status": "FAILED", "error": error_text(error)}
    except asyncio.CancelledError:
        result = {"status": "CANCELLED"}
    if prefers_text and stdout.isatty() and logs.is_quiet() and _printed_as_text(result.get("output", [])):
        return 0
    shown = json.dumps({"id": job["id"], **result}, ensure_ascii=False, indent=2 if stdout.isatty() else None)
    stdout.buffer.write(shown.encode(errors="backslashreplace") + b"\n")
    stdout.flush()
    return {"COMPLETED": 0, "FAILED": 1, "CANCELLED": 130}[result["status"]]


async def _outputs(handler: Handler, raw: dict[str, Any], terminal: TextIO | None) -> list[Any]:
    outputs = []

    async def answer(job: Job) -> None:
        with job:
            async with contextlib.aclosing(job.outputs(handler)) as items:
                async for item in items:
                    outputs.append(jsonio.loads(encoded(item)))
                    if terminal and isinstance(item, str):
                        _show(item, job, terminal)

    # The handler starts while the engine loads, so a wrong job fails without waiting for it.
    async with Lifecycle(lifecycle.prepare(prints_answers=True, is_local=True)) as life:
        await aio.first_of(answer(Job(raw, life.engines)), life.stop.wait())
        if life.stop.is_set():
            raise asyncio.CancelledError
    return outputs


def _printed_as_text(outputs: list[Any]) -> bool:
    """Print a chat's answer, unless its stream has shown it. False if the outputs hold no such text."""
    match outputs:
        case [{"choices": [{"message": {"content": str(answer)} as message}]}]:
            if not answer or message.get("tool_calls"):
                return False
            print(_CONTROL.sub("", answer), flush=True)
            return True
    events = (event for item in outputs if isinstance(item, str) for event in sse.decoded(item))
    return any(deltas.text_of(data) for _, data in events)


def _show(item: str, job: Job, terminal: TextIO) -> None:
    for name, data in sse.decoded(item):
        is_last = data == b"[DONE]" or name in job.shape.traits.last_events
        piece = "\n" if is_last else _CONTROL.sub("", deltas.text_of(data))
        print(piece, end="", file=terminal, flush=True)
