"""The ways in which an engine is lost, and how much each says against the request that it was running."""

import signal

from utils import reaper
from utils.errors import EngineDied, EngineUnavailable, StokerError

_STOP_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Hang(EngineUnavailable):
    """The engine runs, and does no work."""


class Exited(EngineUnavailable):
    def __init__(self, code: int, *, lacked_memory: bool) -> None:
        """`lacked_memory`: the kernel has killed a process for memory while the engine was watched."""
        super().__init__(f"The engine {reaper.ending(code)}.")
        self.code = code
        signal_number = -code if code < 0 else code - 128  # as a shell reports its child's signal
        self.is_from_outside = signal_number in _STOP_SIGNALS and not lacked_memory


def blames_nobody(loss: StokerError) -> bool:
    return isinstance(loss, Exited) and loss.is_from_outside


def losses_to_blame(loss: StokerError) -> int:
    """How many losses of this kind make a request the culprit. The last must come while it runs alone."""
    # These may come from outside too, but do not show it: a server exits with 0 on SIGTERM, and does not
    # say what ended the process that runs its model.
    may_be_from_outside = isinstance(loss, EngineDied) or (isinstance(loss, Exited) and loss.code == 0)
    return 3 if may_be_from_outside else 2
