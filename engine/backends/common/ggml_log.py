"""The log lines of ggml, the library under llama.cpp and Ollama, with the text of jobs kept out of them."""

import logging
import re

from engine.runtime.diagnosis import Cause

CAUSES = (
    (Cause.MEMORY, r"ggml_aligned_malloc: insufficient memory"),
    (Cause.TOO_OLD, r"unknown (pre-)?tokenizer|has invalid ggml type"),
    (Cause.PROJECTOR, r"unknown projector type|failed to load multimodal model"),
    (Cause.MODEL, r"failed to open GGUF|invalid magic|failed to load model"),
)
NOTES = (r"ggml_cuda_init: failed to initialize",)  # the engine goes on, with the CPU
_QUOTES_A_JOB = re.compile(r"got exception|error: |[Ff]ailed to parse|error parsing|Unsupported pattern")
_CRASH = re.compile(
    r"(^|\s[EW] )(CUDA error|ggml_|\S*GGML_ASSERT|\S+: GGML_ASSERT|SIG[A-Z]+: |fatal error: )"
)
_ROUTINE = re.compile(r"([\d.]+ )?([IW] slot |I srv |slot |srv  |\s*(prompt eval|eval|total) time)")
_NEW_ENTRY = re.compile(r"[\d.]+ [DIWE] |slot |srv  |time=\S+ level=|\[GIN\]")


class Redactor:
    """Hides what an error quotes of a job. A quotation may span lines, so it lasts until the next entry."""

    def __init__(self, show_content: bool) -> None:
        self._show_content = show_content
        self._quoting = False

    def __call__(self, line: str) -> tuple[int, str]:
        crash = _CRASH.search(line)
        if crash or _NEW_ENTRY.match(line):
            self._quoting = False
        if self._quoting:
            return logging.DEBUG, "(a line that may quote a job)"
        quoted = _QUOTES_A_JOB.search(line)
        if quoted and not crash and not self._show_content:
            self._quoting = True
            return logging.WARNING, f"{line[: quoted.end()]} (the rest may quote a job: see LOG_CONTENT)"
        return logging.DEBUG if _ROUTINE.match(line) else logging.INFO, line
