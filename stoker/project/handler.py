"""Finds and imports the handler that a command runs."""

import importlib
import importlib.util
import sys
from pathlib import Path

from stoker.jobs import Handler
from utils.errors import ConfigError
from utils.settings import environ

DEFAULT_FILE = "handler.py"
STOKERS_PACKAGES = ("engine", "stoker", "utils")


def load_handler(path: Path | None) -> Handler:
    """`handler` from the named file, else from ./handler.py, else Stoker's own."""
    environ.export_files()  # it may read its own variables as it is imported
    if path is None and not Path(DEFAULT_FILE).is_file():
        own: Handler = importlib.import_module("handler").handler
        return own
    path = (path or Path(DEFAULT_FILE)).absolute()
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
        if isinstance(error, ImportError | AttributeError):
            refuse_clash(path.parent)
        advice = ""
        if isinstance(error, ModuleNotFoundError):
            advice = ". List its package in requirements.txt, and on this machine install that beside Stoker."
        raise ConfigError(f"{path} failed to load: {type(error).__name__}: {error}{advice}") from error
    found: Handler | None = getattr(module, "handler", None)
    if found is None or not callable(found):
        raise ConfigError(f"{path} defines no `handler(job)`.")
    return found


def is_checkout(folder: Path) -> bool:
    """Whether this is a copy of Stoker's own repository."""
    return (folder / "stoker/entry.py").is_file() and (folder / "engine/core.py").is_file()


def refuse_clash(folder: Path) -> None:
    """A module that is named like one of Stoker's packages can never be imported."""
    for name in () if is_checkout(folder) else STOKERS_PACKAGES:
        if (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py")):
            own = f"{name}.py" if (folder / f"{name}.py").is_file() else f"{name}/"
            raise ConfigError(
                f"The project's {own} clashes with Stoker's own package `{name}`. "
                f"Rename it, such as to my_{own}, and change its imports."
            )
