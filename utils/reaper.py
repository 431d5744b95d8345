"""Ends children's process groups and removes folders, even when this process is killed with SIGKILL."""

import os
import subprocess
from collections.abc import Callable

# The shell waits on a pipe that only this process can write to, so the pipe ends when this process does.
# PR_SET_PDEATHSIG would reach one child on Linux only; engines have children of their own.
_WAIT = 'trap "" INT TERM HUP; read -r _'
_pipes: set[int] = set()


def watch(pid: int) -> Callable[[], None]:
    """Kill `pid` and the group it leads if this process dies. The returned function calls that off."""
    return _at_death('kill -s KILL -- "-$1" "$1"', str(pid))


def remove_at_death(folder: str) -> Callable[[], None]:
    # The second try is for what an engine wrote before its own guard had killed it.
    return _at_death('rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }', folder)


def _at_death(command: str, argument: str) -> Callable[[], None]:
    read_end, write_end = os.pipe()
    guard = subprocess.Popen(
        ["/bin/sh", "-c", f"{_WAIT} || {command}", "stoker-reaper", argument],
        stdin=read_end,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    os.close(read_end)
    _pipes.add(write_end)

    def release() -> None:
        if guard.returncode is None:
            guard.kill()
            guard.wait()
            _pipes.discard(write_end)
            os.close(write_end)

    return release


def signal_group(pid: int, number: int) -> bool:
    """Signal the group that `pid` leads. False if nothing of the group is left."""
    try:
        os.killpg(pid, number)
    except (ProcessLookupError, PermissionError):  # macOS refuses a group that holds only zombies
        return False
    return True


def ending(code: int) -> str:
    return f"was killed by signal {-code} (exit code {code})" if code < 0 else f"exited with code {code}"


def _close_in_child() -> None:
    while _pipes:
        os.close(_pipes.pop())


os.register_at_fork(after_in_child=_close_in_child)
