"""The Python packages that a project's worker installs beside Stoker's own."""

import ast
import importlib.metadata
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from stoker.project.files import REQUIREMENTS
from stoker.project.handler import DEFAULT_FILE, STOKERS_PACKAGES
from utils import text
from utils.errors import ConfigError

CONTAINER = Path(__file__).with_name("container")


def imports_in(folder: Path, names: Iterable[str]) -> set[str]:
    """The modules that these files import, by their dotted names."""
    modules: set[str] = set()
    for name in names:
        for node in ast.walk(_parsed(folder, name)) if name.endswith(".py") else ():
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.update(f"{node.module}.{alias.name}" for alias in node.names)
    return modules


def _parsed(folder: Path, name: str) -> ast.AST:
    try:
        return ast.parse((folder / name).read_bytes(), name)
    except (SyntaxError, ValueError) as error:
        if name == DEFAULT_FILE:
            raise ConfigError(f"{name} is not valid Python: {error}.") from None
        return ast.Module([], [])  # the worker may never import it


def own_requirements(folder: Path, names: Iterable[str]) -> list[str]:
    """The lines of the project's requirements.txt that ask for something."""
    if REQUIREMENTS not in names:
        return []
    lines = text.decode_unicode((folder / REQUIREMENTS).read_bytes(), REQUIREMENTS).splitlines()
    return [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]


def left_out_of_a_worker(modules: set[str], own: Iterable[str]) -> list[str]:
    """The pins of what a handler may import because Stoker brings it along, though no worker needs it."""
    tops = {module.partition(".")[0] for module in modules}
    if uses_the_clients(modules):
        tops |= {"openai", "rich"}
    tops -= {*sys.stdlib_module_names, *STOKERS_PACKAGES}
    providers = importlib.metadata.packages_distributions() if tops else {}  # which takes up to a second
    wanted = {_package(name) for top in tops for name in providers.get(top, ())}
    # A worker has the SDK, but not all that `import runpod` needs.
    installed = {_package(pin) for pin in _pins("worker-requirements.txt")} - {"runpod"}
    wanted -= installed | set(map(_package, own))
    return [pin for pin in _pins(REQUIREMENTS) if _package(pin) in wanted]


def uses_the_clients(modules: Iterable[str]) -> bool:
    return any(module.startswith("stoker.clients") for module in modules)


def _pins(name: str) -> list[str]:
    return (CONTAINER / name).read_text().splitlines()


def _package(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement, maxsplit=1)[0]).lower()
