"""An endpoint as one flat set of values: read from RunPod's reply, compared, and written as a request."""

import hashlib
import json
from typing import Any

from stoker.deploy.api import Json

MARK = "STOKER_DEPLOY"  # marks an endpoint as this command's, and holds its record
CONTAINER = ("image", "registry", "entrypoint", "cmd", "env")  # a change of these makes a new release

State = dict[str, Any]  # None stands for every kind of "not set"

_AS_THEY_ARE = ("image", "registry", "entrypoint", "cmd", "env", "disk", "ports", "scaling", "timeout")
_WORKERS = {"min_workers": "min", "max_workers": "max", "idle_timeout": "idleTimeout"}
_CLEARED: Json = {"entrypoint": [], "cmd": [], "ports": [], "data_center": []}


def of(endpoint: Json) -> State:
    gpu = endpoint.get("gpu") or {}
    mounts = endpoint.get("mounts") or {}
    volumes = {kind: [one["volumeId"] for one in mounts.get(kind) or ()] for kind in ("network", "global")}
    return {
        **{key: endpoint.get(key) or None for key in _AS_THEY_ARE},
        **{key: endpoint["workers"].get(field) for key, field in _WORKERS.items()},
        "gpu": {field: gpu.get(field) or [] for field in ("pools", "excludedTypes")},
        "gpu_count": gpu.get("count") or 1,
        "min_cuda": cuda(gpu.get("minCudaVersion") or "", gpu.get("allowedCudaVersions") or []),
        "volume": volumes if any(volumes.values()) else None,
        "data_center": endpoint.get("dataCenterIds") or None,
    }


def cuda(floor: str, exact: list[str] | None = None) -> Json:
    """The console may set a list of versions, which RunPod refuses beside a floor."""
    return {"minCudaVersion": floor, "allowedCudaVersions": exact or []}


def digest(value: Any) -> str:
    """The same for equal values. RunPod may give a list back in another order, and 4 as 4.0."""

    def plain(one: Any) -> Any:
        return sorted(one) if isinstance(one, list) else float(one) if type(one) is int else one

    value = {key: plain(one) for key, one in value.items()} if isinstance(value, dict) else value
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def differing(live: State, wanted: State) -> list[str]:
    return [key for key in wanted if digest(wanted[key]) != digest(live[key])]


def variables(state: State) -> dict[str, str]:
    return {name: value for name, value in (state["env"] or {}).items() if name != MARK}


def changed_variables(live: State, wanted: State) -> list[str]:
    """The names of those that are added, changed or removed."""
    old = variables(live)
    new = variables(wanted)
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def release(state: State) -> str:
    """Names what a worker runs."""
    return digest([[state[key] for key in CONTAINER if key != "env"], variables(state)])


def update(state: State, keys: list[str]) -> Json:
    """The request that gives these keys their values. `env` replaces all of the endpoint's variables."""
    body: Json = {}
    for key in keys:
        value = state[key] if state[key] is not None else _CLEARED.get(key)
        if key in ("gpu", "gpu_count", "min_cuda"):
            body.setdefault("gpu", {}).update({"count": value} if key == "gpu_count" else value)
        elif key in _WORKERS:
            body["workers"] = {field: state[one] for one, field in _WORKERS.items() if state[one] is not None}
        elif key == "volume":
            ids = value or {"network": [], "global": []}
            body["mounts"] = {kind: [{"volumeId": one} for one in ids[kind]] for kind in ids}
        else:
            body["dataCenterIds" if key == "data_center" else key] = value
    return body


def creation(state: State) -> Json:
    body = update(state, [key for key in state if state[key] is not None])
    for part in body.keys() & {"gpu", "mounts"}:
        body[part] = {field: value for field, value in body[part].items() if value}
    return body
