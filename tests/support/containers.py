"""The workers behind the stand-in for RunPod's API. Each release has a `stoker dev` with one container."""

import contextlib
import json
import os
import re
import shlex
import site
import subprocess
import sys
import time
from pathlib import Path

import psutil

from stoker.project.bundle import ROOT
from tests.support.net import free_port
from tests.support.worker import HANDLER, STOKER, Child

_EXITED = "host: worker exited with exit code"


def in_a_folder(endpoint, names, folder):
    """The shell command that runs an endpoint's entry point with no container: `folder` stands for its disk.

    An engine's image counts as having Stoker's packages installed. tests/system/image runs the installation.
    """
    if not endpoint.get("entrypoint"):
        return f"cd {shlex.quote(str(folder))} && {shlex.join(HANDLER)}"
    programs = folder / "programs"
    programs.mkdir()
    (programs / "tini").write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    (programs / "tini").chmod(0o755)
    if endpoint["cmd"][0] == "install":
        _pretend_to_have_installed(folder, endpoint["cmd"][1], programs / "tini")
    else:
        (folder / "venv").symlink_to(sys.prefix)
        (folder / "installed").write_bytes(b"")
    command = shlex.join([*endpoint["entrypoint"], *endpoint["cmd"]]).replace(ROOT, str(folder))
    return f'PATH="$PATH:{programs}" {command}'


def _pretend_to_have_installed(root, key, tini):
    """Stoker's code is not among the packages, so it can only come from what has travelled."""
    venv = root / "runtime/venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    [packages] = venv.glob("lib/python*/site-packages")
    (packages / "stoker.pth").write_text("\n".join([str(root / "code"), *site.getsitepackages()]))
    (root / "runtime/system/usr/bin").mkdir(parents=True)
    (root / "runtime/system/usr/bin/tini").symlink_to(tini)
    (root / "installed").write_text(key)


class Release:
    """The queue and the one worker of an endpoint, as it was when this was made."""

    def __init__(self, endpoint, env, folder, command, image_env):
        """`env` has its secrets filled in. `command(endpoint, names, folder)` starts the container."""
        self.container = container_of(endpoint)
        if endpoint["type"] == "LOAD_BALANCER":
            port = str(free_port())
            env = {**env, "HOST": "127.0.0.1", "PORT": port, "PORT_HEALTH": port}
            self.http_address = f"127.0.0.1:{port}"
        lines = [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
        # A container that has ended stays listed, as on RunPod.
        lines += [command(endpoint, list(env), folder), f'echo "{_EXITED} $?"', "sleep 600"]
        script = folder / "container.sh"
        script.write_text("\n".join(lines), encoding="utf-8")
        dev = [*STOKER, "dev", "--port", "0", "--command", shlex.join(["sh", str(script)])]
        # A worker inherits nothing that a test has since set for the user.
        self.dev = Child(dev, dict.fromkeys(os.environ) | image_env, folder)
        deadline = time.monotonic() + 120
        while not (
            opened := re.search(r"open at http://(\S+)\. .*Worker (\S+) started", self.dev.log(), re.S)
        ):
            assert self.dev.process.poll() is None and time.monotonic() < deadline, self.dev.log()
            time.sleep(0.01)
        self.queue_address, self.worker = opened.groups()

    def close(self):
        """A container run by chroot has no process namespace, so its programs would outlive it."""
        with self.dev, contextlib.suppress(psutil.NoSuchProcess):
            for process in self.dev.descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def as_worker(self, *, is_stale):
        status = "UNHEALTHY" if _EXITED in self.dev.log() else "IDLE"
        return {"id": self.worker, "status": status, "gpuCount": 1, "isStale": is_stale}

    def events(self):
        """Its log. Each moment has two lines, so a reader that resumes is sent some of them again."""
        for number, line in enumerate(self.dev.log().split("\n")[:-1]):
            source = "system" if line.startswith(_EXITED) else "container"
            yield {"source": source, "line": line, "ts": f"2026-01-01T00:00:00.{number // 2:06}Z"}


def container_of(endpoint):
    return json.dumps([endpoint.get(key) for key in ("image", "entrypoint", "cmd", "env", "mounts")])


def running(words):
    """In place of `in_a_folder`: any program as the container."""
    return lambda endpoint, names, folder: shlex.join(map(str, words))


def new_folder(parent):
    number = len(list(Path(parent).glob("container-*")))
    (folder := Path(parent) / f"container-{number}").mkdir()
    return folder
