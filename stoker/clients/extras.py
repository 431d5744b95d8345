"""Libraries that only some files need."""

import contextlib
import importlib
from collections.abc import Iterator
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


@contextlib.contextmanager
def reading_with_library(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (ClientError, MemoryError):
        raise
    except Exception as error:  # the libraries raise what their zip, XML and Thrift readers do
        cause = f"{type(error).__name__}: {error}"[:200]
        raise ClientError(f"{name} is not {kind} that can be read ({cause}): save it as CSV.") from None
