"""Where in a conversation a picture stands, which decides what happens if it cannot be read."""

from typing import Any

from engine.pipeline.pictures.places import Path
from utils.routes import EMBEDDINGS, RESPONSES

_SYSTEM = ("system", "developer")


class History:
    def __init__(self, route: str, body: dict[str, Any]) -> None:
        self._field = "input" if route == RESPONSES else "messages"
        given = body.get(self._field) if route != EMBEDDINGS else None
        turns = [turn if isinstance(turn, dict) else {} for turn in given] if isinstance(given, list) else []
        spoken = [index for index, turn in enumerate(turns) if turn.get("role") not in _SYSTEM]
        if spoken and turns[spoken[-1]].get("role") == "assistant":
            spoken.pop()  # the beginning of the answer that is asked for
        self._turns = turns
        self._latest = spoken[-1] if spoken else -1
        self._last_answer = max((index for index in spoken if _is_the_models(turns[index])), default=-1)

    def is_answered(self, part: Path) -> bool:
        """Whether the model has spoken since this part."""
        index = self._turn_of(part)
        return index is not None and index <= self._last_answer

    def takes_a_note(self, part: Path) -> bool:
        """Whether a note may replace the part: it is in an earlier turn, or in a tool's result.

        A client sends those again with every request, so it could never get past a refusal.
        """
        index = self._turn_of(part)
        if index is None or len(part) < 4 or part[-2] not in ("content", "output", "images"):
            return False
        turn = self._turns[index]
        if index != self._latest or turn.get("role") != "user":
            return True
        block = turn["content"][part[3]] if part[2] == "content" and isinstance(part[3], int) else {}
        return isinstance(block, dict) and block.get("type") == "tool_result"

    def _turn_of(self, part: Path) -> int | None:
        is_in_a_turn = self._turns and part[0] == self._field and len(part) > 1
        return int(part[1]) if is_in_a_turn else None


def _is_the_models(turn: dict[str, Any]) -> bool:
    return turn.get("role") == "assistant" or str(turn.get("type")).endswith("_call")
