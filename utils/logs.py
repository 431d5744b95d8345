"""Logging to stderr, with secrets kept out."""

import datetime
import json
import logging
import re
import shlex
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence

MASK = "***"
VERBOSE_VARIABLE = "STOKER_VERBOSE"  # `--verbose` sets it, so that child processes follow
ENGINE_OUTPUT = "stoker.engine.output"  # the logger of an engine's own lines

progress_bar = threading.Lock()  # held while a bar stands on the terminal's last line

# A quiet log has only the warnings of these loggers. "stoker" itself times the steps of a worker's start.
_DETAIL = (ENGINE_OUTPUT, "stoker", "stoker.dev.processes")
_TIMED = ("stoker.jobs", "stoker.requests")  # on a terminal, only their lines say when
_ERASE_LINE = "\r\x1b[K"
_SECRET_NAME = re.compile(r"(token|key|secret|password)$", re.IGNORECASE)
_JSON_SECRET = re.compile(r'"[\w-]*(?:token|key|key_id|secret|password)"\s*:\s*"([^"]+)"', re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+(?=@)")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.timezone.utc)
        head = {"time": moment.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
        line = {**head, "logger": record.name, "message": super().format(record)}
        return json.dumps({**line, **getattr(record, "fields", {})})


class _PlainLines(logging.Formatter):
    """For a person at a terminal. A line takes the place of a progress bar, which is drawn again below it."""

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        if record.levelno >= logging.WARNING:
            line = f"{record.levelname.capitalize()}: {line}"
        if record.name in _TIMED:
            line = f"{time.strftime('%H:%M:%S', time.localtime(record.created))} {line}"
        return _ERASE_LINE + line if progress_bar.locked() else line


def _without_detail(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING or record.name not in _DETAIL


def configure(level: str, *, quiet: bool = False) -> None:
    """Send Stoker's loggers to stderr, and a handler's own too, unless it has set up logging itself.

    A `quiet` log says what was chosen and how each request ended, and has every warning.
    """
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d %(levelname)-7s %(message)s", "%H:%M:%S"))
    if quiet:
        handler.addFilter(_without_detail)
        if sys.stderr.isatty():
            handler.setFormatter(_PlainLines())
    logger = logging.getLogger("stoker")
    earlier = logger.handlers
    logger.handlers = [handler]
    logger.setLevel(level.upper())
    logger.propagate = False
    root = logging.getLogger()
    if root.handlers in ([], earlier):
        root.handlers = [handler]
        root.setLevel(max(logger.level, logging.INFO))  # at `debug`, libraries log requests whole


def is_quiet() -> bool:
    return any(_without_detail in handler.filters for handler in logging.getLogger("stoker").handlers)


def write_json() -> None:
    """Log JSON lines from now on, also through the handler that importing `runpod` adds to the root."""
    for handler in (*logging.getLogger("stoker").handlers, *logging.getLogger().handlers):
        if type(handler) is logging.StreamHandler:
            handler.setFormatter(_JsonLines())


def named_keys(text: str) -> list[tuple[str, str]]:
    """The items of API_KEYS as (name, key), unchecked. An item with no `=` is a key with an empty name."""
    pairs = []
    for item in re.split(r"[,;\n]", text):
        name, equals, key = item.strip().partition("=")
        if equals:
            pairs.append((name.strip(), key.strip()))
        elif name:
            pairs.append(("", name))
    return pairs


def secrets_in(command: Sequence[str], env: Mapping[str, str]) -> set[str]:
    """The values of flags, variables and JSON keys whose names say that they are secret."""
    found = {value for name, value in env.items() if _SECRET_NAME.search(name) and len(value) >= 6}
    for name, value in env.items():
        if name.upper() == "API_KEYS" and value:
            found.add(value)
            found.update(key for _, key in named_keys(value) if key)
    secret_flag = False
    for word in command:
        found.update(_JSON_SECRET.findall(word))
        if word.startswith("-"):
            flag, _, value = word.partition("=")
            secret_flag = flag == "-hft" or bool(_SECRET_NAME.search(flag))
            word = value
        if secret_flag and word:
            found.add(word)
    return found


def masked(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 4:  # masking a shorter one would garble the text and so reveal it
            text = text.replace(secret, MASK)
    return _URL_CREDENTIALS.sub(MASK, text)


def masked_words(command: Sequence[str], env: Mapping[str, str]) -> list[str]:
    secrets = secrets_in(command, env)
    return [MASK if word in secrets else masked(word, secrets) for word in command]


def masked_command(command: Sequence[str], env: Mapping[str, str]) -> str:
    return shlex.join(masked_words(command, env))
