"""With this folder on PYTHONPATH, the folder that OBJECT_STORAGE names behaves as a mounted bucket does.

OBJECT_STORAGE_FAULTS lists some of the faults below. Python loads this file in each process, children too.
"""

import errno
import fcntl
import os
import shutil
import signal

MOUNT = os.environ.get("OBJECT_STORAGE", "")


def _is_mounted(target):
    path = os.readlink(f"/proc/self/fd/{_number(target)}") if _is_open(target) else os.path.abspath(target)
    return path.startswith(MOUNT)


def _is_open(target):
    return isinstance(target, int) or hasattr(target, "fileno")


def _number(target):
    return target if isinstance(target, int) else target.fileno()


def _refuse(*_, **__):
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


def _ignore(*_, **__):
    pass


def _copy_and_delete(source, target):
    shutil.copyfile(source, target)
    os.unlink(source)


def _die_halfway(file):
    os.ftruncate(file, os.fstat(file).st_size // 2)
    os.kill(os.getpid(), signal.SIGKILL)


# The module, the function, which argument is the file, and what happens in its place.
FAULTS = {
    "flock-fails": (fcntl, "flock", 0, _refuse),
    "flock-ignored": (fcntl, "flock", 0, _ignore),
    "link-fails": (os, "link", 1, _refuse),
    "symlink-fails": (os, "symlink", 1, _refuse),
    "chmod-fails": (os, "chmod", 0, _refuse),
    "rename-fails": (os, "replace", 1, _refuse),
    "rename-copies": (os, "replace", 1, _copy_and_delete),
    "killed-in-a-write": (os, "fsync", 0, _die_halfway),
}


def faulty(fault):
    """The module, the function's name, and its replacement."""
    module, name, position, instead = FAULTS[fault]
    real = getattr(module, name)

    def call(*arguments, **options):
        chosen = instead if _is_mounted(arguments[position]) else real
        return chosen(*arguments, **options)

    return module, name, call


for _fault in os.environ.get("OBJECT_STORAGE_FAULTS", "").split():
    setattr(*faulty(_fault))
