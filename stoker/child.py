"""Starting one of Stoker's modules in a child Python. It imports no `utils`, so the clients can use it."""

import sys
from pathlib import Path


def python_command(module: str, *arguments: str) -> list[str]:
    """Calls `main` in one of Stoker's modules. With `-m`, a project's own `utils` would hide Stoker's."""
    root = str(Path(__file__).parents[1])
    path = f"import sys; sys.path[:] = [{root!r}, *filter(None, sys.path)]"
    return [sys.executable, "-c", f"{path}; from {module} import main; main()", *arguments]
