"""The APIs besides OpenAI's. Each is translated to a completions job, and imported on first use."""

from collections.abc import AsyncGenerator, Callable
from typing import Any, Protocol

from engine.engines import Engines
from utils.job import Shape

Call = Callable[[dict[str, Any]], AsyncGenerator[Any, None]]  # runs the handler on a job's input


class Job(Protocol):
    """What a dialect needs to know of the job that it translates."""

    engines: Engines
    shape: Shape
