"""Logging to stderr, with secrets kept out."""

import logging
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence

MASK = "***"
_SECRET_NAME = re.compile(r"(token|key|secret|password)$", re.IGNORECASE)
_JSON_SECRET = re.compile(r'"[\w-]*(?:token|key|key_id|secret|password)"\s*:\s*"([^"]+)"', re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def configure(level: str) -> None:
    """Send Stoker's loggers to stderr. The root logger is left to the libraries that reconfigure it."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d %(levelname)-7s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("stoker")
    logger.handlers[:] = [handler]
    logger.setLevel(level.upper())
    logger.propagate = False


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
