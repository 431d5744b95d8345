"""What an endpoint remembers of its deploys, and how that decides between a wanted value and a live one."""

import base64
import contextlib
import dataclasses
import datetime
import json
import zlib
from collections.abc import Callable, Collection
from typing import Any

from stoker.deploy import state
from stoker.deploy.api import Json
from stoker.deploy.state import MARK, State

_NOTHING = state.digest(None)
# A rollback leaves these as they are. It takes back the rest: the earlier model may need its GPU or volume.
_NOT_OF_A_RELEASE = ("min_workers", "max_workers", "idle_timeout", "scaling", "timeout", "ports")


@dataclasses.dataclass
class Record:
    """It lies in the variable MARK, so it changes in the same request as the endpoint."""

    # For each field or variable, two digests: what the user had written down, and what Stoker last set.
    sources: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    deployed_at: str = ""
    previous: Json | None = None  # how the release before this one differs from it
    stopped: Json | None = None  # its limits on workers, from before a failed test stopped it

    @classmethod
    def of(cls, live: State | None) -> "Record":
        """Empty for a new endpoint, and for one whose mark holds no record."""
        with contextlib.suppress(ValueError, TypeError, KeyError, zlib.error):
            return cls(**json.loads(zlib.decompress(base64.b64decode((live or {})["env"][MARK]))))
        return cls()

    def put_in(self, wanted: State, live: State | None = None) -> State:
        """It is encoded, or RunPod would fill in the placeholders of secrets that it names."""
        if live and self == Record.of(live):
            text = live["env"][MARK]
        else:
            text = base64.b64encode(zlib.compress(json.dumps(dataclasses.asdict(self)).encode())).decode()
        return wanted | {"env": {**dict(sorted(state.variables(wanted).items())), MARK: text}}


def following(live: State | None, wanted: State, sources: dict[str, list[str]]) -> State:
    """`wanted` with its record. If it is a new release, the live one becomes the previous."""
    before = Record.of(live)
    record = Record(sources, before.deployed_at, before.previous)
    if live is None or state.release(live) != state.release(wanted):
        record.deployed_at = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
        has_failed = live and before.stopped and not live["max_workers"]  # that is none to go back to
        if live and not has_failed:
            record.previous = _way_back(live, wanted, before)
    return record.put_in(wanted, live)


def _way_back(live: State, wanted: State, before: Record) -> Json:
    old = state.variables(live)
    return {
        "release": state.release(live),
        "values": {
            key: live[key] for key in state.differing(live, wanted) if key not in ("env", *_NOT_OF_A_RELEASE)
        },
        "variables": {name: old.get(name) for name in sorted(state.changed_variables(live, wanted))},
        "sources": {key: one for key, one in before.sources.items() if key not in _NOT_OF_A_RELEASE},
    }


def previous_release(live: State) -> State | None:
    """The endpoint with that release, and otherwise as it is."""
    record = Record.of(live)
    previous = record.previous
    if previous is None:
        return None
    env = state.variables(live) | previous["variables"]
    back = live | previous["values"] | {"env": {name: text for name, text in env.items() if text is not None}}
    unchanged = {key: one for key, one in record.sources.items() if key in _NOT_OF_A_RELEASE}
    return following(live, back, previous["sources"] | unchanged)


def stopped(live: State) -> State:
    limits = {key: live[key] for key in ("min_workers", "max_workers")}
    return dataclasses.replace(Record.of(live), stopped=limits).put_in(live | dict.fromkeys(limits, 0))


def key_of(variable: str) -> str:
    """Keeps a variable apart from a field of the same name."""
    return f"${variable}"


class Merge:
    """Settles the values of one deploy, one after the other.

    A flag always wins. So does a value that the user has written down or changed since the last deploy.
    Otherwise a live value stays if it is not the one that Stoker last set: a flag or the console gave it.
    """

    def __init__(self, live: State | None, unset: Collection[str]) -> None:
        """A key in `unset` goes back to what is written down, or else to its default."""
        record = Record.of(live)
        self._before = record.sources
        self._live = live and live | {key_of(name): text for name, text in state.variables(live).items()}
        self._unset = set(unset)
        if self._live and not self._live["max_workers"]:  # a deploy starts a stopped endpoint again
            self._live |= record.stopped or {}
            self._unset |= set() if record.stopped else {"max_workers"}
        self.sources: dict[str, list[str]] = {}
        self.kept: list[str] = []  # the keys whose live value stays, against what is written down

    def settle(self, key: str, flag: Any, written: Any, value_for: Callable[[Any], Any]) -> Any:
        """`value_for` turns a flag or a written value into RunPod's form, and None into the default."""
        was_written, was_set = self._before.get(key, (_NOTHING, _NOTHING))
        is_edited = written is not None and state.digest(written) != was_written
        if flag is not None:
            value = value_for(flag)
        elif self._live and not is_edited and key not in self._unset and self._differs(key, was_set):
            value = self._live.get(key)
            if written is not None:
                self.kept.append(key.removeprefix("$"))
        else:
            value = value_for(written)
            was_set = state.digest(value)
        self.sources[key] = [state.digest(written), was_set]
        if self.sources[key] == [_NOTHING, _NOTHING]:
            del self.sources[key]
        return value

    def was_set_by_stoker(self, key: str, value: Any) -> bool:
        """For a key that is settled: False if its value comes from a flag or the console."""
        return key in self.sources and self.sources[key][1] == state.digest(value)

    def noted(self, key: str) -> str | None:
        """The digest that the last deploy has left under this key."""
        return self._before[key][0] if key in self._before and key not in self._unset else None

    def note(self, key: str, digest: str) -> None:
        self.sources[key] = [digest, _NOTHING]

    def _differs(self, key: str, was_set: str) -> bool:
        return self._live is not None and state.digest(self._live.get(key)) != was_set
