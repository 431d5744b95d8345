"""What TGI's output and errors mean, and its lines without the parts that may quote a job."""

import logging
import re

from engine.runtime.diagnosis import Cause, Patterns

PATTERNS = Patterns(
    causes=(
        (Cause.MEMORY, r"Not enough memory"),
        (Cause.TOO_OLD, r"Unsupported model type"),
        (Cause.CONTEXT, r"`max_batch_prefill_tokens` must be >="),
    ),
    load=(r'"message":"Connected"|text_generation_router\S*: .*Connected$',),
    error=(
        r"^Error: (Webserver(Failed|CannotStart)|Shard(Failed|CannotStart|Disconnected)|DownloadError)",
        r"^Error: (ArgumentValidation|NotEnoughCUDADevices)",
    ),
    info=(r'("message":"|: )(Download[ :]|Starting ((check and )?download|shard)|Shard ready|Warming up)',),
    overflows=(
        r"must be <= (?P<limit>\d+)\. Given: (?P<prompt>\d+) `inputs` tokens and (?P<output>\d+) `max_new",
        r"`inputs` must have less than (?P<limit>\d+) tokens\. Given: (?P<prompt>\d+)",
    ),
)


class LogFilter:
    def __init__(self, log_content: bool) -> None:
        self._log_content = log_content

    def __call__(self, line: str) -> tuple[int, str]:
        """A request's lines carry its parameters, and errors and tool calls carry its text."""
        level = logging.WARNING if re.search(r"\b(ERROR|WARN)\b", line[:80]) else logging.INFO
        span = re.search(r"\b(chat_completions|completions|(compat_)?generate\w*)[{:]", line)
        if not span:
            return level, line
        level = logging.DEBUG if level == logging.INFO else level
        if self._log_content:
            return level, line
        return level, f"{line[: span.end(1)]} (the rest may quote a job: see LOG_CONTENT)"
