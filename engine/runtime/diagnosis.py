"""Turns the last output of an engine that did not start into a cause and a setting to change."""

import enum
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from utils.errors import BadProjector, ConfigError, FaultyHost, HostError, OutOfMemory, StartupError
from utils.reaper import ending

_TAIL_LINES = 20


class Cause(enum.Enum):
    """Why a start failed. The first that the output shows wins."""

    # A driver's faults come first, since an engine goes on to say that it could not allocate memory.
    DRIVER = (
        "the GPU, its driver or a library is missing or too old. Check the endpoint's CUDA version, or "
        "update the driver of your own machine"
    )
    BUSY = "the GPU is busy or unavailable: another program holds it, or it has failed"
    FLAG = (
        "an unknown flag, or a value that a flag does not take. Check ENGINE_ARGS, and any variable "
        "named like that flag"
    )
    # A full /dev/shm is also reported in a full disk's words.
    SHARED_MEMORY = "/dev/shm is too small. Give the container more (--shm-size), or use one GPU"
    DISK = "the disk is full. Enlarge the container disk or the volume, or move STOKER_CACHE"
    PORT = "its port is in use by another program. Start again, or set ENGINE_URL to use that program"
    MEMORY = (
        "it ran out of memory. Lower MAX_MODEL_LEN or MAX_CONCURRENCY, choose a smaller quantisation in "
        "MODEL_NAME, or use a larger GPU"
    )
    FILE_SYSTEM = "the file system refused a call, as some network volumes do. Move STOKER_CACHE or the model"
    PROJECTOR = (
        "the engine cannot load the model's vision projector. Use a newer engine, or serve only text: on "
        "llama.cpp, with --no-mmproj in ENGINE_ARGS and no --mmproj"
    )
    GATED = "the model is gated or private. Accept its terms on the Hub and set HF_TOKEN"
    TOO_OLD = (
        "the engine is too old: it does not support the model's architecture, tensor types or tokenizer. "
        "Build the image with a newer BASE_IMAGE, or put a newer engine on PATH or in ENGINE_COMMAND; "
        "else change MODEL_NAME or ENGINE"
    )
    DROPPED = (
        "this version of the engine has dropped the model's architecture. Use an older BASE_IMAGE, or put "
        "an older engine on PATH or in ENGINE_COMMAND"
    )
    CARD = "this kind of GPU lacks the model's number format. Use a newer GPU, or other weights in MODEL_NAME"
    REMOTE_CODE = "the model needs its own code. If you trust it, set TRUST_REMOTE_CODE=true"
    CONTEXT = "the context is longer than the model allows. Lower MAX_MODEL_LEN"
    TEMPLATE = "the chat template does not parse. Check the template in ENGINE_ARGS"
    ADAPTER = "an adapter does not fit the model. Check LORA_ADAPTERS"
    PARSER = "a parser is unknown or missing. Check TOOL_CALL_PARSER and REASONING_PARSER"
    LIBRARY = "a library that the engine needs is missing. Check the image, or ENGINE_COMMAND"
    MODEL = "the model is missing or is not a valid model file. Check MODEL_NAME"
    OPTION = "the engine refused one of its options. Check ENGINE_ARGS, and any variable named like it"


_KINDS: dict[Cause, type[StartupError]] = {
    **dict.fromkeys((Cause.DRIVER, Cause.BUSY, Cause.PORT), FaultyHost),
    **dict.fromkeys((Cause.SHARED_MEMORY, Cause.DISK, Cause.FILE_SYSTEM), HostError),
    Cause.MEMORY: OutOfMemory,
    Cause.PROJECTOR: BadProjector,
}

# What any engine may print: the words of the system, CUDA, argument parsers and Hugging Face's libraries.
_ANY_ENGINE = (
    (Cause.FLAG, r"(?<!\] )invalid argument: |unrecognized arguments|unknown (flag|argument|shorthand)"),
    (Cause.FLAG, r"unexpected argument|error: argument -|invalid value .* for|cannot be used multiple times"),
    (Cause.DISK, r"No space left on device|Disk quota exceeded"),
    (Cause.PORT, r"couldn't bind|address already in use"),
    (Cause.MEMORY, r"out of memory|OutOfMemory|(failed|unable) to allocate|cudaMalloc failed|bad_alloc"),
    (Cause.MEMORY, r"Cannot allocate memory|\bMemoryError|CUBLAS_STATUS_ALLOC_FAILED|OutOfDeviceMemory"),
    (Cause.GATED, r"gated ?repo|Access to model .* is restricted|401 (Client Error|Unauthorized)"),
    (Cause.TOO_OLD, r"(unknown|unsupported) (model )?architecture|does not recognize this architecture"),
    (Cause.REMOTE_CODE, r"`trust_remote_code=True`"),
    (Cause.DRIVER, r"driver version is insufficient|driver on your system is too old|no CUDA-capable device"),
    (Cause.DRIVER, r"\berror:? 80[234]\b|unsupported display driver|forward compatibility was attempted"),
    (
        Cause.DRIVER,
        r"failed to initialize (CUDA|ROCm)(?!: out of memory)|CUDA unknown error|no NVIDIA driver",
    ),
    (
        Cause.DRIVER,
        r"uncorrectable ECC|fallen off the bus|library version mismatch|libcuda\.so\S*: cannot open",
    ),
    (Cause.DRIVER, r"no kernel image is available|system not yet initialized"),
    (Cause.BUSY, r"busy or unavailable"),
    (
        Cause.FILE_SYSTEM,
        r"\[Errno (5|22|116)\]|mmap failed: (Invalid argument|No such device)|Stale file handle",
    ),
    (Cause.LIBRARY, r"error while loading shared libraries"),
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
    deaths: tuple[str, ...] = ()  # the process that runs the model is gone, though the server answers
    wrong_model: tuple[str, ...] = ()  # the model is not of the kind that the route needs
    templates: tuple[str, ...] = ()  # the chat template refused the conversation
    tool_schemas: tuple[str, ...] = ()  # a schema could not be read or compiled
    mistakes: tuple[str, ...] = ()  # anything else that is the caller's fault


def first_match(patterns: Sequence[str], lines: Iterable[str]) -> str | None:
    return next((line for line in lines if any(re.search(one, line, re.I) for one in patterns)), None)


def last_output(output: Sequence[str]) -> str:
    lines = list(output)[-_TAIL_LINES:]
    return "Its last output:\n" + "\n".join(f"  {line}" for line in lines) if lines else "It printed nothing."


def find_cause(output: Sequence[str], patterns: Patterns) -> tuple[Cause, str] | None:
    """The cause that the output shows, and the line that shows it."""
    lines = [line for line in output if not first_match(patterns.notes, [line])]
    for cause in Cause:
        signs = [pattern for meaning, pattern in (*_ANY_ENGINE, *patterns.causes) if meaning is cause]
        line = first_match(signs, lines)
        if line:
            return cause, line
    return None


def diagnose(name: str, code: int, output: Sequence[str], patterns: Patterns) -> StartupError:
    opening = f"{name} {ending(code)} while starting."
    found = find_cause(output, patterns)
    if not found and code in (-9, 137):  # the kernel's out-of-memory killer leaves no message
        found = (Cause.MEMORY, "")
    if not found:
        return HostError(f"{opening} {_evidence(first_match(patterns.exceptions, output), output)}")
    cause, line = found
    kind = _KINDS.get(cause, ConfigError)
    return kind(f"{opening} Likely cause: {cause.value}. {_evidence(line, output)}")


class NoGpu(str):
    """Why an engine uses none of the machine's GPUs, though nobody asked for that."""

    def refusal(self, output: Sequence[str]) -> StartupError:
        found = find_cause(output, Patterns())
        message = f"The engine cannot use this machine's GPU: {self}. To run on the CPU, set ALLOW_CPU=true."
        if found:
            cause, line = found
            if cause in (Cause.DRIVER, Cause.BUSY):
                return FaultyHost(f"{message} It said: {line.strip()}")
        return ConfigError(message)


def _evidence(line: str | None, output: Sequence[str]) -> str:
    """The last output, after the `line` with the cause if other processes' tracebacks have pushed it out."""
    if line and line not in list(output)[-_TAIL_LINES:]:
        return f"It said:\n  {line}\n{last_output(output)}"
    return last_output(output)
