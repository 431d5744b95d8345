"""The manual says what the code does."""

import ast
import csv
import json
import os
import re
import sys
from pathlib import Path

import pytest

from engine import LlamaCPPEngine
from scripts import reference
from tests.support import models
from tests.support.control_plane import KEY, ControlPlane
from tests.support.hub import Hub
from tests.support.net import free_port
from tests.support.worker import ROOT, Child, run
from utils import JobInput, errors
from utils.settings import DEMO_MODEL

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_pages_are_current():
    assert [path.name for path, text in reference.pages().items() if path.read_text() != text] == [], (
        "make docs"
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


def test_troubleshooting_quotes_real_messages():
    trees = [
        ast.parse(f.read_text())
        for name in ("engine", "stoker", "utils")
        for f in (ROOT / name).rglob("*.py")
    ]
    strings = "\n".join(str(n.value) for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant))
    by_message = (ROOT / "docs/troubleshooting.md").read_text().partition("## It runs")[0]
    quoted = re.findall(r"^\| `([^`]+)` \|", by_message, re.MULTILINE)
    assert len(quoted) > 20
    assert [words for words in quoted if words not in strings] == []


def test_every_error_type_is_explained():
    kinds = [
        kind
        for kind in vars(errors).values()
        if isinstance(kind, type) and issubclass(kind, errors.StokerError)
    ]
    pages = (ROOT / "docs/jobs.md").read_text()
    assert {kind.type for kind in kinds if f"`{kind.type}`" not in pages} == {"internal_error"}


async def test_the_job_examples_run(llama_url, monkeypatch):
    monkeypatch.setenv("ENGINE_URL", llama_url)
    examples = re.findall(r"^\| [^|]+ \| `(\{.*\})` \|", (ROOT / "docs/jobs.md").read_text(), re.MULTILINE)
    assert len(examples) == 5
    for example in examples:
        (reply,) = [
            x async for x in LlamaCPPEngine().generate(JobInput({"max_tokens": 8, **json.loads(example)}))
        ]
        assert "error" not in reply, example


@pytest.mark.real
async def test_the_readmes_examples_run(tmp_path):
    """All but the `make` lines, which are how this test came to run. The model and addresses are changed."""
    port = free_port()
    readme = PAGES[0].read_text().replace(":8000", f":{port}").replace("Qwen/Qwen3-8B-GGUF", DEMO_MODEL)
    first, second, third = re.findall(r"```sh\n(.*?)```", readme, re.DOTALL)
    init, dev, deploy = (line.partition("#")[0] for line in first.splitlines())
    assert [line.split()[:2] for line in second.splitlines()] == [["make", "run"], ["make", "test"]]
    env = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PORT": port,
        "MAX_MODEL_LEN": 256,
    }
    assert (await run(["sh", "-ec", init], env)).returncode == 0
    with Child(["sh", "-ec", dev], env) as terminal:
        await terminal.until(lambda: "curl " in terminal.log(), timeout=200)
        os.chdir("shop")
        done = await run(["sh", "-ec", third], env)
    assert done.returncode == 0, done.stderr
    assert re.search(r'It fits in 24.*"COMPLETED"', done.stdout, re.DOTALL)
    with ControlPlane(tmp_path, env) as plane, Hub() as hub:
        hub.add(DEMO_MODEL, {"model.gguf": models.demo_gguf()})  # a deployment always asks the Hub
        keys = {"RUNPOD_API_KEY": KEY, "HF_ENDPOINT": hub.url}
        done = await run(["sh", "-ec", f"{deploy} --yes --api-url {plane.url}"], env | keys)
    assert "The test job was answered" in done.stderr and "Base URL" in done.stdout, done.stderr
    with open("labelled.csv", encoding="utf-8-sig") as table:
        assert [row["answer"] in ("good", "bad") for row in csv.DictReader(table)] == [True, True]


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_the_handler_page_shows_each_example(path):
    assert path.read_text().partition('"""\n\n')[2] in (ROOT / "docs/handler.md").read_text()
