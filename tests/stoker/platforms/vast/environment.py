"""The Python 3.10 environment that Vast's start script makes, kept in the cache between runs."""

import hashlib
import os
import shutil
import subprocess
import sys

from filelock import FileLock

from engine.models.install import ensure_program
from stoker.platforms.vast.sdk import TESTED
from tests.support.models import CACHE
from tests.support.worker import ROOT

REQUIREMENTS = ROOT / "requirements.txt"


def uv(*words):
    env = {**os.environ, "UV_SYSTEM_CERTS": "1", "UV_PYTHON_DOWNLOADS": "never"}
    done = subprocess.run(
        [sys.executable, "-m", "uv", *map(str, words)], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(python):
    return set(uv("pip", "freeze", "--python", python).split())


def prepared():
    """Its interpreter, and what was installed in it before the SDK came."""
    digest = hashlib.sha256(REQUIREMENTS.read_bytes() + TESTED.encode()).hexdigest()[:16]
    home = CACHE / "programs" / f"vast-env-{digest}"
    python, record = home / "bin" / "python", home / "before-vastai.txt"
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{home}.lock"):
        if not (record.exists() and python.exists()):
            shutil.rmtree(home, ignore_errors=True)
            uv("venv", "--python", ensure_program("python 3.10.*", "python3.10", CACHE, cuda=False), home)
            uv("pip", "install", "--python", python, "--requirements", REQUIREMENTS)
            before = installed(python)
            uv("pip", "install", "--python", python, f"vastai=={TESTED}")
            record.write_text("\n".join(sorted(before)))
    return python, set(record.read_text().split())


def clone(folder):
    """The files of a checkout that a worker runs on, with no trace of an installation."""
    for package in ("engine", "stoker", "utils"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("handler.py", "worker.py"):
        shutil.copy(ROOT / name, folder)
    return folder
