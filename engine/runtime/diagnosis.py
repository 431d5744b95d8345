"""Turns the last output of an engine that did not start into a cause and a setting to change."""

import enum
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from utils.errors import ConfigError, HostError, StartupError
from utils.reaper import ending

_TAIL_LINES = 20


class Cause(enum.Enum):
    """Why a start failed. The first that the output shows wins."""

    FLAG = (
        "an unknown flag, or a value that a flag does not take. Check ENGINE_ARGS, and any variable "
        "named like that flag"
    )
    DISK = "the disk is full. Enlarge the container disk or the volume, or move STOKER_CACHE"
    PORT = "its port is in use by another program. Start again, or set ENGINE_URL to use that program"
    MEMORY = (
        "it ran out of memory. Lower MAX_MODEL_LEN or MAX_CONCURRENCY, choose a smaller quantisation in "
        "MODEL_NAME, or use a larger GPU"
    )
    GATED = "the model is gated or private. Accept its terms on the Hub and set HF_TOKEN"
    ARCHITECTURE = "this engine does not support the model's architecture. Change MODEL_NAME or ENGINE"
    REMOTE_CODE = "the model needs its own code. If you trust it, set TRUST_REMOTE_CODE=true"
    CONTEXT = "the context is longer than the model allows. Lower MAX_MODEL_LEN"
    TEMPLATE = "the chat template does not parse. Check the template in ENGINE_ARGS"
    ADAPTER = "an adapter does not fit the model. Check LORA_ADAPTERS"
    PARSER = "a parser is unknown or missing. Check TOOL_CALL_PARSER and REASONING_PARSER"
    DRIVER = "the GPU, its driver or a library is missing or too old. Check the endpoint's CUDA version"
    MODEL = "the model is missing or is not a valid model file. Check MODEL_NAME"
    OPTION = "the engine refused one of its options. Check ENGINE_ARGS, and any variable named like it"


_OF_THIS_HOST = (Cause.DISK, Cause.PORT, Cause.MEMORY, Cause.DRIVER)  # another machine might not have them

# What any engine may print: the words of the system, CUDA, argument parsers and Hugging Face's libraries.
_ANY_ENGINE = (
    (Cause.FLAG, r"invalid argument: |unrecognized arguments|unknown (flag|argument|shorthand)"),
    (Cause.FLAG, r"unexpected argument|error: argument -|invalid value .* for|cannot be used multiple times"),
    (Cause.DISK, r"No space left on device|Disk quota exceeded"),
    (Cause.PORT, r"couldn't bind|address already in use"),
    (Cause.MEMORY, r"out of memory|OutOfMemory|(failed|unable) to allocate|cudaMalloc failed|bad_alloc"),
    (Cause.GATED, r"gated ?repo|Access to model .* is restricted|401 (Client Error|Unauthorized)"),
    (Cause.ARCHITECTURE, r"(unknown|unsupported) (model )?architecture|does not recognize this architecture"),
    (Cause.REMOTE_CODE, r"`trust_remote_code=True`"),
    (
        Cause.DRIVER,
        r"driver version is insufficient|no CUDA-capable device|CUDA error|loading shared libraries",
    ),
    (Cause.MODEL, r"Repo id must be in the form|Repository Not Found|is not a local folder"),
    (Cause.MODEL, r"outgoing traffic has been disabled"),
)


class Patterns(NamedTuple):
    """One engine's own words, as regular expressions."""

    causes: tuple[tuple[Cause, str], ...] = ()  # of a failed start
    notes: tuple[str, ...] = ()  # lines that name no cause, though they may seem to
    exceptions: tuple[str, ...] = ()  # the line to quote when the cause is unknown
    # In the log of a server that Stoker did not start:
    load: tuple[str, ...] = ()  # the server is ready
    error: tuple[str, ...] = ()  # the server has failed: never a bare "Error:" or a traceback
    info: tuple[str, ...] = ()  # progress
    # In a failed request's message:
    overflows: tuple[str, ...] = ()  # with the groups `limit`, and perhaps `prompt` and `output`
    shared_failures: tuple[str, ...] = ()  # the failure hit every request in the engine


def first_match(patterns: Sequence[str], lines: Iterable[str]) -> str | None:
    return next((line for line in lines if any(re.search(one, line, re.I) for one in patterns)), None)


def last_output(output: Sequence[str]) -> str:
    lines = list(output)[-_TAIL_LINES:]
    return "Its last output:\n" + "\n".join(f"  {line}" for line in lines) if lines else "It printed nothing."


def diagnose(name: str, code: int, output: Sequence[str], patterns: Patterns) -> StartupError:
    lines = [line for line in output if not first_match(patterns.notes, [line])]
    opening = f"{name} {ending(code)} while starting."
    for cause in Cause:
        signs = [pattern for meaning, pattern in (*_ANY_ENGINE, *patterns.causes) if meaning is cause]
        if telling := first_match(signs, lines):
            kind = HostError if cause in _OF_THIS_HOST else ConfigError
            return kind(f"{opening} Likely cause: {cause.value}. {_evidence(telling, output)}")
    if code in (-9, 137):  # the kernel's out-of-memory killer leaves no message
        return HostError(f"{opening} Likely cause: {Cause.MEMORY.value}. {last_output(output)}")
    return HostError(f"{opening} {_evidence(first_match(patterns.exceptions, lines), output)}")


def _evidence(telling: str | None, output: Sequence[str]) -> str:
    """In an engine of several processes, the tracebacks of the others push the cause out of the tail."""
    earlier = telling and telling not in list(output)[-_TAIL_LINES:]
    return f"It said:\n  {telling}\n{last_output(output)}" if earlier else last_output(output)
