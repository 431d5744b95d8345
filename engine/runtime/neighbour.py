"""Importing this makes sure that `utils` is Stoker's. A script's own folder comes first on Python's path."""

import importlib.util
from pathlib import Path

_found = importlib.util.find_spec("utils")
if (
    _found
    and _found.origin
    and Path(_found.origin).resolve().parents[1] != Path(__file__).resolve().parents[2]
):
    raise SystemExit(
        f"Error: {_found.origin} clashes with Stoker's own package `utils`. "
        "Rename it, such as to my_utils, and change its imports."
    )
