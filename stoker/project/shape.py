"""An endpoint's shape: the table [endpoint] in stoker.toml, and the flags of the same names."""

import difflib
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from stoker.all_settings import GROUPS
from utils.errors import ConfigError, first_mistake
from utils.settings import project_file
from utils.settings.environ import Flag, Items

WEEK_S = 7 * 24 * 3600


def _like(pattern: str, example: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"it must look like {example}")
        return value

    return AfterValidator(check)


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _as_text(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else str(value)


Number = Annotated[int, BeforeValidator(_no_boolean)]
Name = Annotated[str, _like(r"[!-~]([ -~]*[!-~])?", "my-endpoint")]


class Shape(BaseModel):
    """None is a field that is not given. Each `description` is the help of its flag."""

    model_config = ConfigDict(frozen=True, defer_build=True, coerce_numbers_to_str=True)

    name: Name | None = Field(default=None, description="The endpoint's name. Default: from the model's.")
    image: Annotated[str, _like(r"\w[\w./:@-]*", "registry/stoker:1")] | None = Field(
        default=None,
        description="An image with Stoker in it, for the fastest cold start. Default: the engine's own.",
    )
    registry: Name | None = Field(default=None, description="RunPod's saved credential for a private image.")
    gpu: Annotated[Items, BeforeValidator(_as_text)] | None = Field(
        default=None,
        description="A pool or a card, such as ADA_24 or L4. Repeatable. Default: the cheapest that fit.",
    )
    gpu_count: Annotated[Number, Field(ge=1, le=8)] | None = Field(
        default=None, description="GPUs in a worker. Default: the fewest that fit; 1 with --gpu."
    )
    min_cuda: Annotated[str, _like(r"\d+\.\d+", "12.8")] | None = Field(
        default=None, description="The oldest CUDA of a host. Default: that of the engine's image."
    )
    disk: Annotated[Number, Field(ge=1)] | None = Field(
        default=None, description="A worker's disk in GB. Default: from the weights' size."
    )
    min_workers: Annotated[Number, Field(ge=0)] | None = Field(
        default=None, description="Warm workers, which bill all the time. Default: 0."
    )
    max_workers: Annotated[Number, Field(ge=1)] | None = Field(
        default=None, description="Most workers at once. Default: 2."
    )
    idle_timeout: Annotated[Number, Field(ge=1, le=3600)] | None = Field(
        default=None,
        description="Seconds that a worker stays up, and bills, after its last job. Default: 300.",
    )
    job_timeout: Annotated[Number, Field(ge=5, le=WEEK_S)] | None = Field(
        default=None,
        description="Seconds that a job may run. Default: 600, or REQUEST_TIMEOUT if that is longer.",
    )
    volume: Name | None = Field(
        default=None,
        description="A network or global volume, by name or id, for the weights and the installation.",
    )
    data_center: Annotated[str, _like(r"[\w-]+", "EU-RO-1"), AfterValidator(str.upper)] | None = Field(
        default=None, description="Where workers run, and where a volume that does not exist is created."
    )
    load_balancer: Flag | None = Field(default=None, description="Serve plain HTTP, with no queue.")
    hf_secret: Annotated[str, _like(r"[\w./-]+", "my_token")] | None = Field(
        default=None, description="Take HF_TOKEN from this RunPod secret."
    )


def from_file() -> Shape:
    variables, table = project_file.read()
    for key in {name.lower() for name in variables} & Shape.model_fields.keys() - {"name"}:
        raise ConfigError(
            f"{project_file.NAME}: `{key}` is no setting of the worker: move it under [endpoint]."
        )
    for key in table.keys() - Shape.model_fields.keys():
        raise ConfigError(f"{project_file.NAME}: [endpoint] has no `{key}`. {_advice(key)}")
    return _checked(table, lambda key: f"{project_file.NAME}: `{key}` in [endpoint]")


def from_flags(given: dict[str, Any]) -> Shape:
    return _checked({key: value for key, value in given.items() if value not in (None, ())}, flag_for)


def flag_for(key: str) -> str:
    return "--" + key.replace("_", "-")


def _checked(fields: dict[str, Any], place_of: Callable[[str], str]) -> Shape:
    try:
        return Shape.model_validate(fields)
    except ValidationError as failure:
        place, reason = first_mistake(failure)
        raise ConfigError(f"{place_of(place[0])} is not accepted: {reason}.") from None


def _advice(key: str) -> str:
    if key == "model" or any(key in group.model_fields for group in GROUPS):
        return "That is a setting of the worker: move it under [settings]."
    for meant in difflib.get_close_matches(key, Shape.model_fields, 1, cutoff=0.75):
        return f"Did you mean `{meant}`?"
    return f"It takes {', '.join(Shape.model_fields)}."
