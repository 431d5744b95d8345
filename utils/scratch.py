"""A private folder on the local disk, which goes when this process does, however it ends."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

from utils import reaper


@functools.cache
def _root() -> Path:
    root, owner = tempfile.mkdtemp(prefix="stoker-"), os.getpid()
    release = reaper.remove_at_death(root)

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a fork of it
            shutil.rmtree(root, ignore_errors=True)
            release()

    return Path(root)


def new_folder() -> Path:
    """Raises OSError if no temporary folder can be written."""
    return Path(tempfile.mkdtemp(dir=_root()))
