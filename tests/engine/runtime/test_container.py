"""A container's share of the host's CPUs and memory, and the engines that are held to it."""

import os
import shutil

import pytest

from engine.models.install import ensure_program
from engine.runtime import cgroups, machine
from tests.support import models
from tests.support.gpus import planned
from tests.system.conformance.rig import running

HOST_CORES = 48  # each with two hyper-threads
V1_QUOTA = {"cpu.cfs_quota_us": "765000", "cpu.cfs_period_us": "100000"}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def under(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts the process in a container on a host of 96 CPUs and 1,024 GB."""

    def enter(files, membership="0::/", cpus=range(2 * HOST_CORES)):
        for cpu in range(2 * HOST_CORES):
            core = cpu % HOST_CORES
            write(tmp_path / f"cpus/cpu{cpu}/topology/thread_siblings_list", f"{core},{core + HOST_CORES}")
        for name, text in files.items():
            write(tmp_path / "cgroup" / name, text)
        write(tmp_path / "membership", membership)
        monkeypatch.setattr(machine, "CPUS", tmp_path / "cpus")
        monkeypatch.setattr(machine, "_installed_ram_bytes", lambda: 1 << 40)
        monkeypatch.setattr(cgroups, "MOUNT", tmp_path / "cgroup")
        monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(os, "cpu_count", lambda: 2 * HOST_CORES)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
        monkeypatch.delenv("LLAMA_ARG_THREADS")

    return enter


@pytest.mark.parametrize(
    ("files", "membership", "threads"),
    [
        ({"cpu.max": "765000 100000"}, "0::/", 7),
        ({"cpu.max": "50000 100000"}, "0::/", 1),
        ({"cpu.max": "max 100000"}, "0::/", None),
        ({"cpu.max": "6400000 100000"}, "0::/", None),
        ({"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "900000 100000"}, "0::/pod/app", 4),
        ({"pod/cpu.max": "max 100000", "pod/app/cpu.max": "100000 50000"}, "0::/pod/app", 2),
        ({"other/cpu.max": "100000 100000"}, "0::/pod", None),
        (under("cpu,cpuacct", V1_QUOTA), "4:cpu,cpuacct:/docker/0123\n0::/", 7),
        (under("cpu/jobs", V1_QUOTA), "5:cpuset:/\n1:cpu:/jobs/one", 7),
        (under("cpu", V1_QUOTA), "", 7),
        (under("cpu", V1_QUOTA | {"cpu.cfs_quota_us": "-1"}), "1:cpu:/", None),
    ],
)
def test_threads_are_held_to_the_tightest_quota(container, files, membership, threads):
    container(files, membership)
    assert machine.thread_limit() == threads


@pytest.mark.parametrize(("cpus", "threads"), [([0, 1, 2, 3], 4), ([0, 1, 48, 49], 2), (range(20), 7)])
def test_an_affinity_mask_counts_each_core_once(container, cpus, threads):
    container({"cpu.max": "765000 100000"}, cpus=cpus)
    assert machine.thread_limit() == threads


@pytest.mark.parametrize(
    ("files", "membership", "limit"),
    [
        ({"memory.max": "max"}, "0::/", 1 << 40),
        ({"pod/memory.max": "4096", "pod/app/memory.max": "max"}, "0::/pod/app", 4096),
        ({"memory.max": "8192", "memory.high": "4096"}, "0::/", 4096),
        ({"memory/memory.limit_in_bytes": "4096"}, "4:memory:/docker/0123", 4096),
        ({"memory/job/memory.limit_in_bytes": "4096"}, "4:memory:/job", 4096),
        ({"memory/memory.limit_in_bytes": "9223372036854771712"}, "4:memory:/", 1 << 40),
    ],
)
def test_main_memory_is_the_tightest_limit(container, files, membership, limit):
    container(files, membership)
    assert machine.ram_bytes() == limit


@pytest.mark.real
@pytest.mark.parametrize(
    ("env", "threads"), [({}, "7"), ({"ENGINE_ARGS": "-t 3"}, None), ({"LLAMA_ARG_THREADS": "3"}, "3")]
)
def test_llama_cpp_gets_the_containers_share_unless_the_user_chose(container, env, threads):
    container({"cpu.max": "765000 100000"})
    launch = planned(models.demo_gguf(), **env)
    assert (env | launch.env).get("LLAMA_ARG_THREADS") == threads


@pytest.mark.real
async def test_ollama_loads_the_model_with_the_containers_share(container, tmp_path):
    program = shutil.which("ollama") or ensure_program("ollama", "ollama", models.CACHE, cuda=False)
    env = {"ENGINE": "ollama", "ENGINE_COMMAND": program, "MODEL_NAME": models.demo_gguf()}
    env |= {"HOME": tmp_path, "STOKER_CACHE": tmp_path / "cache", "MAX_MODEL_LEN": 256}
    container({"cpu.max": "350000 100000"})
    async with running(env) as supervisor:
        await supervisor.link.ready()
        assert "NumThreads:3 " in "\n".join(supervisor._process.output)


@pytest.mark.parametrize(("env", "threads"), [({}, "7"), ({"VLLM_CPU_OMP_THREADS_BIND": "0-3"}, None)])
def test_a_cpu_build_of_vllm_gets_the_containers_share_unless_the_user_chose(container, env, threads):
    container({"cpu.max": "765000 100000"})
    launch = planned("s3://bucket/model", ENGINE="vllm", ENGINE_COMMAND="true", OMP_NUM_THREADS="", **env)
    assert launch.env.get("OMP_NUM_THREADS") == threads
