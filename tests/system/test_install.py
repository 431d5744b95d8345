"""Stoker installed outside the checkout, with the newest dependencies that it allows."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.contract import assert_same_wire
from tests.support.worker import ROOT, run

pytestmark = pytest.mark.real

UV = [sys.executable, "-m", "uv", "--quiet"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The files that ship, as a git repository of their own."""
    copy = tmp_path_factory.mktemp("source")
    for package in ("stoker", "engine", "utils"):
        shutil.copytree(ROOT / package, copy / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("handler.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    git = [
        "git",
        "-C",
        copy,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=0",
    ]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *step], check=True)
    return copy


def installed(folder, requirement):
    subprocess.run([*UV, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run([*UV, "pip", "install", "--python", folder, requirement], check=True)
    return folder / "bin"


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*UV, "build", "--out-dir", folder / "dist", source], check=True)
    return installed(folder / "venv", next((folder / "dist").glob("*.whl")))


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    return installed(tmp_path_factory.mktemp("git") / "venv", f"git+{source.as_uri()}")


@pytest.mark.parametrize("way", ["from_wheel", pytest.param("from_git", marks=pytest.mark.slow)])
async def test_an_installed_stoker_answers(way, request):
    done = await run([request.getfixturevalue(way) / "stoker", "run", "--chat", "Hi"], {"MAX_MODEL_LEN": 256})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["output"][0]["choices"][0]["message"]["content"]


async def test_a_wheel_has_all_that_a_project_and_its_image_need(from_wheel):
    for words in (["init", "."], ["image"]):
        done = await run([from_wheel / "stoker", *words])
        assert done.returncode == 0, done.stderr
    assert Path("test_input.json").read_text() == (ROOT / "test_input.json").read_text()
    context = Path(".stoker/image")
    assert (context / "Dockerfile").read_text().startswith((ROOT / "Dockerfile").read_text())
    assert all(
        (context / name).is_file() for name in ("project/handler.py", "pyproject.toml", "engine/core.py")
    )
    pack = "from stoker.project import bundle; bundle.for_engine_image(bundle.Path(), 'image')"
    assert (await run([from_wheel / "python", "-I", "-c", pack])).returncode == 0


@pytest.mark.slow
async def test_the_wire_format_holds_on_the_newest_sdk_allowed(from_wheel, fake):
    env = {"ENGINE_URL": fake.url, "MAX_CONCURRENCY": 4}
    await assert_same_wire(from_wheel / "python", [from_wheel / "stoker", "worker"], env)
