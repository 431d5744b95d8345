"""Stoker's sums, judged by llama.cpp's own `llama-fit-params` on sparse files."""

import functools
import subprocess

import pytest

from engine.fitting import GB, DoesNotFit
from engine.launch import Flags
from engine.models import model_info
from engine.models.needs import MARGIN, Layout, Model, Size, padded
from tests.support import models, sparse
from tests.support.gpus import planned

MIB = 1 << 20
CARDS = (8, 24, 48, 141)
FIXED_WINDOWS = {"gemma2": 4096, "llama4": 8192}  # not in their headers


@functools.cache
def judged(path, *flags):
    """MiB of weights, cache and buffers. Repacking is for CPUs, and would count the weights twice."""
    program = models.llama_server().with_name("llama-fit-params")
    command = [program, "-m", path, "--fit-print", "on", "-nr", "-v", *map(str, flags)]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    devices = [line.split()[1:] for line in run.stdout.splitlines()]
    assert run.returncode == 0 and devices, run.stderr[-2000:]
    weights, cache, buffers = (sum(map(int, column)) for column in zip(*devices, strict=True))
    # A build with BLAS lists the CPU's one buffer for each of its two backends.
    return weights, cache, buffers // max(run.stderr.count("CPU compute buffer size ="), 1)


def judged_pool(path, fit, flags):
    """llama-fit-params has no flag for a pool. So it is asked for one slot, and for what the others add."""
    alone = ("-c", fit.pool, "-np", 1, *flags)
    weights, cache, buffers = judged(path, *alone)
    info = model_info.of_disk(path)
    window = FIXED_WINDOWS.get(info.keys["general.architecture"]) or info.number("attention.sliding_window")
    if not window:
        one, four = (judged(path, "-c", 1024, "-np", slots)[1] for slots in (1, 4))
        return weights, cache + (fit.slots - 1) * (four - one) / 3, buffers
    batch = Flags(flags).number("-ub") or 512
    one, all_slots = (padded(min(fit.pool, slots * window + batch)) for slots in (1, fit.slots))
    whole_pool = judged(path, *alone, "--swa-full")[1]
    return weights, cache + (whole_pool - cache) * (all_slots - one) / (fit.pool - one or 1), buffers


def agrees(launch, path, *more):
    fit = launch.fit
    command = Flags(launch.command)
    flags = [word for name in ("-ctk", "-ctv") for value in command.values(name) for word in (name, value)]
    if fit.pool:
        assert (command.number("-np"), command.number("-c")) == (fit.slots, fit.pool)
        theirs = judged_pool(path, fit, [*flags, *more])
    else:
        theirs = judged(path, "-c", command.value("-c"), "-np", command.value("-np"), *flags, *more)
    assert fit.need.cache / MIB == pytest.approx(theirs[1], rel=0.02, abs=1), fit
    assert fit.need.buffers / MIB >= theirs[2] and sum(fit.need) / MIB >= sum(theirs), fit


def test_there_are_enough_architectures():
    assert len({architecture for architecture, *_ in sparse.MODELS.values()}) >= 12


@pytest.mark.real
@pytest.mark.parametrize("name", sparse.MODELS)
@pytest.mark.slow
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


@pytest.mark.parametrize("name", ["llama-8b", "gemma3-27b", "deepseek-v2-lite", "granite-4-micro"])
def test_split_slots_are_counted(name, tmp_path):
    path = sparse.model(tmp_path, name)
    launch = planned(path, 24, ENGINE_ARGS="--no-kv-unified", MAX_CONCURRENCY=4)
    assert launch.fit.pool is None
    agrees(launch, path)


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
