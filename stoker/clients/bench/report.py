"""The JSON report, a stored format that docs/bench.md describes."""

import os
from pathlib import Path
from typing import Any

from stoker.clients import codec
from stoker.clients.bench.metrics import Record
from stoker.clients.errors import ClientError
from stoker.clients.files import replacing

FORMAT = "stoker-bench"
VERSION = 1


def save_report(report: Record, path: Path) -> None:
    with replacing(path) as file:
        file.write(codec.line(report))


def load_report(path: str | os.PathLike[str]) -> Record:
    """Open a report that this or any earlier release wrote."""
    try:
        report: Any = codec.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise ClientError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        report = None
    is_report = isinstance(report, dict) and report.get("format") == FORMAT
    if not (is_report and isinstance(report.get("version"), int)):
        raise ClientError(f"{path} is not a report of `stoker bench`.")
    if report["version"] > VERSION:
        raise ClientError(f"{path} has format version {report['version']}, which takes a newer Stoker.")
    return dict(report)
