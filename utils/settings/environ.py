"""Where settings come from, and how what people typed becomes a validated group of them."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from utils import logs, text
from utils.errors import ConfigError, InvalidRequest, first_mistake
from utils.settings import env_file, project_file, shell

G = TypeVar("G", bound="SettingsGroup")
Borrowed = dict[str, tuple[str, Any]]  # field -> the variable that stands in for it, and the value

_SHOWN_AS_UNSET = re.compile(r"\(not set\)|\(default: .*\)")  # by `stoker check --all`
_IN_QUOTES = re.compile(r""""[^"]*"|'[^']*'""")
_ENGINE_KEYS = ("LLAMA_API_KEY", "VLLM_API_KEY")


def clean(value: str | None) -> str | None:
    """Undo what web forms add: spaces, one pair of quotes, and the spellings of "unset"."""
    value = (value or "").strip()
    if _IN_QUOTES.fullmatch(value):
        value = value[1:-1].strip()
    if value.lower() in ("", "none", "null") or _SHOWN_AS_UNSET.fullmatch(value):
        return None
    return value


def _clean_variable(name: str, value: str | None) -> str | None:
    """To llama.cpp, `none` is a choice: no device, no split, no pooling."""
    return value if name.startswith("LLAMA_ARG_") and value == "none" else clean(value)


def dotenv() -> dict[str, str]:
    """The variables in ./.env, with their names in upper case."""
    path = Path(".env")
    if not path.is_file():
        return {}
    try:
        content = text.decode_unicode(path.read_bytes(), ".env")
    except (OSError, InvalidRequest) as error:
        raise ConfigError(f"Cannot read .env: {error}") from None
    return env_file.parse(content)


def environment() -> dict[str, str]:
    """Every variable that is set, cleaned. The process's own win over those in .env and stoker.toml.

    A name such as `max_model_len` also stands for its upper case, where that is not set. A single word
    does not: `host` or `port` may be any script's.
    """
    return _merged(project_file.read().variables, dotenv())


def _merged(in_toml: Mapping[str, str], in_dotenv: Mapping[str, str]) -> dict[str, str]:
    in_other_case = [(name.upper(), value) for name, value in os.environ.items() if "_" in name]
    variables = {}
    sources = (in_toml.items(), in_other_case, in_dotenv.items(), os.environ.items())
    for name, raw in itertools.chain(*sources):
        value = _clean_variable(name, raw)
        if value is not None:
            variables[name] = value
    return variables


def lenient_environment() -> dict[str, str]:
    """`environment()`, or with a broken file the process's own. Each entry point reports that file later."""
    try:
        return environment()
    except ConfigError:
        return dict(os.environ)


def export_files() -> None:
    """Put .env and stoker.toml, and any variables that ENGINE_ARGS begins with, into the process environment.

    Libraries and engines read them there themselves.
    """
    in_dotenv = dotenv()
    in_toml = project_file.read().variables
    env = _merged(in_toml, in_dotenv)
    for name in (*in_toml, *in_dotenv):
        if name in env and _clean_variable(name, os.environ.get(name)) is None:
            file = ".env" if name in in_dotenv else project_file.NAME
            try:
                os.environ[name] = env[name]
            except UnicodeEncodeError:
                raise ConfigError(
                    f"{name} in {file} is not in this locale's encoding: set PYTHONUTF8=1 in the shell."
                ) from None
            except ValueError:
                raise ConfigError(
                    f"{file} cannot set {name!r}: it holds a character that no variable may."
                ) from None
    with contextlib.suppress(ValueError):  # reading the setting reports it
        os.environ.update(shell.variables(_merged(in_toml, in_dotenv).get("ENGINE_ARGS", "")))


def boolean(value: Any) -> Any:
    """A typed yes or no as a bool. Other text raises ValueError."""
    if not isinstance(value, str):
        return value
    if value.lower() not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("use true/false, 1/0, yes/no or on/off")
    return value.lower() in ("true", "1", "yes", "on")


def split_words(value: Any) -> Any:
    try:
        return shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"it is split as a shell would split it ({str(error).lower()})") from None


def _items(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [item.strip() for item in value.replace(";", ",").replace("\n", ",").split(",") if item.strip()]


def check_items(items: Sequence[str], is_valid: Callable[[str], object], rule: str) -> None:
    """Raise ValueError for a list's first item that is not valid. `rule` says what an item must be."""
    for position, item in enumerate(items, 1):
        if not is_valid(item):
            raise ValueError(f"item {position}, {item!r}, is not {rule}")


def _refuse_masked(variable: str, value: Any) -> None:
    """Stoker prints a mask in place of each secret. Pasted back, it would be a key that anyone knows."""
    words = [str(item) for item in value] if isinstance(value, tuple) else []
    if value == logs.MASK or logs.MASK in logs.secrets_in(words, {}):
        raise ConfigError(f"{variable} holds {logs.MASK}, which only hides a secret: put the real one there.")


Flag = Annotated[bool, BeforeValidator(boolean)]
Words = Annotated[tuple[str, ...], BeforeValidator(split_words)]
Items = Annotated[tuple[str, ...], BeforeValidator(_items)]
Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def setting(default: Any, description: str, shown: str | None = None, **rules: Any) -> Any:
    """Declare a setting. `shown` words the default, where the value alone would not explain it."""
    extra: Any = {"default": shown} if shown else None
    return Field(default, description=description, json_schema_extra=extra, **rules)


class SettingsGroup(BaseModel):
    """Each field is read from the variable of the same name in upper case.

    A field's `description` is its entry in the reference page. `repr=False` marks a value that may
    hold a secret, which is never shown. `json_schema_extra={"default": ...}` words a computed default.
    """

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False, defer_build=True)

    @classmethod
    def borrowed(cls, env: Mapping[str, str]) -> Borrowed:
        """The fields that `env` sets under other names."""
        return {}

    @classmethod
    def load(cls: type[G], env: Mapping[str, str] | None = None) -> G:
        """Read the group from `env`, by default the environment, then .env, then stoker.toml."""
        env = environment() if env is None else env
        variables = {name: name.upper() for name in cls.model_fields}  # where each field is read from
        given: dict[str, Any] = {}
        for name, variable in variables.items():
            value = clean(env.get(variable))
            if value:
                given[name] = value
        for name, (variable, value) in cls.borrowed(env).items():
            variables[name] = variable
            given[name] = value
        for name, value in given.items():
            _refuse_masked(variables[name], value)
        for name in _ENGINE_KEYS:
            _refuse_masked(name, env.get(name))
        try:
            group = cls.model_validate(given)
        except ValidationError as failure:
            place, reason = first_mistake(failure)
            if not place:
                raise ConfigError(reason) from None
            name = place[0]
            shown = f"={given[name]!r}" if cls.model_fields[name].repr and name in given else ""
            raise ConfigError(f"{variables[name]}{shown} is not accepted: {reason}.") from None
        for name in given:  # a command line shows its secrets only once it is split into words
            _refuse_masked(variables[name], getattr(group, name))
        return group
