"""The command's terminal. All that it prints loses its secrets and its terminal codes here."""

import contextlib
import json
import re
import sys
from collections.abc import Mapping

import click

from stoker.all_settings import GROUPS
from stoker.check.report import printable
from stoker.clients.errors import ClientError
from utils import logs
from utils.settings import other_workers, shell

_PLAIN = {name.upper() for group in GROUPS for name, field in group.model_fields.items() if field.repr}
_PLAIN |= {"RUNPOD_INIT_TIMEOUT", "EMBEDDING_URL", "RERANK_URL"}
_PLAIN |= {name for name in other_workers.ALIASES if not name.endswith(("_TOKEN", "_ARGS"))}
_REFERENCE = re.compile(r"\{\{ RUNPOD_SECRET_[\w./-]+ \}\}")
_ASSIGNED = re.compile(r"(?:token|key|secret|password)=['\"]?([^\s'\"]+)", re.IGNORECASE)
_URL_QUERY = re.compile(r"://[^\s?]+\?([^\s'\"]{8,})")
_SHORTEST_MASKED = 4  # by `logs.masked`
_SHORTEST_UNKNOWN = 8  # masking a value such as "json" wherever it occurs would break the snippet


def flags_in(name: str, value: str) -> list[str]:
    """The words of a variable such as ENGINE_ARGS; none for any other."""
    with contextlib.suppress(ValueError):
        return list(shell.arguments(value)) if name.endswith("_ARGS") else []
    return []


class Screen:
    def __init__(self, env: Mapping[str, str], *, yes: bool, public: Mapping[str, str]) -> None:
        """With `yes`, every question counts as agreed. The `public` variables are known to hold no secret."""
        self._public = public
        self._yes = yes
        self._secrets: set[str] = set()
        self._add(logs.secrets_in([], env))
        known = {name: value for name, value in env.items() if name in _PLAIN or flags_in(name, value)}
        self.hide_secrets_of(known)

    def hide_secrets_of(self, variables: Mapping[str, str]) -> None:
        """Mask the secrets in an endpoint's variables from now on."""
        self._add(logs.secrets_in([], variables))
        for name, value in variables.items():
            self._add({*_ASSIGNED.findall(value), *_URL_QUERY.findall(value)})
            self._add(logs.secrets_in(flags_in(name, value), {}))
            if self._is_opaque(name, value) and (len(value) >= _SHORTEST_UNKNOWN or name.endswith("_KEY")):
                self._add({value})

    def shown(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {
            name: logs.MASK if self._is_opaque(name, value) else self.masked(value)
            for name, value in variables.items()
        }

    def masked(self, text: str) -> str:
        return logs.masked(text, self._secrets)

    def safe(self, line: str) -> str:
        return printable(self.masked(line))

    def say(self, *lines: str, answer: bool = False) -> None:
        """An `answer` goes to stdout, and the rest to stderr."""
        for line in lines:
            click.echo(self.safe(line), err=not answer)

    def agrees(self, question: str) -> bool:
        return self._yes or (_has_terminal() and click.confirm(f"{question}?", err=True))

    def confirm(self, question: str) -> None:
        if not self.agrees(question):
            no_terminal = "There is no terminal to ask on, so add --yes to go ahead."
            raise ClientError("You did not agree." if _has_terminal() else no_terminal)

    def _is_opaque(self, name: str, value: str) -> bool:
        """Whether a value is masked whole. A variable that Stoker does not know may hold anything."""
        words = flags_in(name, value)
        if words:  # shell quoting may spell a secret so that no search finds it
            return any(len(one) < _SHORTEST_MASKED or one not in value for one in logs.secrets_in(words, {}))
        return name not in _PLAIN and value != self._public.get(name) and not _REFERENCE.fullmatch(value)

    def _add(self, secrets: set[str]) -> None:
        """Each is also added as JSON spells it, since an error may quote the request."""
        secrets = {secret for secret in secrets if not _REFERENCE.fullmatch(secret)}
        self._secrets |= secrets | {json.dumps(secret)[1:-1] for secret in secrets}


def _has_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())
