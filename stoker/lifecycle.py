"""What every way in does first: read the settings, find the handler, run an event loop."""

import asyncio
import importlib
import importlib.util
import logging
import signal
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from stoker.dialects import settings as dialect_settings
from stoker.jobs import Handler
from utils import logs
from utils.errors import ConfigError
from utils.settings import Settings, environ, other_workers

T = TypeVar("T")


def prepare() -> Settings:
    """Export .env, check the settings and start logging."""
    logs.configure("info")
    environ.export_dotenv()
    settings = Settings.load()
    dialect_settings.current()
    logs.configure(settings.log_level)
    for notice in other_workers.notices(environ.environment(), settings.engine):
        logging.getLogger("stoker.settings").warning("%s", notice)
    return settings


def load_handler(path: Path | None) -> Handler:
    """`handler` from the named file, else from ./handler.py, else Stoker's own."""
    if path is None and not Path("handler.py").is_file():
        own: Handler = importlib.import_module("handler").handler
        return own
    path = (path or Path("handler.py")).absolute()
    spec = importlib.util.spec_from_file_location("handler", path)
    if spec is None or spec.loader is None:
        raise ConfigError(f"{path} is not a Python file.")
    module = sys.modules["handler"] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # last, so that its neighbours import but cannot hide Stoker's `utils`
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ConfigError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    found: Handler | None = getattr(module, "handler", None)
    if found is None or not callable(found):
        raise ConfigError(f"{path} defines no `handler(job)`.")
    return found


def run(main: Coroutine[Any, Any, T]) -> T:
    import uvloop

    return uvloop.run(main)


def on_signals(callback: Callable[[], object]) -> None:
    """Call back on each SIGTERM or SIGINT, in place of dying."""
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, callback)
