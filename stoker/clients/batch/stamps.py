"""The `batch` field of a line of results or jobs, which says what run and request the line belongs to."""

import codecs
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from stoker.clients import codec
from stoker.clients.errors import ClientError

VERSION = 1

UNKNOWN_CHANGE = (
    "an earlier release wrote it, and did not record which: "
    "compare --template, --schema, --choices, --system, --chat and the sampling options"
)

_IMPLY_CHAT = {"schema", "choices", "system"}
_FIELDS_OF_ANY_STAMP = {"input", "parameters", "model"}


class RequestKey(NamedTuple):
    """A row's request, as a line records it."""

    request: str  # a hash of it, without the run's limit on tokens
    max_tokens: int | None  # that limit


@dataclass
class Stamp:
    """What must be the same for two runs to share a results file."""

    input: str  # a hash of the input's bytes
    parameters: str  # a hash of the options that shape requests
    settings: str  # as `parameters`, without --max-tokens
    file: str  # the input's name, and the sheet if one was picked
    options: dict[str, str]  # a hash of each option in `settings`
    model: str | None = None  # None until the server or an earlier line has named it
    weights: str | None = None  # what a project loaded for that name

    def for_row(self, row: int, key: RequestKey) -> dict[str, Any]:
        return {"version": VERSION, "row": row, **asdict(self), **key._asdict()}

    def adopt(self, stored: dict[str, Any], path: Path) -> None:
        """Refuse a stored stamp of a run with other settings or another model."""
        if stored.get("settings") != self.settings:
            raise refusal(path, f"other parameters ({_changes(stored.get('options'), self.options)})")
        self.adopt_model(stored["model"], path)
        self.weights = self.weights or stored.get("weights")

    def adopt_model(self, stored: str | None, path: Path) -> None:
        """Take the stored model if this run has none yet, and refuse it if it differs."""
        self.model = self.model or stored
        if stored != self.model:
            raise refusal(path, f"another model ({stored}, not {self.model})")


def _changes(before: Any, now: dict[str, str]) -> str:
    if not isinstance(before, dict):
        return UNKNOWN_CHANGE
    changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    if "chat" in changed and _IMPLY_CHAT.intersection(changed):
        changed.remove("chat")

    def how(name: str) -> str:
        if name not in before:
            return "is new"
        return "has changed" if name in now else "is now left out"

    return ", ".join(f"--{name} {how(name)}" for name in changed) or UNKNOWN_CHANGE


def jobs_file(results: Path) -> Path:
    return results.with_name(f"{results.name}.jobs")


def refusal(path: Path, difference: str) -> ClientError:
    """`path` is the results file, or its file of jobs or of spare answers."""
    results = path.with_suffix("") if path.suffix in (".jobs", ".spare") else path
    table = [results.with_suffix("")] if results.suffix == ".results" else []
    files = [str(one) for one in (*table, results, jobs_file(results)) if one.exists()]
    return ClientError(
        f"{path} belongs to a run with {difference}. To resume it, undo that change. "
        f"To start again, choose another --output, or delete {' and '.join(files) or path}."
    )


def stamped_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's offset and value."""
    if path.exists():
        with path.open("rb") as file:
            for offset, _, value in lines_in(file, path):
                yield offset, value


def lines_in(file: IO[bytes], path: Path) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
    """Each line's offset, bytes and value. A last line that a kill cut short is passed over."""
    file.seek(0)
    end = 0
    for number, raw in enumerate(file, 1):
        end += len(raw)
        raw = raw.removeprefix(codecs.BOM_UTF8)
        if not raw.strip(b" \t\r\n\0"):
            continue
        try:
            value = codec.loads(raw)
        except ValueError:
            is_cut_short = not raw.endswith(b"\n") and b'{"id":'.startswith(raw[:6])
            if is_cut_short:
                return
            value = None
        _check_stamp(value, path, number)
        yield end - len(raw), raw, value


def _check_stamp(value: Any, path: Path, number: int) -> None:
    stamp = value.get("batch") if isinstance(value, dict) else None
    if not isinstance(stamp, dict):
        stamp = {}
    version = stamp.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ClientError(f"{path} has format version {version}, which takes a newer Stoker.")
    row = stamp.get("row")
    if not (isinstance(row, int) and row >= 0 and stamp.keys() >= _FIELDS_OF_ANY_STAMP):
        raise ClientError(
            f"{path}, line {number}, is not a line that `stoker batch` wrote: "
            "remove it, or choose another --output."
        )
