"""Reading a GGUF's header, from disk and from the Hub."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.models import header
from engine.models.find import read_model_info
from engine.models.model_info import of_headers
from engine.models.needs import Layout, Model, Size
from tests.engine.models.helpers import tiny_llama
from tests.support import models, sparse
from utils.settings import DEMO_MODEL


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    with sparse.model(tmp_path_factory.mktemp("header"), "gemma4").open("rb") as file:
        return file.read(40_000)


@given(st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 255)), max_size=4), st.integers(0, 80_000))
def test_a_damaged_header_is_read_or_refused_with_a_value_error(start, changes, length):
    damaged = bytearray(start)
    for place, byte in changes:
        damaged[place] = byte
    with contextlib.suppress(ValueError):
        model = Model(of_headers([header.parse(bytes(damaged[:length]), 1 << 32)]), Layout())
        assert min(model.needs(Size(1, 4096), [1])[0]) >= 0


@pytest.mark.real
@pytest.mark.parametrize("ranges", [True, False])
def test_the_hub_gives_the_same_info_as_the_disk(hub, settings, ranges):
    hub.ranges = ranges
    hub.add("org/smol", {"smol-Q8_0.gguf": models.demo_gguf()})
    remote, local = (
        read_model_info(name, settings, gguf=True) for name in ("org/smol", str(models.demo_gguf()))
    )
    assert (remote.keys, remote.tensors) == (local.keys, local.tensors)
    assert remote.keys["tokenizer.ggml.tokens"] == 49152 and not settings.cache_dir.exists()
    assert not ranges or hub.bytes_served < 8_000_000


def test_shards_and_the_projector_count_on_the_hub(hub, settings, tmp_path):
    first = sparse.model(tmp_path / "m", "llama-8b", "m-Q4_0.gguf", shards=3)
    hub.add("org/m", {path.name: path for path in first.parent.iterdir()} | {"mmproj-F16.gguf": bytes(5000)})
    found = read_model_info("org/m", settings, gguf=True)
    assert (found.tensors, found.projector_bytes) == (
        read_model_info(str(first), settings, gguf=True).tensors,
        5000,
    )


@pytest.mark.real
def test_a_conversion_is_foreseen_without_its_weights(hub, settings):
    hub.add(DEMO_MODEL, {path.name: path for path in models.demo_folder().iterdir() if path.is_file()})
    foreseen = read_model_info(DEMO_MODEL, settings, gguf=True)
    made = read_model_info(str(models.demo_gguf()), settings, gguf=True)
    assert "model.safetensors" not in hub.downloaded
    assert foreseen.weights_bytes == pytest.approx(made.weights_bytes, rel=0.02)
    ours, theirs = (Model(one, Layout()).needs(Size(2, 4096), [1])[0] for one in (foreseen, made))
    assert ours[1:] == theirs[1:]


@pytest.mark.parametrize("files", [{"m.gguf": b"GGUF\3\0\0\0"}, {"m.gguf": b"<html>" * 9}, None])
def test_a_header_that_cannot_be_read_gives_its_reason(hub, settings, files):
    hub.add("org/m" if files else "org/other", files or tiny_llama())
    found = read_model_info("org/m", settings, gguf=True)
    assert not found.keys and ("header cannot be read" if files else "no repository") in found.unread
