"""The table in docs/engines.md, and the check that stands behind each of its rows."""

from collections.abc import Callable
from typing import NamedTuple

from tests.support.worker import ROOT

PAGE = ROOT / "docs" / "engines.md"


class Feature(NamedTuple):
    check: Callable
    name: str | None  # what a refusal must name
    setup: str


FEATURES = {}


def feature(row, name=None, setup="plain"):
    def register(check):
        FEATURES[row] = Feature(check, name, setup)
        return check

    return register


def documented():
    """Row -> engine -> the first word of its cell."""
    lines = PAGE.read_text().partition("\n| Feature |")[2].partition("\n\n")[0].splitlines()
    head, _, *rows = ([cell.strip() for cell in line.strip(" |").split("|")] for line in lines)
    engines = [name.split()[0].lower() for name in head]
    return {
        row: {engine: cell.split()[0].rstrip(",:") for engine, cell in zip(engines, cells, strict=True)}
        for row, *cells in rows
    }
