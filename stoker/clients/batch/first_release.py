"""Resuming the results and jobs that the first release of `stoker batch` stored.

Its lines do not say which request they answer, only the number of their row. So they hold only for the very
same input and options, and that input has to be cut into the same rows as it was then.
"""

import contextlib
from pathlib import Path
from typing import Any

from stoker.clients.batch.stamps import UNKNOWN_CHANGE, Stamp, jobs_file, refusal, stamped_lines
from stoker.clients.errors import ClientError
from stoker.clients.inputs.headers import Header, first_matches, top_lines
from stoker.clients.inputs.text_file import TextFile


def wrote(stored: dict[str, Any]) -> bool:
    """Whether a line's stamp is of the first release."""
    return "request" not in stored


def adopt(stamp: Stamp, stored: dict[str, Any], path: Path) -> None:
    """As `Stamp.adopt`, for a stamp of the first release."""
    if stored["input"] != stamp.input:
        raise refusal(path, "another input file")
    if stored["parameters"] != stamp.parameters:
        raise refusal(path, f"other parameters ({UNKNOWN_CHANGE})")
    stamp.adopt_model(stored["model"], path)


def has_lines_in(results: Path) -> bool:
    """Whether the results, or their file of jobs, have an answer or a job of the first release."""
    with contextlib.suppress(ClientError, OSError):  # the run reports a file that is not one of results
        for path in filter(Path.is_file, (results, jobs_file(results))):
            if any(wrote(line["batch"]) and "error" not in line for _, line in stamped_lines(path)):
                return True
    return False


def is_results_file(output: Path) -> bool:
    """The first release wrote a results file under any name, even that of a table."""
    with contextlib.suppress(ClientError):
        return jobs_file(output).exists() or any(stamped_lines(output))
    return False


class FirstReleaseTextFile(TextFile):
    """Finds the header that the first release found, and so gives each row the number that it had."""

    def _top_lines(self) -> list[Header]:
        return top_lines(self._rewound(), most_lines=1)

    def _header(self) -> Header | None:
        first, following = first_matches(self._top_lines(), self._reading.wanted)
        if not first:
            return None
        return following.header if following and following.rank < first.rank else first.header

    def _check_header(self, header: Header) -> None:
        """It refused no header."""

    def _may_be_table(self, header: Header) -> bool:
        return True
