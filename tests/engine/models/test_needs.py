"""Stoker's sums, judged by llama.cpp's own `llama-fit-params` on sparse files."""

import subprocess

import pytest

from engine.fitting import GB, DoesNotFit
from engine.launch import Flags
from engine.models import model_info
from engine.models.needs import MARGIN, Layout, Model, Size
from tests.support import models, sparse
from tests.support.gpus import planned

MIB = 1 << 20
CARDS = (8, 24, 48, 141)


def judged(path, *flags):
    """MiB of weights, cache and buffers. Repacking is for CPUs, and would count the weights twice."""
    command = [models.llama_server().with_name("llama-fit-params"), "-m", path, "--fit-print", "on", "-nr"]
    run = subprocess.run([*command, *map(str, flags)], capture_output=True, text=True, timeout=120)
    devices = [line.split()[1:] for line in run.stdout.splitlines()]
    assert run.returncode == 0 and devices, run.stderr[-2000:]
    return [sum(map(int, column)) for column in zip(*devices, strict=True)]


def agrees(launch, path, *more):
    flags = Flags(launch.command)
    passed = [
        word
        for name in ("-c", "-np", "-ctk", "-ctv")
        for value in flags.values(name)
        for word in (name, value)
    ]
    theirs, need = judged(path, *passed, *more), launch.fit.need
    assert need.cache / MIB == pytest.approx(theirs[1], rel=0.02, abs=1), launch.fit
    assert need.buffers / MIB >= theirs[2] and sum(need) / MIB >= sum(theirs), launch.fit


def test_there_are_enough_architectures():
    assert len({architecture for architecture, *_ in sparse.MODELS.values()}) >= 12


@pytest.mark.real
@pytest.mark.parametrize("name", sparse.MODELS)
def test_the_cache_is_within_2_percent_and_the_total_never_under(name, tmp_path, caplog):
    path, launches = sparse.model(tmp_path, name), {}
    for card in CARDS:
        try:
            launch = planned(path, card)
        except DoesNotFit:
            assert path.stat().st_size > (card - 4) * GB
        else:
            assert sum(launch.fit.need) <= card * GB
            launches[str(launch.fit)] = launch
    assert launches and "does not know" not in caplog.text
    for launch in launches.values():
        agrees(launch, path)


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama-8b", "-ctk q4_0 -ctv q8_0"),
        ("llama-8b", "-fa off"),
        ("llama-8b", "-ub 2048"),
        ("gemma3-27b", "--swa-full"),
        ("gemma3-27b", "-ub 1024"),
    ],
)
def test_the_users_flags_are_counted(name, flags, tmp_path):
    path = sparse.model(tmp_path, name)
    agrees(planned(path, 48, ENGINE_ARGS=flags), path, *([] if "-ctk" in flags else flags.split()))


def test_the_last_resort_is_counted(tmp_path):
    path = sparse.model(tmp_path, "qwen3-32b")
    launch = planned(path, 19.9)
    assert launch.fit.small_cache
    agrees(launch, path)


def test_shards_weigh_as_much_as_the_whole(tmp_path):
    whole, split = sparse.model(tmp_path, "llama-8b"), sparse.model(tmp_path / "split", "llama-8b", shards=3)
    assert "-00001-of-00003" in split.name
    assert model_info.of_disk(split).weights_bytes == pytest.approx(
        model_info.of_disk(whole).weights_bytes, abs=1000
    )


def test_layers_are_shared_out_by_free_memory_and_each_gpu_has_its_margin(tmp_path):
    model = Model(model_info.of_disk(sparse.model(tmp_path, "llama-70b")), Layout())
    (alone,), (small, large) = (model.needs(Size(8, 8192), free) for free in ([80], [20, 60]))
    assert (small.weights + large.weights, small.cache + large.cache) == alone[:2]
    assert small.cache / alone.cache == pytest.approx(0.25, abs=0.02)
    assert small.margin == large.margin == MARGIN


@pytest.mark.parametrize("name", ["llama-8b", "gemma3-27b", "deepseek-v2-lite", "qwen3.5-27b", "lfm2"])
def test_an_unknown_architecture_is_counted_on_the_safe_side(name, tmp_path, caplog):
    _, *rest = sparse.MODELS[name]
    constraints = {"MAX_CONCURRENCY": 4, "MAX_MODEL_LEN": 8192}
    unknown = planned(sparse.write(tmp_path / "new.gguf", "novel", *rest), 141, **constraints)
    assert unknown.fit.need.cache >= planned(sparse.model(tmp_path, name), 141, **constraints).fit.need.cache
    assert "does not know the architecture novel" in caplog.text


def test_layers_that_run_twice_and_a_small_exaone_have_a_full_cache(tmp_path):
    _, keys, *rest = sparse.MODELS["llama-8b"]

    def cache(architecture, **more):
        path = sparse.write(tmp_path / "m.gguf", architecture, keys | more, *rest)
        return Model(model_info.of_disk(path), Layout()).needs(Size(1, 8192), [1])[0].cache

    assert cache("novel", num_loops=2) == 2 * cache("llama")
    assert cache("exaone4", **{"attention.sliding_window": 512}) == cache("llama")
