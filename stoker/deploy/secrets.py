"""The RunPod secrets in which an endpoint's files travel. Each is named by its endpoint and its content."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from stoker.deploy import record, state
from stoker.deploy.api import Api
from stoker.deploy.state import State

_PLACEHOLDER = re.compile(r"\{\{ RUNPOD_SECRET_(stoker-[0-9a-f]{8}-[0-9a-f]{32}) \}\}")


def placeholder(name: str) -> str:
    return f"{{{{ RUNPOD_SECRET_{name} }}}}"


def name_for(endpoint_name: str, content: str) -> str:
    """Endpoints share none, so that tidying up after one cannot hit another that is being deployed."""
    return _prefix(endpoint_name) + hashlib.sha256(content.encode()).hexdigest()[:32]


def _prefix(endpoint_name: str) -> str:
    return f"stoker-{hashlib.sha256(endpoint_name.encode()).hexdigest()[:8]}-"


def named_in(release: State | None) -> set[str]:
    return set(_PLACEHOLDER.findall(" ".join(state.variables(release).values()))) if release else set()


def missing(api: Api, names: Iterable[str]) -> list[str]:
    wanted = list(names)
    stored = {secret["name"] for secret in api.secrets()} if wanted else set()
    return [name for name in wanted if name not in stored]


def upload(api: Api, contents: Mapping[str, str]) -> None:
    for name in missing(api, contents):
        api.create_secret(name, contents[name])


def delete_unneeded(api: Api, endpoint_name: str) -> None:
    """Every endpoint is looked at, since the console can copy or rename one."""
    own = [secret for secret in api.secrets() if secret["name"].startswith(_prefix(endpoint_name))]
    needed: set[str] = set()
    for live in map(state.of, api.endpoints() if own else ()):
        needed |= named_in(live) | named_in(record.previous_release(live))
    for secret in own:
        if secret["name"] not in needed:
            api.delete_secret(secret)
