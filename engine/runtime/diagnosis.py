"""Turns the last output of an engine that did not start into a cause and a setting to change."""

import re
from collections.abc import Sequence

from utils.errors import ConfigError, HostError, StartupError

_TAIL_LINES = 20
_MEMORY = (
    "it ran out of memory. Lower MAX_MODEL_LEN or MAX_CONCURRENCY, choose a smaller quantisation in "
    "MODEL_NAME, or use a larger GPU"
)

# The first match wins. A HostError is one that another machine might not have.
_CAUSES: tuple[tuple[str, type[StartupError], str], ...] = (
    (
        r"invalid argument: |unrecognized arguments|unknown (flag|argument|shorthand)|unexpected argument"
        r"|error while handling (argument|environment)|error: argument -|invalid value .* for"
        r"|cannot be used multiple times",
        ConfigError,
        "an unknown flag, or a value that a flag does not take. Check ENGINE_ARGS, and any variable "
        "named like that flag",
    ),
    (
        r"No space left on device|Disk quota exceeded",
        HostError,
        "the disk is full. Enlarge the container disk or the volume, or move STOKER_CACHE",
    ),
    (
        r"couldn't bind|address already in use",
        HostError,
        "its port is in use by another program. Start again, or set ENGINE_URL to use that program",
    ),
    (
        r"out of memory|OutOfMemory|failed to allocate|unable to allocate|cudaMalloc failed|bad_alloc"
        r"|No available memory for the cache|KV cache is needed|Free memory on device|Not enough memory"
        r"|requires more system memory|Available memory on node",
        HostError,
        _MEMORY,
    ),
    (
        r"gated repo|GatedRepo|Access to model .* is restricted|401 (Client Error|Unauthorized)",
        ConfigError,
        "the model is gated or private. Accept its terms on the Hub and set HF_TOKEN",
    ),
    (
        r"unknown (model )?architecture|unknown pre-tokenizer|are not supported for now"
        r"|Unsupported model type|does not recognize this architecture|unsupported (model )?architecture",
        ConfigError,
        "this engine does not support the model's architecture. Change MODEL_NAME or ENGINE",
    ),
    (
        r"`trust_remote_code=True`",
        ConfigError,
        "the model needs its own code. If you trust it, set TRUST_REMOTE_CODE=true",
    ),
    (
        r"greater than the derived max_model_len|`max_batch_prefill_tokens` must be >=",
        ConfigError,
        "the context is longer than the model allows. Lower MAX_MODEL_LEN",
    ),
    (
        r"chat template parsing error|failed to parse (the )?chat template",
        ConfigError,
        "the chat template does not parse. Check the template in ENGINE_ARGS",
    ),
    (
        r"failed to (load|apply) lora|greater than max_lora_rank|Loading lora .* failed",
        ConfigError,
        "an adapter does not fit the model. Check LORA_ADAPTERS",
    ),
    (
        r"invalid (tool call|reasoning) parser|Reasoning parser .* not found|requires --tool-call-parser",
        ConfigError,
        "a parser is unknown or missing. Check TOOL_CALL_PARSER and REASONING_PARSER",
    ),
    (
        r"driver version is insufficient|no CUDA-capable device|CUDA error|Failed to infer device type"
        r"|error while loading shared libraries",
        HostError,
        "the GPU, its driver or a library is missing or too old. Check the endpoint's CUDA version",
    ),
    (
        r"failed to open GGUF|Repo id must be in the form|Repository Not Found|invalid magic"
        r"|failed to load model|is not a local folder|Invalid repository ID"
        r"|outgoing traffic has been disabled",
        ConfigError,
        "the model is missing or is not a valid model file. Check MODEL_NAME",
    ),
    (
        r"validation errors? for \w+Config",
        ConfigError,
        "the engine refused one of its options. Check ENGINE_ARGS, and any variable named like that option",
    ),
)
# vLLM's notes list its options and give advice on memory, which would match above whatever went wrong.
_ROUTINE = re.compile(r"\b(DEBUG|INFO|WARNING) \d\d-\d\d \d\d:")
_EXCEPTION = re.compile(r"\bERROR .*\] [\w.]+(Error|Exception): ")


def ending(code: int) -> str:
    return f"was killed by signal {-code} (exit code {code})" if code < 0 else f"exited with code {code}"


def last_output(output: Sequence[str]) -> str:
    lines = list(output)[-_TAIL_LINES:]
    return "Its last output:\n" + "\n".join(f"  {line}" for line in lines) if lines else "It printed nothing."


def diagnose(name: str, code: int, output: Sequence[str]) -> StartupError:
    lines = [line for line in output if not _ROUTINE.search(line)]
    opening = f"{name} {ending(code)} while starting."
    for pattern, kind, cause in _CAUSES:
        if telling := next((line for line in lines if re.search(pattern, line, re.IGNORECASE)), None):
            return kind(f"{opening} Likely cause: {cause}. {_evidence(telling, output)}")
    if code in (-9, 137):  # the kernel's out-of-memory killer leaves no message
        return HostError(f"{opening} Likely cause: {_MEMORY}. {last_output(output)}")
    return HostError(f"{opening} {_evidence(next(filter(_EXCEPTION.search, lines), None), output)}")


def _evidence(telling: str | None, output: Sequence[str]) -> str:
    """In an engine of several processes, the tracebacks of the others push the cause out of the tail."""
    earlier = telling and telling not in list(output)[-_TAIL_LINES:]
    return f"It said:\n  {telling}\n{last_output(output)}" if earlier else last_output(output)
