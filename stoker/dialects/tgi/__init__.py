"""TGI's `/`, `/generate`, `/generate_stream` and `/info`."""

from collections.abc import AsyncGenerator
from typing import Any

from engine import pool
from engine.backends.base import Backend
from stoker.dialects.tgi.routes import translate
from stoker.jobs import Call, Job
from utils.settings import Settings

__all__ = ["answer"]


def answer(call: Call, fields: dict[str, Any]) -> AsyncGenerator[Any, None]:
    """Answer a job's input in TGI's form, from the outputs that `call` gives for an OpenAI job's input."""
    if (engines := pool.started()) is None:
        engines = pool.Pool(Settings())
        engines.link().backend = Backend(engines.settings)
    return translate(Job({"input": fields}, engines), call)
