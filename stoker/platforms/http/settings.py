"""The settings of the HTTP server."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, field_validator

from utils.settings import setting
from utils.settings.environ import Items, SettingsGroup


def _endpoint_type(value: str) -> str:
    letters = re.sub(r"[-_. ]", "", value.lower())
    if letters in ("lb", "loadbalancer", "loadbalancing", "loadbalanced", "loadbalance"):
        return "load-balancer"
    return "queue" if letters in ("qb", "queuebased") else letters


class EndpointSettings(SettingsGroup):
    """RunPod endpoint"""

    endpoint_type: Annotated[Literal["queue", "load-balancer"], BeforeValidator(_endpoint_type)] = setting(
        "queue",
        "`load-balancer` (or `lb`) makes the worker an HTTP server for RunPod's load balancer: "
        "it listens on every interface, on port 80 unless `PORT` is set, and on RunPod needs no `API_KEY`.",
    )

    @property
    def load_balanced(self) -> bool:
        return self.endpoint_type == "load-balancer"


class HttpSettings(EndpointSettings):
    """HTTP server"""

    port_health: int | None = setting(
        None, "Another port that answers only the health checks.", "`PORT`", ge=0, le=65535
    )
    health_check_path: str = setting("/ping", "Another path that answers as `/ping` does.")
    cors_origins: Items = setting(
        (), "Origins whose web pages may call the server, comma-separated, or `*` for all.", "none"
    )
    max_waiting: int | None = setting(
        None,
        "Most requests that may wait for a slot. Further ones get a 429.",
        "4 for each slot, and at least 128",
        ge=0,
    )
    wait_timeout: float = setting(
        120, "Seconds that a request may wait for a slot (then 429) or for the engine to load (503).", gt=0
    )
    keep_alive: float = setting(
        30,
        "Seconds of silence after which a stream gets a keep-alive, also on Vast; 0 for never.",
        ge=0,
    )
    max_body_mb: float = setting(30, "The largest request body, in megabytes.", gt=0)
    error_linger: float | None = setting(
        None,
        "Seconds that `/ping` shows why the engine was given up, before the server exits.",
        "15 behind the load balancer, else 1",
        ge=0,
    )

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 1e6)

    @property
    def error_linger_s(self) -> float:
        if self.error_linger is not None:
            return self.error_linger
        return 15 if self.load_balanced else 1

    @field_validator("health_check_path")
    @classmethod
    def _path(cls, path: str) -> str:
        if not re.fullmatch(r"/[\w./-]*", path, re.ASCII):
            raise ValueError("it must be a path such as /ping")
        return path

    @field_validator("cors_origins")
    @classmethod
    def _origins(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(origin.lower().rstrip("/") for origin in given)
        if not all(re.fullmatch(r"\*|[a-z][\w+.-]*://[\w.:\[\]-]+", origin, re.ASCII) for origin in origins):
            raise ValueError("it must be * or list origins such as https://app.example.com, with no path")
        return origins
