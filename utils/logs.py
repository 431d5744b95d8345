"""Logging to stderr, with secrets kept out."""

import datetime
import json
import logging
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence

MASK = "***"
_SECRET_NAME = re.compile(r"(token|key|secret|password)$", re.IGNORECASE)
_JSON_SECRET = re.compile(r'"[\w-]*(?:token|key|key_id|secret|password)"\s*:\s*"([^"]+)"', re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+(?=@)")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.timezone.utc)
        head = {"time": time.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
        line = {**head, "logger": record.name, "message": super().format(record)}
        return json.dumps({**line, **getattr(record, "fields", {})})


def configure(level: str) -> None:
    """Send Stoker's loggers to stderr, and a handler's own too, unless it has set up logging itself."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d %(levelname)-7s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("stoker")
    earlier = logger.handlers
    logger.handlers = [handler]
    logger.setLevel(level.upper())
    logger.propagate = False
    root = logging.getLogger()
    if root.handlers in ([], earlier):
        root.handlers = [handler]
        root.setLevel(max(logger.level, logging.INFO))  # at `debug`, libraries log requests whole


def write_json() -> None:
    """Log JSON lines from now on, also through the handler that importing `runpod` adds to the root."""
    for handler in (*logging.getLogger("stoker").handlers, *logging.getLogger().handlers):
        if type(handler) is logging.StreamHandler:
            handler.setFormatter(_JsonLines())


def secrets_in(command: Sequence[str], env: Mapping[str, str]) -> set[str]:
    """The values of flags, variables and JSON keys whose names say that they are secret."""
    found = {value for name, value in env.items() if _SECRET_NAME.search(name) and len(value) >= 6}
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
