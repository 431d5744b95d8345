"""Builds and runs images with no container engine and no registry. It needs root."""

import json
import os
import platform
import re
import resource
import shutil
import subprocess
from pathlib import Path

# What the machine needs to reach PyPI, handed on to the build.
_PIP_SETTINGS = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT")
_CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")


def call(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert done.returncode == 0, f"{done.args} exited with {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()


def bootstrap(root):
    """Install the machine's own release into `root` from its own mirror. Returns the variables for pip."""
    release = platform.freedesktop_os_release()
    suite, ubuntu = release["VERSION_CODENAME"], release["ID"] == "ubuntu"
    sources = call("apt-get", "indextargets", "--format", "$(ORIGIN) $(RELEASE) $(REPO_URI)")
    mirror = re.findall(rf"^(?:Debian|Ubuntu) {suite} (https?://\S+)", sources, re.MULTILINE)[:1]
    components = "--components=main,universe" if ubuntu else "--components=main"
    call("debootstrap", "--variant=minbase", "--include=ca-certificates", components, suite, root, *mirror)
    for fetched in (root / "var/cache/apt/archives", root / "var/lib/apt/lists"):  # as public images do
        shutil.rmtree(fetched)
        (fetched / "partial").mkdir(parents=True)
    shutil.copy(_CERTIFICATES, root / "etc/ssl/machine.crt")
    inherited = {name: os.environ[name] for name in _PIP_SETTINGS if name in os.environ}
    return {"PIP_CERT": "/etc/ssl/machine.crt", "SSL_CERT_FILE": "/etc/ssl/machine.crt", **inherited}


def _ulimit(name, kind):
    """Buildah's own limits are more than a machine that is itself a container may grant."""
    most = resource.getrlimit(kind)[1]
    limit = 16384 if most == resource.RLIM_INFINITY else min(most, 16384)
    return f"--ulimit={name}={limit}:{limit}"


def _storage(folder):
    """vfs works anywhere, even inside a container, but copies the whole image at every step."""

    def driver(name):
        return [f"--storage-driver={name}", f"--root={folder / name}", f"--runroot={folder / name}-run"]

    overlay = [*driver("overlay"), "--storage-opt=overlay.skip_mount_home=true"]
    works = subprocess.run(["buildah", *overlay, "info"], capture_output=True).returncode == 0
    return overlay if works else driver("vfs")


class Buildah:
    """Everything it stores lies under `folder`, which `close` leaves with nothing mounted in it."""

    def __init__(self, folder):
        (folder / "tmp").mkdir()
        policy = folder / "policy.json"
        policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
        self._policy = ("--signature-policy", policy)
        # Only Docker's format has a place for HEALTHCHECK.
        variables = ["BUILDAH_ISOLATION=chroot", "BUILDAH_FORMAT=docker", f"TMPDIR={folder / 'tmp'}"]
        self._program = ["env", *variables, "buildah", *_storage(folder)]
        self._limits = [_ulimit("nofile", resource.RLIMIT_NOFILE), _ulimit("nproc", resource.RLIMIT_NPROC)]

    def __call__(self, *arguments):
        return call(*self._program, *arguments)

    def close(self):
        self("rm", "--all")

    def import_folder(self, root, name, *config):
        container = self("from", *self._policy, "scratch")
        self("add", container, root, "/")
        self("config", *config, container)
        self("commit", *self._policy, "--rm", container, name)

    def build(self, context, name, *options):
        # Buildah 1.28 cannot tell which stage an argument's default names.
        options += ("--skip-unused-stages=false",)
        return self("build", *self._policy, *self._limits, "--pull=never", "--tag", name, *options, context)

    def export(self, name, folder):
        """Write what a registry would get: the manifest, the configuration and each layer, uncompressed."""
        self("push", *self._policy, "--disable-compression", name, f"dir:{folder}")

    def container(self, name, *options):
        return self("from", *self._policy, *self._limits, "--pull=never", *options, name)

    def run_command(self, container, command, env):
        """The command line that runs `command` inside, with no entry point before it."""
        variables = [f"--env={name}={value}" for name, value in env.items()]
        return [*self._program, "run", *variables, container, "--", *command]
