"""Libraries that only some files need."""

import importlib
from typing import Any

from stoker.clients.errors import ClientError


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ClientError(
            f"{purpose} needs {package}: install Stoker's `tables` extra, or `pip install {package}`."
        ) from None
