"""What Ollama's output and errors mean, and its lines without the parts that may quote a job."""

import logging
import re

from engine.backends.common.ggml_log import CAUSES, NOTES, Redactor
from engine.runtime.diagnosis import Cause, Patterns

PATTERNS = Patterns(
    causes=(*CAUSES, (Cause.MEMORY, r"requires more system memory")),
    notes=NOTES,
    load=(r'msg="Listening on ',),
    error=(
        r"^Error: (listen tcp |unknown (flag|command)|mkdir |could not create directory)|INFO exited: ollama",
    ),
    info=(r'msg="(inference compute|downloading |llama( runner|-server) started in)',),
    deaths=(
        r"(runner|llama-server) (process )?has (terminated|unexpectedly stopped)",
        r"encountered while running the model|/(completion|embeddings?)\": (EOF|dial tcp|read tcp)",
    ),
    templates=(r"^template: ",),
    tool_schemas=(r"cannot unmarshal .*(Tool|tools)",),
    mistakes=(r"illegal base64|image: unknown format|failed to process inputs",),
    wrong_model=(r"does not support (embeddings|chat|generate)",),
)
_LOG_LINE = re.compile(r'time=\S+ level=(?P<level>\w+) source=(?P<file>\S+):\d+ msg=("[^":]*|\S+)')


class LogFilter(Redactor):
    def __call__(self, line: str) -> tuple[int, str]:
        redacted = super().__call__(line)
        if line.startswith("[GIN]"):
            return logging.DEBUG, line
        found = _LOG_LINE.match(line)
        if not found:
            return redacted
        level = {"WARN": logging.WARNING, "ERROR": logging.ERROR}.get(found["level"], logging.INFO)
        # The scheduler's lines tell why a runner died. Details from elsewhere may quote a job.
        if self._show_content or (found["file"] == "sched.go" and found["level"] != "TRACE"):
            return level, line
        closing_quote = '"' if 'msg="' in found[0] else ""
        return level, found[0] + closing_quote
