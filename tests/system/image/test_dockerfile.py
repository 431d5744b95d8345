"""What must agree with the Dockerfile. built_image.py builds it."""

import re

import yaml

from engine.backends import KINDS
from engine.models.install import TESTED
from engine.models.store import BAKED
from tests.support import vllm
from tests.support.worker import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
BASES = {
    engine: image
    for image, engine in re.findall(r"^FROM \${BASE_IMAGE:-(\S+)} AS engine-(\S+)", DOCKERFILE, re.M)
}


def test_every_engine_has_a_base_image_and_is_published():
    workflow = yaml.safe_load((ROOT / ".github/workflows/images.yml").read_text())
    assert BASES.keys() == KINDS.keys() == set(workflow["jobs"]["image"]["strategy"]["matrix"]["engine"])


def numbers(version):
    return [int(number) for number in re.findall(r"\d+", version.rpartition(":")[2])]


def test_no_base_is_older_than_the_version_that_is_tested():
    for engine, tested in {**TESTED, "vllm": vllm.VERSION}.items():
        assert numbers(BASES[engine]) >= numbers(tested)


def test_the_guide_names_the_same_bases():
    guide = (ROOT / "docs/deploy.md").read_text()
    assert all(f"| `{engine}` | `{image}` |" in guide for engine, image in BASES.items())


def test_it_bakes_where_the_worker_looks():
    assert set(re.findall(r"STOKER_CACHE=(\S+)", DOCKERFILE)) == {str(BAKED)}
