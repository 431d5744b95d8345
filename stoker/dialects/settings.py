"""The settings of the dialects."""

import functools
import os
from typing import Annotated, Any, Literal

from utils.job import Shape
from utils.routes import Dialect
from utils.settings import Settings, setting
from utils.settings.environ import Lower, SettingsGroup


class DialectSettings(SettingsGroup):
    """Dialects"""

    output_format: Annotated[Literal["openai", "tokens"], Lower] = setting(
        "openai", "`tokens` answers `prompt` and `messages` jobs with worker-vllm's older `choices[].tokens`."
    )
    generate_delimiter: Annotated[Literal["newline", "nul"], Lower] = setting(
        "newline", "What ends each object in a legacy vLLM `/generate` stream: `newline` or `nul`."
    )

    @property
    def delimiter(self) -> str:
        return "\0" if self.generate_delimiter == "nul" else "\n"


def shape_of(job_input: Any, settings: Settings) -> Shape:
    """The job's shape on a worker with these settings."""
    return Shape(job_input, settings.extra_routes, Dialect[current().output_format.upper()])


def current() -> DialectSettings:
    """The settings in the process environment, into which start-up has put .env. Cheap enough per job."""
    return _loaded(os.environ.get("OUTPUT_FORMAT", ""), os.environ.get("GENERATE_DELIMITER", ""))


@functools.cache
def _loaded(output_format: str, delimiter: str) -> DialectSettings:
    return DialectSettings.load({"OUTPUT_FORMAT": output_format, "GENERATE_DELIMITER": delimiter})
