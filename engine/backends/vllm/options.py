"""What the user has told vLLM, in the three places that it can be told."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.launch import Flags, whole_number
from utils.errors import ConfigError
from utils.settings import token_count

# Where an image built on worker-vllm's could keep its configuration without naming it.
_DEFAULT_CONFIG = "/vllm_config.yaml"
_SHORT = {
    "tensor-parallel-size": "-tp",
    "pipeline-parallel-size": "-pp",
    "data-parallel-size": "-dp",
    "quantization": "-q",
}


class Options:
    """ENGINE_ARGS win over variables, and those over the config file. Flags are named without dashes."""

    def __init__(
        self, engine_args: Sequence[str], variables: dict[str, list[str]], *, default_config: bool = True
    ) -> None:
        positional = bool(engine_args) and not engine_args[0].startswith("-")
        self._args = Flags(["--model", *engine_args] if positional else engine_args)
        for flag in ("--host", "--port", "--uds"):
            self._args.forbid(flag)
        self._variables = {flag: words for flag, words in variables.items() if not self._in_args(flag)}
        self._config: dict[str, Any] = {}
        usual = _DEFAULT_CONFIG if default_config and os.path.isfile(_DEFAULT_CONFIG) else None
        self._file = self.take("config") or usual
        self._config = _read_config(self._file) if self._file else {}

    def _in_args(self, flag: str) -> bool:
        return self._args.has(*_spellings(flag))

    def has(self, flag: str) -> bool:
        return self._in_args(flag) or flag in self._variables or flag in self._config

    def value(self, flag: str) -> str | None:
        if self._in_args(flag):
            return self._args.value(*_spellings(flag))
        value = Flags(self._variables.get(flag, ())).value(f"--{flag}") or self._config.get(flag)
        if isinstance(value, list) and value:
            return str(value[0])
        return None if value is None else str(value)

    def context(self, setting: int | None) -> int | None:
        """The tokens of --max-model-len, or None if vLLM chooses them. Only ENGINE_ARGS beat `setting`."""
        if setting and not self._in_args("max-model-len"):
            return setting
        given = token_count(self.value("max-model-len"))
        return None if given is None else whole_number(str(given))

    def is_off(self, flag: str) -> bool:
        """For a flag that has a `--no-` form."""
        if self._in_args(flag):
            return self._args.has(f"--no-{flag}")
        if flag in self._variables:
            return self._variables[flag] == [f"--no-{flag}"]
        return self._config.get(flag) is False

    def number(self, flag: str) -> int | None:
        return whole_number(self.value(flag))

    def take(self, flag: str, setting: str | None = None) -> str | None:
        """The value, which is kept off the command line. Only ENGINE_ARGS beat Stoker's own `setting`."""
        value = setting if setting and not self._in_args(flag) else self.value(flag)
        self._variables.pop(flag, None)
        self._args.take(f"--{flag}")
        return value

    def insist(self, flag: str, *values: object) -> list[str]:
        """A flag that follows from one of Stoker's settings, and so gives way to ENGINE_ARGS alone."""
        self._variables.pop(flag, None)
        return [] if self._in_args(flag) else [f"--{flag}", *map(str, values)]

    def default(self, flag: str, *values: object) -> list[str]:
        """A flag that Stoker chooses, unless the user has chosen anywhere."""
        return [] if self.has(flag) else [f"--{flag}", *map(str, values)]

    def words(self) -> list[str]:
        config = ["--config", self._file] if self._file else []
        return [*config, *(word for words in self._variables.values() for word in words), *self._args.words]


def _spellings(flag: str) -> list[str]:
    return [f"--{flag}", f"--no-{flag}", *_SHORT.get(flag, "").split()]


def _read_config(path: str) -> dict[str, Any]:
    """vLLM reads the file again itself, so what it would not take is refused here, without the wait."""
    import yaml  # type: ignore[import-untyped, unused-ignore]

    def refuse(reason: str) -> ConfigError:
        return ConfigError(f"Cannot use {path} (VLLM_CONFIG_FILE, or --config): {reason}.")

    try:
        config = yaml.safe_load(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise refuse(str(error.strerror).lower()) from None
    except (UnicodeDecodeError, yaml.reader.ReaderError):
        raise refuse("it is not UTF-8 text. Save it as UTF-8") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise refuse(f"line {mark.line + 1} is not valid YAML" if mark else "it is not valid YAML") from None
    if not isinstance(config, dict) or not path.endswith((".yaml", ".yml")):
        raise refuse("it must be a .yaml file with a `flag: value` on each line")
    return {str(key).replace("_", "-"): value for key, value in config.items()}
