"""Private folders on the local disk, which are deleted when this process ends, however it ends.

Anything may empty the temporary folder meanwhile, so what is kept here must be replaceable.
"""

import atexit
import errno
import functools
import os
import shutil
import stat
import tempfile
from pathlib import Path

from utils import reaper


@functools.cache
def _root() -> Path:
    root = tempfile.mkdtemp(prefix="stoker-")
    owner = os.getpid()
    release = reaper.remove_at_death(root)

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a fork of it
            shutil.rmtree(root, ignore_errors=True)
            release()

    return Path(root)


def new_folder() -> Path:
    """Raises OSError if no temporary folder can be written."""
    _make_private(_root())
    return Path(tempfile.mkdtemp(dir=_root()))


def restore(folder: Path) -> None:
    """Make a folder from `new_folder` again, if it is gone. Raises OSError unless it is then private."""
    _make_private(folder.parent)
    _make_private(folder)


def holds(path: Path) -> bool:
    """Whether `path` lies in one of these folders. Asking makes none."""
    return _root.cache_info().currsize > 0 and path.is_relative_to(_root())


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.lstat()  # once its name was free, another user may have taken it
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(errno.EACCES, "it is no longer private", str(folder))
