"""Prints vLLM's version, plugins or flags, or imports it and waits to serve.

vLLM's own Python runs this, so it imports none of Stoker.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import runpy
import sys
from typing import Any

MARK = "stoker-probe:"


def version() -> str:
    """Read from the package's file, since importing vLLM takes many seconds."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        sys.exit("it has no vLLM")
    return str(runpy.run_path(os.path.join(os.path.dirname(spec.origin), "_version.py"))["__version__"])


def plugins() -> list[str]:
    return [point.value for point in importlib.metadata.entry_points(group="vllm.general_plugins")]


def flags() -> dict[str, str]:
    platform = importlib.import_module("vllm.platforms").current_platform
    # The parser builds a default configuration, which fails where no device is found, as in an image build.
    platform.device_type = platform.device_type or "cpu"
    homes = (f"vllm.entrypoints.{package}.cli_args" for package in ("common", "launchers", "openai"))
    make = _import_from_any("make_arg_parser", *homes)
    parser = _import_from_any("FlexibleArgumentParser", "vllm.utils.argparse_utils", "vllm.utils")
    found: dict[str, str] = {}
    for action in make(parser())._actions:
        names = [flag[2:] for flag in action.option_strings if flag.startswith("--")]
        negations = [f"no-{name}" for name in names]
        found |= {name: _kind(action) for name in names if name not in negations}
    return found


def _import_from_any(name: str, module: str, *older: str) -> Any:
    """vLLM moves its names between versions, so `name` is looked for in each module, newest first."""
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not (older and module.startswith(error.name or "?")):
            raise
        found = None
    return found or _import_from_any(name, *older)


def _kind(action: argparse.Action) -> str:
    if isinstance(action, argparse.BooleanOptionalAction):
        return "pair"
    if action.nargs == 0:
        return "switch"
    return "list" if action.nargs in ("+", "*") else "value"


def serve(module: str = "", script: str = "") -> None:
    """Import what takes longest, then run vLLM with the arguments and variables that come on stdin."""
    if script and sys.path[0] == "":  # a script would not see the working folder's modules
        del sys.path[0]
    with contextlib.suppress(Exception):  # running vLLM below raises it again
        importlib.import_module("vllm.entrypoints.openai.api_server")
    line = sys.stdin.readline()
    if not line:
        return
    arguments, env = json.loads(line)
    os.environ.update(env)
    sys.argv = [script, *arguments]
    sys.modules.pop(module, None)
    if module:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__" and sys.argv[1] == "serve":
    serve(**json.loads(sys.argv[2]))
elif __name__ == "__main__":
    print(MARK + json.dumps({"flags": flags, "version": version, "plugins": plugins}[sys.argv[1]]()))
