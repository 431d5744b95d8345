"""Finds and imports the handler that a command runs."""

import importlib
import importlib.util
import sys
from pathlib import Path

from stoker.jobs import Handler
from utils.errors import ConfigError


def load_handler(path: Path | None) -> Handler:
    """`handler` from the named file, else from ./handler.py, else Stoker's own."""
    if path is None and not Path("handler.py").is_file():
        own: Handler = importlib.import_module("handler").handler
        return own
    path = (path or Path("handler.py")).absolute()
    spec = importlib.util.spec_from_file_location("handler", path)
    if spec is None or spec.loader is None:
        raise ConfigError(f"{path} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    sys.modules["handler"] = module
    # The handler's folder comes last, so that its modules can be imported but cannot hide Stoker's `utils`.
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    found: Handler | None = getattr(module, "handler", None)
    if found is None or not callable(found):
        raise ConfigError(f"{path} defines no `handler(job)`.")
    return found
