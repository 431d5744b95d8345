"""Which files and packages of a folder travel."""

import base64
import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from stoker.project import bundle, files, image, packages
from tests.support.worker import ROOT
from utils.errors import ConfigError

ENGINE_IMAGE = image.of_engine("llama.cpp")


def write(contents):
    for name, text in {"handler.py": "", **contents}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def packed():
    return bundle.for_engine_image(Path(), ENGINE_IMAGE)


def unpacked(made):
    raw = b"".join(base64.b64decode(part) for part in made.parts)
    with tarfile.open(fileobj=io.BytesIO(raw), ignore_zeros=True) as tar:
        return {member.name: member for member in tar}


@pytest.mark.parametrize("saved", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_what_git_ignores_and_what_is_private_never_travels(saved, line_end):
    private = [".env", "sub/.env.local", "PROD.ENV", ".aws/credentials", "venv/pyvenv.cfg", "venv/lib/a.py"]
    ignored = ["key.pem", "out/a.txt", "sub/draft.txt", "__pycache__/a.pyc", "stoker.toml"]
    travelling = ["handler.py", "public.pem", "sub/naïve name.txt"]
    rules = line_end.join(["*.pem", "!public.pem", "/out/", "!.env", ""]).encode(saved)
    write(
        {
            **dict.fromkeys([*private, *ignored, *travelling], ""),
            ".gitignore": rules,
            "sub/.gitignore": "draft*",
        }
    )
    assert list(packed().travelling) == travelling
    assert [name for name in unpacked(packed()) if name.startswith("app/")] == [
        f"app/{one}" for one in travelling
    ]


def test_what_a_repositorys_own_configuration_ignores_stays_too():
    write({"private.csv": "", ".rules": "private.csv"})
    for words in (["init", "-q"], ["add", "private.csv"], ["config", "core.excludesFile", ".rules"]):
        subprocess.run(["git", *words], check=True)
    assert list(packed().travelling) == ["handler.py"]


def test_a_gitignore_that_git_cannot_read_is_refused():
    write({".gitignore": "key.pem\n".encode("utf-16"), "key.pem": ""})
    with pytest.raises(ConfigError, match=r"\.gitignore is not UTF-8"):
        packed()


def test_a_folder_that_is_no_project_sends_nothing_of_its_own():
    Path("diary.txt").write_text("private")
    assert packed().travelling == {} and bundle.for_stoker_image(Path()) is None


@pytest.mark.parametrize("target", [".env", "../outside.txt", "missing", "sub"])
def test_a_link_cannot_carry_off_another_file(target):
    Path("outside.txt").write_text("private")
    Path("shop").mkdir()
    os.chdir("shop")
    write({".env": "A=private", "sub/a.txt": "a"})
    Path("fine").symlink_to("sub/a.txt")
    assert packed().travelling["fine"] == 1
    Path("link").symlink_to(target)
    with pytest.raises(ConfigError, match="link is a link to something"):
        packed()


@pytest.mark.parametrize(
    ("contents", "said"),
    [
        ({"utils.py": ""}, "utils.py clashes with Stoker's own package `utils`"),
        ({"engine/parts.py": ""}, "engine/ clashes"),
        ({"handler.py": "def ("}, "handler.py is not valid Python"),
        ({".gitignore": "*.py"}, "Git ignores handler.py"),
        ({".gitignore": "*.txt", "requirements.txt": ""}, "Git ignores requirements.txt"),
        ({"zeros.bin": bytes(bundle.MOST_BYTES + 1)}, "It would fit without zeros.bin"),
    ],
)
def test_what_cannot_travel_is_named(contents, said):
    write(contents)
    with pytest.raises(ConfigError, match=said):
        packed()


def test_too_many_files_are_refused(monkeypatch):
    monkeypatch.setattr(files, "MOST_FILES", 2)
    write({"a": "", "b": ""})
    with pytest.raises(ConfigError, match="over 2 files"):
        packed()


def test_the_largest_project_fits_what_linux_allows_for_variables():
    write({"noise.bin": os.urandom(bundle.MOST_PACKED_BYTES - 2000)})
    sizes = [len(part) for part in packed().parts]
    assert max(sizes) < 128 * 1024 and sum(sizes) < 2 * 1024 * 1024 - 200_000 and len(sizes) < 25


def test_only_an_edit_changes_the_parts_and_only_new_packages_change_the_installation():
    write({"run.sh": ""})
    Path("run.sh").chmod(0o700)
    first = packed()
    assert unpacked(first)["app/run.sh"].mode == 0o755
    os.utime("handler.py", (1, 1))
    assert packed() == first
    write({"handler.py": "import json", "requirements.txt": "# none yet\n"})
    assert packed().parts[:-1] == first.parts[:-1] and packed().parts != first.parts
    assert packed().command == first.command
    write({"requirements.txt": "tabulate==0.9.0\r\n".encode("utf-16")})
    assert packed().command != first.command and packed().packages == ["tabulate==0.9.0"]


@pytest.mark.parametrize(
    ("source", "added"),
    [
        ("import numpy, json, shop_tools", set()),
        ("def f():\n    import runpod.serverless", {"runpod"}),
        ("from openai import OpenAI", {"openai"}),
        ("from stoker import clients", {"openai", "rich"}),
    ],
)
@pytest.mark.slow
def test_a_package_that_came_with_stoker_is_installed_if_the_handler_imports_it(source, added):
    write({"handler.py": source})
    assert {pin.partition("==")[0] for pin in packed().packages} == added
    assert ("code/stoker/clients/client.py" in unpacked(packed())) == ("clients" in source)


def test_a_workers_pins_are_among_stokers():
    pins = {
        *(ROOT / "requirements.txt").read_text().splitlines(),
        *(ROOT / "requirements-dev.txt").read_text().splitlines(),
    }
    names = {pin.partition(" ")[0] for pin in pins}
    worker = (packages.CONTAINER / "worker-requirements.txt").read_text().splitlines()
    assert {pin.partition(" ")[0] for pin in worker} <= names


@pytest.mark.parametrize(
    ("name", "engine", "is_an_engines"),
    [
        ("ghcr.io/ggml-org/llama.cpp:server-cuda-b13000", "llama.cpp", True),
        ("vllm/vllm-openai@sha256:0", "vllm", True),
        ("ghcr.io/me/stoker:1.2.3-tgi", "tgi", False),
        ("registry.test:5000/ollama/ollama", None, False),
    ],
)
def test_an_images_name_tells_what_it_holds(name, engine, is_an_engines):
    assert (image.engine_in(name), image.is_an_engines(name)) == (engine, is_an_engines)
