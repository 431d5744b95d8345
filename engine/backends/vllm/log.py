"""What vLLM's output and errors mean, and its lines without the parts that may quote a job."""

import collections
import logging
import re

from engine.runtime.diagnosis import Cause, Patterns

PATTERNS = Patterns(
    causes=(
        (Cause.MEMORY, r"No available memory for the cache|KV cache is needed|(Free|Available) memory on "),
        (Cause.MEMORY, r"Cannot auto-fit max_model_len|not enough (GPU )?memory|CUDA_ERROR_OUT_OF_MEMORY"),
        (Cause.MEMORY, r"larger than the (available KV cache|maximum number of tokens that can be stored)"),
        (Cause.MEMORY, r"exceeds available Mamba cache blocks|exceed the desired GPU memory utilization"),
        (Cause.MEMORY, r"Error in memory profiling"),  # another engine was starting on the same GPU
        (Cause.SHARED_MEMORY, r"Insufficient space in /dev/shm|Error while creating shared memory segment"),
        (Cause.CARD, r"is not supported for the current GPU|only supported on GPUs with compute capability"),
        (Cause.TOO_OLD, r"are not supported for now|Unknown quantization method"),
        (Cause.TOO_OLD, r"Transformers implementation of .* is not compatible with vLLM"),
        (Cause.DROPPED, r"is not supported (in-tree )?anymore"),
        (Cause.CONTEXT, r"greater than the derived max_model_len"),
        (Cause.ADAPTER, r"greater than max_lora_rank|Loading lora .* failed|failed to (load|apply) lora"),
        (Cause.PARSER, r"invalid (tool call|reasoning) parser|Reasoning parser .* not found"),
        (Cause.PARSER, r"requires --tool-call-parser"),
        (Cause.DRIVER, r"Failed to infer device type"),
        (Cause.MODEL, r"Invalid repository ID|failed to load model"),
        (Cause.MODEL, r"Cannot find any model weights|weights were not initialized from checkpoint"),
        (Cause.MODEL, r"Error while deserializing header|No model architectures are specified"),
        (Cause.MODEL, r"Could not detect config format|Cannot find the config file for"),
        (Cause.OPTION, r"validation errors? for \w+Config"),
        (Cause.OPTION, r"Selected backend .* is not valid|No valid attention backend found"),
        (Cause.OPTION, r"must be divisible by tensor parallel size|Pipeline parallelism is not supported"),
        (Cause.OPTION, r"does not support (float16|`--runner)|is not supported for quantization method"),
    ),
    notes=(r"\b(DEBUG|INFO|WARNING) \d\d-\d\d \d\d:",),  # these list options and give advice on memory
    exceptions=(r"\bERROR .*\] [\w.]+(Error|Exception): ",),
    load=(r"Application startup complete\.",),
    error=(
        r"RuntimeError: Engine core initialization failed",
        r"EngineCore (failed to start|encountered a fatal error)",
        r"error: unrecognized arguments: |validation errors? for (Model|Vllm)Config|INFO exited: vllm",
    ),
    info=(r"Starting to load model|Loading model from scratch|Loading weights took|Model loading took",),
    overflows=(
        r"tokens=(?P<output>\d+) ?cannot be greater than max_model_len=(max_total_tokens=)?(?P<limit>\d+)",
    ),
    deaths=("EngineCore encountered|engine is dead",),
)
_PROCESS = r"(?:\(\w+(?: \w+)? pid=\d+\) ?)?"
_LINE = re.compile(
    rf"(?P<head>{_PROCESS}(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d :-]+\[(?P<source>[^\]]+)\] ?)?)"
    r"(?P<text>.*)"
)
_ACCESS = re.compile(r'INFO: +[\d.:]+ - "[A-Z]+ /\S* HTTP')
_FRAME = re.compile(r'[\s|+]*(Traceback \(most recent call last\):|File "[^"]+\.py", line \d+, in \S+)$')
_EXCEPTION = re.compile(r"[\s|]*[\w.]+(Error|Exception)\b")
_DEVICE_FAULT = re.compile(r"OutOfMemory|EngineDead|: (CUDA|HIP|NCCL|CUBLAS)\b.{0,20}(error|out of memory)")
_OPENING_WORDS = re.compile(r"""[^:='"`{\[(]*""")
_EXCEPTION_AND_WORDS = re.compile(f"{_EXCEPTION.pattern}:?{_OPENING_WORDS.pattern}")
_CUT = "(cut: see LOG_CONTENT)"


class LogFilter:
    """An error may quote the request that caused it, so only what is known to be safe gets through."""

    def __init__(self, log_content: bool) -> None:
        self._log_content = log_content
        self._heads: collections.deque[str] = collections.deque(maxlen=16)

    def __call__(self, line: str) -> tuple[int, str]:
        parts = _LINE.match(line)
        assert parts
        head = parts["head"]
        level = parts["level"]
        text = parts["text"]
        if _ACCESS.match(text) or text.startswith("Engine 000: Avg"):
            return logging.DEBUG, line
        shown_at = logging.INFO if level in (None, "INFO", "DEBUG") else logging.WARNING
        if self._log_content or _FRAME.match(text):
            return shown_at, line

        # Every line of a message repeats the head of its first.
        is_first_line = bool(level) and head not in self._heads
        if is_first_line:
            self._heads.append(head)
        if is_first_line and level == "INFO" and "logger" not in parts["source"]:
            return shown_at, line
        safe = _safe_start(head, text, is_first_line)
        if safe is None:
            return logging.DEBUG, f"{head}..."
        if safe == text or (_EXCEPTION.match(text) and _DEVICE_FAULT.search(text[:80])):
            return shown_at, line
        return shown_at, f"{head}{safe.rstrip()} {_CUT}"


def _safe_start(head: str, text: str, is_first_line: bool) -> str | None:
    """The start of the text that cannot quote a job: an exception's name, or a message's first words."""
    # Only the API server holds text, so the other processes' exceptions can say a little more.
    exception = _EXCEPTION_AND_WORDS if re.match(r"\((EngineCore|Worker)", head) else _EXCEPTION
    found = exception.match(text)
    if not found and is_first_line:
        found = _OPENING_WORDS.match(text)
    return found[0] if found else None
