"""Refuses a field in another spelling, such as `maxTokens`, which would be ignored like any unknown key."""

from collections.abc import Iterable

from utils.errors import InvalidRequest


class Spelling:
    """Knows some field names by their letters alone."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_letters = {_letters(name): name for name in names}

    def check(self, given: Iterable[object]) -> None:
        for name in map(str, given):
            meant = self._by_letters.get(_letters(name), name)
            if meant != name:
                raise InvalidRequest(f"`{name}` is not accepted: write it as `{meant}`.", param=name)


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
